"""How large a row may be. The limits are far above real data, and keep a damaged file from filling the memory."""

import json
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from coati.errors import UserError

ROW_CHARACTERS = 32_000_000
ROW_VALUES = 1_000_000  # texts, numbers, lists and objects; each costs far more memory than its characters
NESTING = 32
MESSAGES = 5_000
IMAGES = 1_000
RANKED_ANSWERS = 100  # they give up to 4,950 pairs
PACKING = 200  # how many times a large part of a workbook or Parquet file may grow when unpacked
PARQUET_PACKING = 2_000  # and a whole Parquet file, which stores a repeated text, such as a system prompt, only once
UNPACKED_BYTES = 2**28  # any Parquet file may unpack to this much, and no row to more

TOO_DEEP = f"the row is nested more than {NESTING} levels deep. Fix or remove that row."
TOO_MANY_VALUES = f"has more than {ROW_VALUES:,} values"

_CONTAINER = re.compile(r"\s*[\[{]")
_NOT_MARKS = bytes(set(range(256)) - set(b"[]{},"))


class TooLarge(UserError):
    """Never skipped, because such a row may have no end."""

    @staticmethod
    def at(where: str, problem: str | None = None) -> "TooLarge":
        problem = problem or f"is longer than {ROW_CHARACTERS:,} characters"
        return TooLarge(f"{where}: the row {problem}. Check that the file is whole, or split that row.")


def has_too_many_values(text: str, start: int = 0) -> bool:
    """Whether the JSON at `start` holds too many values, as far as the text goes. It counts commas and brackets."""
    if len(text) - start < ROW_VALUES or not _CONTAINER.match(text, start):
        return False
    unescaped = text[start:].replace("\\\\", "").replace('\\"', "")
    characters = np.frombuffer(unescaped.encode("ascii", "replace"), np.uint8)
    outside_strings = characters[~np.logical_xor.accumulate(characters == ord('"'))]
    marks = np.frombuffer(outside_strings.tobytes().translate(None, _NOT_MARKS), np.uint8)[: 2 * ROW_VALUES + 2]
    opens, closes = np.isin(marks, list(b"[{")), np.isin(marks, list(b"]}"))
    is_inside = np.logical_and.accumulate(np.cumsum(opens) > np.cumsum(closes))  # until the first bracket is closed
    return bool(np.count_nonzero(is_inside & ~closes) > ROW_VALUES)


def parsed_json(text: str) -> Any:
    """`json.loads` for a part of a row, such as a cell. A `ValueError` says what is wrong with it."""
    if has_too_many_values(text):
        raise ValueError(f"it {TOO_MANY_VALUES}")
    return json.loads(text)


def is_too_deep(row: Mapping[str, Any], where: str) -> bool:
    """Also refuses a row that is too large."""
    level, characters, count = list(row.values()), 0, 0
    for _ in range(NESTING):
        inner = {}  # by identity, since rows from Python may hold themselves
        for value in level:
            if isinstance(value, str):
                characters += len(value)
            elif isinstance(value, dict | list | tuple):
                inner[id(value)] = value.values() if isinstance(value, dict) else value
        if characters > ROW_CHARACTERS:
            raise TooLarge.at(where)
        if not inner:
            return False
        if (count := count + sum(map(len, inner.values()))) > ROW_VALUES:
            raise TooLarge.at(where, TOO_MANY_VALUES)
        level = [value for values in inner.values() for value in values]
    return True
