"""How large a row may be. The limits are far above real data, and keep a damaged file from filling the memory."""

from collections.abc import Mapping
from typing import Any

from coati.errors import UserError

ROW_CHARACTERS = 32_000_000
NESTING = 32
MESSAGES = 5_000
RANKED_ANSWERS = 100  # they give up to 4,950 pairs
PACKING = 200  # how many times a large part of a workbook or Parquet file may grow when unpacked
PARQUET_PACKING = 2_000  # and a whole Parquet file, which stores a repeated text, such as a system prompt, only once
UNPACKED_BYTES = 2**28  # any Parquet file may unpack to this much, and no row to more

TOO_DEEP = f"the row is nested more than {NESTING} levels deep. Fix or remove that row."


class TooLarge(UserError):
    """Never skipped, because such a row may have no end."""

    @staticmethod
    def at(where: str) -> "TooLarge":
        cure = "Check that the file is whole, or split that row"
        return TooLarge(f"{where}: the row is longer than {ROW_CHARACTERS:,} characters. {cure}.")


def is_too_deep(row: Mapping[str, Any], where: str) -> bool:
    """Also refuses a row that is too large."""
    level, characters = list(row.values()), 0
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
        level = [value for values in inner.values() for value in values]
    return True
