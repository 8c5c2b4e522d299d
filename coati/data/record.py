"""A row as it was read, before its shape is known."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from coati.data.columns import CONTENT, KNOWN, column_at, folded, is_blank, known_fields, mapped_columns, mapped_values
from coati.errors import UserError
from coati.images.files import Folders
from coati.migration import Rules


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
    rules: Rules = field(default_factory=Rules)
    image_folders: Folders = field(default_factory=Folders)
    replaced: frozenset[str] = frozenset()  # columns of another layout, whose content now stands in coati's own
    added: frozenset[str] = frozenset()  # those of coati's own

    def __post_init__(self) -> None:
        columns = self.columns
        if self.replaced:
            named = mapped_columns(self.mapping)
            columns = {name: columns[name] for name in columns if name not in self.replaced or folded(name) in named}
        self.fields = known_fields(columns, self.mapping, KNOWN if self.rules.reads_template_inputs else CONTENT)

    def first(self, *names: str) -> str | None:
        return next(filter(self.fields.__contains__, names), None)

    def has(self, *columns: str) -> bool:
        return all(map(self.columns.__contains__, columns))

    def rewritten(self, sources: Iterable[str], **columns: Any) -> "Record":
        """With `columns`, which were made from `sources`. Those still travel on to reward functions."""
        replaced = self.replaced.union(sources).difference(columns)
        added = self.added.union(columns.keys() - self.columns.keys())
        return replace(self, columns={**self.columns, **columns}, replaced=replaced, added=added)

    def unused_columns(self) -> list[str]:
        """Those that hold something, and that nothing has looked at."""
        if not self.mapping and self.columns.keys() <= self.fields.used:
            return []
        names = {folded(name): name for name in self.columns}
        mapped = mapped_values(self.columns, self.mapping)
        used = {column_at(self.mapping[name], names) if name in mapped else name for name in self.fields.used}
        others = (name for key, name in names.items() if key not in used and name not in self.replaced | self.added)
        return [name for name in others if not is_blank(self.columns[name])]

    def error(self, problem: str) -> BadRow:
        return BadRow(f"{self.where}: {problem}")
