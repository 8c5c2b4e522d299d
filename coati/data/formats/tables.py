"""Read CSV and TSV. Finding the header, which may stand below a title, and naming the cells serve workbooks too."""

import csv
import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence, Set
from itertools import chain, islice

from coati.data import limits
from coati.data.columns import canonical, folded
from coati.data.formats.decoding import UNDECODED, is_undecoded, lines_of
from coati.data.record import Broken, RawRows
from coati.errors import UserError

log = logging.getLogger(__name__)

TITLE_LINES = 40
_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"
_LONGEST_HEADER = 100_000


def find_header(top: Sequence[Sequence[str]], names: Set[str]) -> int | None:
    """Find the first row with one of the column `names`, but skip a one-word title just above the header."""
    counts = [_count(cells, names) for cells in top]
    for index, cells in enumerate(top):
        is_title = sum(bool(cell.strip()) for cell in cells) == 1 and max(counts[index : index + 3]) > 1
        if counts[index] and not is_title:
            return index
    return None


def report_title(title: Iterable[Sequence[str]], header: str) -> None:
    if any(cell.strip() and not cell.startswith("sep=") for cells in title for cell in cells):
        log.warning("%s is taken as the header, and the text above it as a title.", header)


def table_rows(rows: Iterable[tuple[str, Sequence[str] | Broken]], cure: str) -> RawRows:
    """Turn lists of cells into rows with named columns. The first list that is not empty is the header."""
    header: list[str] = []
    for where, cells in rows:
        if isinstance(cells, Broken):
            if not header:
                raise UserError(f"{where}: {cells.problem}")
            yield where, cells
        elif not any(map(str.strip, cells)):
            continue
        elif not header:
            header = _trimmed(cells)
            if twice := [name for name, count in Counter(header).items() if name and count > 1]:
                raise UserError(f"{where}: two columns are called {twice[0]!r}. Rename one.")
        elif any(map(str.strip, cells[len(header) :])):
            yield where, Broken(f"there are {len(cells)} cells under {len(header)} columns. {cure}.")
        elif canonical(cells[0]) != header[0] or _trimmed(cells) != header:  # joined files repeat their header
            yield where, {name: cell for name, cell in zip(header, cells, strict=False) if name}


def is_table(text: str, label: str, names: Set[str], may_be_prose: bool) -> bool:
    """Whether the first line is a header. Prose has spaces after its commas, and other words than column names."""
    line = text.lstrip().partition("\n")[0]
    mark, cells = _split(line, names)
    if (known := _count(cells, names)) < 2:
        return False
    if may_be_prose and mark in ",;" and f"{mark} " in line and known < len(cells):
        log.warning("%s is read as text, though line 1 has column names. If it is a table, name it .csv.", label)
        return False
    log.info("%s starts with column names, so it is read as a table.", label)
    return True


def csv_rows(blocks: Iterable[str], label: str, names: Set[str]) -> RawRows:
    lines = lines_of(blocks, label)
    top = list(islice(lines, TITLE_LINES))
    marks, cells = zip(*(_split(line, names) for line in top), strict=True)
    start = find_header(cells, names) or 0
    start = next((index for index in range(start, len(top)) if top[index].strip()), start)
    report_title(cells[:start], f"{label}, line {start + 1}")
    mark = marks[start]
    # Unless the header has one too, a space after the delimiter belongs to the text: completions often start so.
    spaced = f"{mark} " in top[start]
    cure = "Put quotes around " + ("each cell" if mark == _NO_DELIMITER else f"cells that hold {mark!r}")
    cure += ', and double each " inside them'
    return table_rows(_cells(chain(top[start:], lines), label, start + 1, mark, spaced, cure), cure)


def _cells(
    lines: Iterable[str], label: str, first: int, mark: str, spaced: bool, cure: str
) -> Iterator[tuple[str, Sequence[str] | Broken]]:
    size = 0  # of the row that is being read

    def bounded() -> Iterator[str]:
        nonlocal size
        for text in lines:
            if (size := size + len(text) + 1) > limits.ROW_CHARACTERS:
                raise limits.TooLarge.at(where)
            yield text + "\n"

    csv.field_size_limit(2**31 - 1)
    reader = csv.reader(bounded(), delimiter=mark, skipinitialspace=spaced, strict=True)
    while True:
        before, size = reader.line_num, 0
        where = f"{label}, line {first + before}"
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            problem = f"invalid CSV ({error}). {cure}."
            if reader.line_num > before + 1:  # an open quote has swallowed rows, so skipping would lose them unseen
                raise UserError(f"{where}: {problem}") from None
            yield where, Broken(problem)
        else:
            if len(cells) > limits.ROW_VALUES:
                raise limits.TooLarge.at(where, limits.TOO_MANY_VALUES)
            yield where, UNDECODED if any(map(is_undecoded, cells)) else cells


def _split(line: str, names: Set[str]) -> tuple[str, list[str]]:
    """Read a line as a header, and return its likeliest delimiter and its cells."""
    line = line[:_LONGEST_HEADER]
    readings = {mark: [cell.strip(' "') for cell in line.split(mark)] for mark in (_NO_DELIMITER, *_DELIMITERS)}
    return max(readings.items(), key=lambda reading: (_count(reading[1], names), len(reading[1])))


def _count(cells: Sequence[str], names: Set[str]) -> int:
    return len(names & {folded(cell) for cell in cells if len(cell) < 200})


def _trimmed(cells: Sequence[str]) -> list[str]:
    names = [canonical(cell) for cell in cells]
    while names and not names[-1]:
        names.pop()
    return names
