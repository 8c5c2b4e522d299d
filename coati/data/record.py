"""A row as it was read, before its shape is known."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from coati.data.columns import known_fields
from coati.errors import UserError


class BadRow(UserError):
    """A fault that ends with its row, so that --skip_bad_rows can go on."""


class Broken(NamedTuple):
    """What a format gives in place of a row that it cannot read."""

    problem: str


class Doubtful(str):
    """A spreadsheet cell that may not be what was typed. It is refused as text, and travels on in other columns."""


RawRows = Iterator[tuple[str, Any]]  # where each row stands, and the row


@dataclass
class Record:
    columns: Mapping[str, Any]
    where: str  # the file and row, for messages
    mapping: Mapping[str, str] = field(default_factory=dict)  # --columns
    notes: Counter[str] = field(default_factory=Counter)  # guesses to report, counted over all rows
    version: int = 2  # --data_version

    def __post_init__(self) -> None:
        self.fields = known_fields(self.columns, self.mapping, self.version)

    def first(self, *names: str) -> str | None:
        return next(filter(self.fields.__contains__, names), None)

    def error(self, problem: str) -> BadRow:
        return BadRow(f"{self.where}: {problem}")
