"""A source -> records -> recognised rows in a file. This is the one place that reads data."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from itertools import groupby, islice
from pathlib import Path
from typing import Any, TypeVar

from coati.config.comparing import reaches
from coati.config.data import DataOptions
from coati.data import layouts, limits
from coati.data.columns import canonical, mapped_columns, mapped_values, parse_mapping
from coati.data.formats import file_rows
from coati.data.formats.arrow import restored_rows
from coati.data.packing import RowPacker
from coati.data.ranked import best_score, is_cut_off
from coati.data.record import BadRow, Broken, RawRows, Record
from coati.data.shapes import as_answer, as_feedback, as_pairs, as_prompt, as_texts
from coati.data.sources import DataSource, Files
from coati.data.store import Mapped, Store, Writer, private_file
from coati.errors import UserError, written
from coati.images.files import Folders
from coati.migration import rules_of

log = logging.getLogger(__name__)

T = TypeVar("T")
NAMED_BAD_ROWS = 10
NAMED_COLUMNS = 30

_TASKS: dict[Callable[..., Any], layouts.Task] = {
    as_answer: "answers",
    as_feedback: "answers",
    as_pairs: "pairs",
    as_prompt: "prompts",
    as_texts: "texts",
}


def read_rows(
    source: DataSource,
    split: str,
    recognise: Callable[[Record], T | list[T]],
    options: DataOptions,
    limit: int | None = None,
    is_main: bool = True,
) -> Mapped[T]:
    """The first `limit` good rows. All that --columns names must be in a run's main data, but not in its others."""
    reading, packer = Reading(source, recognise, options), RowPacker()
    with private_file() as file:
        writer = Writer(file)
        for number, items in reading.recognised(split):
            for item in items:
                writer.add(packer.pack(item), number)
            if reading.good == limit:
                break
        writer.finish()
        store = Store(file)
    reading.report(is_main)
    rows = Mapped(store.origins, lambda index: packer.unpack(store[index]), store.digest, reading.good + reading.bad)
    return replace(rows, has_images=packer.has_images)


class Reading:
    """One reading of a source, with the counts of what it has found."""

    def __init__(self, source: DataSource, recognise: Callable[[Record], Any], options: DataOptions) -> None:
        self.source, self.recognise, self.options = source, recognise, options
        self.task = _TASKS.get(recognise)
        self.rules = rules_of(options)
        self.layouts_for = self.task if self.rules.knows_layouts else None
        self.mapping = parse_mapping(options.columns)
        self.unmatched = set(self.mapping.values())
        self.notes: Counter[str] = Counter()
        self.unused: Counter[str] = Counter()
        self.good = self.bad = self.kept = 0
        self.image_root = [] if options.image_root is None else [Path(options.image_root).expanduser()]
        if not all(map(Path.is_dir, self.image_root)):
            raise UserError(f"--image_root {options.image_root} is no folder. Check the path.")
        self.image_folders = Folders()  # for the rows that are being read

    def recognised(self, split: str, watch: Callable[[RawRows], RawRows] = iter) -> Iterator[tuple[int, list[Any]]]:
        """The number and the items of each good row. All rows pass through `watch` first."""
        for number, group in enumerate(self._groups(watch(self._raw_rows(split)))):
            try:
                if isinstance(group, BadRow):
                    raise group
                items = [item for record in self._converted(group) for item in self._items(record)]
            except BadRow as error:
                if not self.options.skip_bad_rows:
                    raise UserError(f"{written(error)} (--skip_bad_rows goes on without such rows.)") from None
                self.bad += 1
                if self.bad <= NAMED_BAD_ROWS:
                    log.warning("Skipping %s", error)
            else:
                self.good += 1
                yield number, items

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
        if is_main and self.options.min_score is not None and self.task != "answers":
            log.warning("--min_score picks rows for SFT, so it does nothing to %s.", label)
        if self.unused:
            names = (f"{name!r:.60}" + f" (in {n} rows)" * (n < self.kept) for name, n in self.unused.items())
            fate = "go only to reward functions" if self.task == "prompts" else "are not used"
            log.info("%s: these columns %s: %s.", label, fate, ", ".join(names))

    def _items(self, record: Record) -> list[Any]:
        if self.task in ("answers", "pairs") and is_cut_off(record):
            self.notes["no answer has ended ('ended' is false), so they are dropped"] += 1
            return []
        items = self.recognise(record)
        items = items if isinstance(items, list) else [items]
        if not items or self._scores_too_low(record):
            return []
        self.kept += 1
        for name in record.unused_columns() if self.task else ():
            if name in self.unused or len(self.unused) < NAMED_COLUMNS:
                self.unused[name] += 1
        return items

    def _scores_too_low(self, record: Record) -> bool:
        least = self.options.min_score
        if least is None or self.task != "answers":
            return False
        score = best_score(record)
        if score is None:
            self.notes["there is no list of answers with scores, so --min_score keeps them"] += 1
        elif not reaches(score, least):
            self.notes[f"the best answer scores below --min_score {least:g}, so they are dropped"] += 1
        return score is not None and not reaches(score, least)

    def _converted(self, group: list[Record]) -> list[Record]:
        records = layouts.converted(group, self.layouts_for) if self.layouts_for else group
        if self.task == "texts" and len(records) > 1:
            raise group[0].error(f"the row holds {len(records)} prompts, but scores go by rows. Split that row.")
        return records

    def _groups(self, rows: RawRows) -> Iterator[list[Record] | BadRow]:
        """Mostly one record each, but some layouts spread a row over several lines."""
        records = (self._record(where, row) for where, row in rows)
        for key, neighbours in groupby(records, self._group_of):
            if key is None:
                yield from (record if isinstance(record, BadRow) else [record] for record in neighbours)
            else:
                yield [record for record in islice(neighbours, limits.MESSAGES + 1) if isinstance(record, Record)]

    def _group_of(self, record: Record | BadRow) -> object:
        return layouts.group_of(record, self.layouts_for) if self.layouts_for and isinstance(record, Record) else None

    def _raw_rows(self, split: str) -> RawRows:
        rows = self.source.splits[split]
        if isinstance(rows, Files):
            for label, path in rows.items():
                self.image_folders = self._folders(path.parent)
                yield from file_rows(path, label, mapped_columns(self.mapping), self.source.subset, self.options)
        else:
            self.image_folders = self._folders(*self.source.folders)
            rows = restored_rows(rows) if self.rules.strips_arrow_padding else rows
            yield from ((f"{self.source.label}, row {number}", row) for number, row in enumerate(rows, 1))

    def _folders(self, *of_data: Path) -> Folders:
        """Rows from Python have no folder. They come from the user's own program, so only --image_root limits them."""
        allowed = [*of_data, *self.image_root]
        return Folders(allowed if of_data else [*self.image_root, Path()], allowed or None)

    def _record(self, where: str, row: Any) -> Record | BadRow:
        row = {"text": row} if isinstance(row, str) else row
        if isinstance(row, Broken):
            return BadRow(f"{where}: {row.problem}")
        if not isinstance(row, Mapping):
            return BadRow(f"{where}: a row must be an object with named columns, not {type(row).__name__}.")
        columns = {canonical(name): row[name] for name in row}
        if len(columns) < len(row):
            return BadRow(f"{where}: two columns differ only in case or spacing. Rename one of them.")
        if limits.is_too_deep(columns, where):
            return BadRow(f"{where}: {limits.TOO_DEEP}")
        if self.unmatched:
            self.unmatched -= {self.mapping[ours] for ours in mapped_values(columns, self.mapping)}
        return Record(columns, where, self.mapping, self.notes, self.rules, self.image_folders)
