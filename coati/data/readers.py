"""A source -> records -> recognised rows in a file. This is the one place that reads data."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from typing import Any, TypeVar

from coati.config.data import DataOptions
from coati.data import limits
from coati.data.columns import CONTENT, canonical, folded, parse_mapping
from coati.data.formats import file_rows
from coati.data.packing import RowPacker
from coati.data.record import BadRow, Broken, RawRows, Record
from coati.data.sources import DataSource, Files
from coati.data.store import Mapped, Store, Writer, private_file
from coati.errors import UserError, written

log = logging.getLogger(__name__)

T = TypeVar("T")
NAMED_BAD_ROWS = 10


def read_rows(
    source: DataSource,
    split: str,
    recognise: Callable[[Record], T | list[T]],
    options: DataOptions,
    limit: int | None = None,
    is_main: bool = True,
) -> Mapped[T]:
    """The first `limit` good rows. All that --columns names must be in a run's main data, but not in its others."""
    reading, packer = _Reading(source, options), RowPacker()
    with private_file() as file:
        writer = Writer(file)
        for number, items in reading.recognised(split, recognise):
            for item in items:
                writer.add(packer.pack(item), number)
            if reading.good == limit:
                break
        writer.finish()
        store = Store(file)
    reading.report(is_main)
    return Mapped(store.origins, lambda index: packer.unpack(store[index]), store.digest, reading.good + reading.bad)


def read_records(
    dataset: Any, flag: str, subset: str | None = None, limit: int | None = None, held_out: bool = False
) -> list[Record]:
    """All rows in memory, as they stand. `held_out` prefers a test split."""
    source = DataSource.open(dataset, flag, subset)
    reading = _Reading(source, DataOptions())
    rows = reading.recognised(source.split(held_out=held_out), lambda record: record)
    records = [record for _, [record] in islice(rows, limit)]
    reading.report(is_main=True)
    return records


class _Reading:
    def __init__(self, source: DataSource, options: DataOptions) -> None:
        self.source, self.skip, self.version = source, options.skip_bad_rows, options.data_version
        self.mapping = parse_mapping(options.columns)
        self.unmatched = set(self.mapping.values())
        self.notes: Counter[str] = Counter()
        self.good = self.bad = 0

    def recognised(self, split: str, recognise: Callable[[Record], Any]) -> Iterator[tuple[int, list[Any]]]:
        for number, (where, row) in enumerate(self._raw_rows(split)):
            try:
                items = recognise(self._record(where, row))
            except BadRow as error:
                if not self.skip:
                    raise UserError(f"{written(error)} (--skip_bad_rows goes on without such rows.)") from None
                self.bad += 1
                if self.bad <= NAMED_BAD_ROWS:
                    log.warning("Skipping %s", error)
            else:
                self.good += 1
                yield number, items if isinstance(items, list) else [items]

    def report(self, is_main: bool) -> None:
        label = self.source.label
        if not self.good:
            raise UserError(f"{label} has no rows{' but bad ones' * bool(self.bad)}. Give data with at least one.")
        if is_main and self.unmatched:
            raise UserError(f"{label} has no column {min(self.unmatched)!r}. Check --columns.")
        if self.bad:
            log.warning("%s: skipped %d bad rows of %d.", label, self.bad, self.good + self.bad)
        for note, count in self.notes.items():
            log.warning("%s: in %d rows %s.", label, count, note)

    def _raw_rows(self, split: str) -> RawRows:
        rows = self.source.splits[split]
        if isinstance(rows, Files):
            for label, path in rows.items():
                yield from file_rows(path, label, CONTENT | {*self.mapping.values()}, self.source.subset)
        else:
            yield from ((f"{self.source.label}, row {number}", row) for number, row in enumerate(rows, 1))

    def _record(self, where: str, row: Any) -> Record:
        row = {"text": row} if isinstance(row, str) else row
        if isinstance(row, Broken):
            raise BadRow(f"{where}: {row.problem}")
        if not isinstance(row, Mapping):
            raise BadRow(f"{where}: a row must be an object with named columns, not {type(row).__name__}.")
        columns = {canonical(name): row[name] for name in row}
        if len(columns) < len(row):
            raise BadRow(f"{where}: two columns differ only in case or spacing. Rename one of them.")
        if limits.is_too_deep(columns, where):
            raise BadRow(f"{where}: {limits.TOO_DEEP}")
        if self.unmatched:
            self.unmatched -= set(map(folded, columns))
        return Record(columns, where, self.mapping, self.notes, self.version)
