"""Read JSON: a list of rows, one row after another, or a wrapper, which is an object around one list of rows.

The standard library parses each row. This module finds where rows begin, counts lines, and limits a row's size.
"""

import json
import logging
import re
from collections.abc import Iterator, Set
from itertools import count, pairwise
from typing import Any

from coati.data import limits
from coati.data.columns import MAIN, RANKED, folded
from coati.data.formats.decoding import UNDECODED, is_undecoded
from coati.data.record import Broken, RawRows
from coati.errors import UserError

log = logging.getLogger(__name__)

_ROW_LISTS = ("data", "rows", "texts", "prompts")
_MOST_KEYS = 10_000  # of an object around the rows
_BLANK = re.compile(r"[\s\ufeff]*")
_LONGEST_TOKEN = 16  # an error this near the end of what has been read may only mean that more must be read


class _Invalid(Exception):
    def __init__(self, problem: str, line: int) -> None:
        self.problem, self.line = problem, line


class _Cursor:
    """A place in a stream of text. It holds little more than the value that stands there."""

    def __init__(self, blocks: Iterator[str], label: str) -> None:
        self.blocks, self.label = blocks, label
        self.text, self.at, self.line = "", 0, 1
        self.decoder = json.JSONDecoder(object_pairs_hook=self._object)
        self.repeated: str | None = None

    @property
    def where(self) -> str:
        return f"{self.label}, line {self.line}"

    def next_character(self) -> str:
        """Skip white space and comments, and return the next character without taking it. At the end it is ""."""
        while True:
            blank = _BLANK.match(self.text, self.at)
            self.move_to(blank.end() if blank else self.at)
            if self.text.startswith(("#", "//"), self.at):
                self.skip_line()
            elif self.at + 1 < len(self.text) or not self._read_more():
                return self.text[self.at : self.at + 1]

    def take(self, character: str) -> bool:
        found = self.next_character() == character
        self.at += found
        return found

    def expect(self, character: str) -> None:
        if not self.take(character):
            raise _Invalid(f"invalid JSON (Expecting {character!r}). Fix that row.", self.line)

    def value(self) -> Any:
        value, end = self.look()
        if self.repeated is not None:
            value = Broken(f"the key {self.repeated!r} stands twice in one object. Keep one.")
        elif is_undecoded(self.text[self.at : end]):
            value = UNDECODED
        self.move_to(end)
        return value

    def look(self) -> tuple[Any, int]:
        """Parse the next value without moving past it, and return it with the index of its end."""
        self.next_character()
        while True:
            self.repeated = None
            try:
                value, end = self.decoder.raw_decode(self.text, self.at)
            except json.JSONDecodeError as error:
                may_go_on = error.msg.startswith("Unterminated") or len(self.text) - error.pos < _LONGEST_TOKEN
                if not (may_go_on and self._read_more()):
                    line = self.line + self.text.count("\n", self.at, error.pos)
                    if is_undecoded(self.text[self.at : error.pos]):  # half of a character may read as a backslash
                        raise _Invalid(UNDECODED.problem, line) from None
                    raise _Invalid(f"invalid JSON ({_cause(error)}). Fix or remove that row.", line) from None
            except RecursionError:
                raise _Invalid(limits.TOO_DEEP, self.line) from None
            except ValueError:
                raise _Invalid("a number has too many digits. Put it in quotes.", self.line) from None
            else:
                if len(self.text) - end >= _LONGEST_TOKEN or not self._read_more():
                    return value, end
            if limits.has_too_many_values(self.text, self.at):  # before it is parsed again, with what has been read
                raise limits.TooLarge.at(self.where, limits.TOO_MANY_VALUES)

    def skip_line(self) -> str:
        while (end := self.text.find("\n", self.at)) < 0 and self._read_more():
            pass
        skipped = self.text[self.at : None if end < 0 else end]
        self.at += len(skipped)
        return skipped

    def move_to(self, end: int) -> None:
        self.at, self.line = end, self.line + self.text.count("\n", self.at, end)

    def _read_more(self) -> bool:
        """Double the text that is left, so that a long value is parsed only a few times. False at the file's end."""
        parts, left, added = [], len(self.text) - self.at, 0
        if left > limits.ROW_CHARACTERS + _LONGEST_TOKEN:
            raise limits.TooLarge.at(self.where)
        for block in self.blocks:
            parts.append(block)
            if (added := added + len(block)) > min(left, limits.ROW_CHARACTERS + _LONGEST_TOKEN - left):
                break
        if added:
            self.text, self.at = "".join([self.text[self.at :], *parts]), 0
        return added > 0

    def _object(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        result = dict(pairs)
        if len(result) < len(pairs):
            keys = sorted(key for key, _ in pairs)
            self.repeated = next(key for key, other in pairwise(keys) if key == other)
        return result


def _cause(error: json.JSONDecodeError) -> str:
    before, found = error.doc[: error.pos].rstrip()[-1:], error.doc[error.pos : error.pos + 1]
    return f"a comma stands just before {found}" if before == "," and found in ("}", "]") else error.msg


def json_rows(blocks: Iterator[str], label: str, mapped: Set[str], checks_guesses: bool) -> RawRows:
    cursor = _Cursor(blocks, label)
    try:
        if cursor.next_character() == "[":
            yield from _list(cursor)
        elif cursor.next_character() == "{":
            yield from _rows_inside(cursor, mapped, checks_guesses)
        while cursor.next_character():
            yield cursor.where, _row_on_its_own(cursor)
    except _Invalid as error:  # nothing tells where such a row ends, so it cannot be skipped
        raise UserError(f"{label}, line {error.line}: {error.problem}") from None


def _row_on_its_own(cursor: _Cursor) -> Any:
    """Read a row that is in no list. A bad one that fills one line is returned as `Broken`, so it can be skipped."""
    try:
        row = cursor.value()
    except _Invalid as error:
        if cursor.skip_line().strip() == "{" and cursor.next_character() == '"':  # a row over several lines
            raise
        return Broken(error.problem)
    line = cursor.line
    cursor.take(",")  # rows that were cut out of a list
    if cursor.next_character() not in ("", "{" * isinstance(row, dict)) and cursor.line == line:
        cursor.skip_line()
        return Broken("invalid JSON (there is more after the row). Fix or remove that row.")
    return row


def _list(cursor: _Cursor) -> RawRows:
    cursor.expect("[")
    number = 0
    while not cursor.take("]"):
        number += 1
        yield f"{cursor.where}, row {number}", cursor.value()
        if cursor.next_character() != "]":
            cursor.expect(",")


def _rows_inside(cursor: _Cursor, mapped: Set[str], checks_guesses: bool) -> RawRows:
    """Return the rows inside the file's first object, if that is a wrapper. Otherwise the cursor stays before it."""
    try:
        value, end = cursor.look()
    except _Invalid:
        return iter(())
    except limits.TooLarge as error:  # it is too large for a row, so it is either a wrapper or refused
        return _wrapped_list(cursor, error)
    lists = [key for key, item in value.items() if isinstance(item, list)]
    is_wrapper = len(lists) == 1 and MAIN.isdisjoint(map(folded, value)) and not cursor.text[end:].strip()
    if not is_wrapper or (checks_guesses and _is_one_row(value, lists[0], mapped)):
        return iter(())
    return _wrapped_list(cursor, limits.TooLarge.at(cursor.where))


def _is_one_row(value: dict[str, Any], key: str, mapped: Set[str]) -> bool:
    """Whether the list under `key` is a column, such as tags, and not the file's rows."""
    first, is_named = next(iter(value[key]), None), not mapped.isdisjoint(map(folded, value))
    if isinstance(first, dict):
        return is_named and not mapped & set(map(folded, first))
    has_text = any(isinstance(item, str) for item in value.values())
    return is_named or folded(key) in RANKED or (has_text and folded(key) not in _ROW_LISTS)


def _wrapped_list(cursor: _Cursor, not_a_wrapper: limits.TooLarge) -> RawRows:
    found, keys = False, count(1)
    cursor.expect("{")
    while not cursor.take("}"):
        key = cursor.value()
        cursor.expect(":")
        is_list = cursor.next_character() == "["
        if folded(str(key)) in MAIN or (is_list and found) or next(keys) > _MOST_KEYS:
            raise not_a_wrapper
        if is_list:
            found = True
            log.info("%s: the list %.60r is taken as the rows.", cursor.label, key)
            yield from _list(cursor)
        else:
            cursor.value()
        cursor.take(",")
    if not found:
        raise not_a_wrapper
