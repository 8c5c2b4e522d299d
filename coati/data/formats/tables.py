"""Read CSV, TSV and Excel workbooks. The header may stand below a title."""

import csv
import logging
import re
import warnings
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence, Set
from contextlib import closing
from itertools import chain, islice
from pathlib import Path
from typing import Any

from coati.data import limits
from coati.data.columns import canonical, folded
from coati.data.formats.decoding import UNDECODED, is_undecoded, lines_of
from coati.data.record import Broken, Doubtful, RawRows
from coati.errors import CoatiError, UserError, brief

log = logging.getLogger(__name__)

_TITLE_LINES = 40
_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"
_LONGEST_HEADER = 100_000


def _find_header(top: Sequence[Sequence[str]], names: Set[str]) -> int | None:
    """Find the first row with one of the column `names`, but skip a one-word title just above the header."""
    counts = [_count(cells, names) for cells in top]
    for index, cells in enumerate(top):
        is_title = sum(bool(cell.strip()) for cell in cells) == 1 and max(counts[index : index + 3]) > 1
        if counts[index] and not is_title:
            return index
    return None


def _report_title(title: Iterable[Sequence[str]], header: str) -> None:
    if any(cell.strip() and not cell.startswith("sep=") for cells in title for cell in cells):
        log.warning("%s is taken as the header, and the text above it as a title.", header)


def _table_rows(rows: Iterable[tuple[str, Sequence[str] | Broken]], cure: str) -> RawRows:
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
    top = list(islice(lines, _TITLE_LINES))
    marks, cells = zip(*(_split(line, names) for line in top), strict=True)
    start = _find_header(cells, names) or 0
    start = next((index for index in range(start, len(top)) if top[index].strip()), start)
    _report_title(cells[:start], f"{label}, line {start + 1}")
    mark = marks[start]
    # Unless the header has one too, a space after the delimiter belongs to the text: completions often start so.
    spaced = f"{mark} " in top[start]
    cure = "Put quotes around " + ("each cell" if mark == _NO_DELIMITER else f"cells that hold {mark!r}")
    cure += ', and double each " inside them'
    return _table_rows(_cells(chain(top[start:], lines), label, start + 1, mark, spaced, cure), cure)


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


def xlsx_rows(path: Path, label: str, names: Set[str], wanted: str | None) -> RawRows:
    """Read a workbook's sheet. Every cell becomes text, as in the CSV that Excel would save."""
    try:
        _refuse_inflated(path, label)
        # One view has the results of formulas, and only the other tells a formula without a result from an empty cell.
        with closing(_open(path, True)) as values, closing(_open(path, False)) as formulas:
            sheets = [sheet.title for sheet in values.worksheets if sheet.sheet_state == "visible" or wanted]
            tops = {name: list(islice(_texts(values[name], formulas[name]), _TITLE_LINES)) for name in sheets}
            name = wanted if wanted in tops else _data_sheet(tops, names, label, wanted)
            start, place = _find_header(tops[name], names) or 0, f"{label}, sheet {name!r}, row"
            _report_title(tops[name][:start], f"{place} {start + 1}")
            rows = islice(enumerate(_texts(values[name], formulas[name]), 1), start, None)
            yield from _table_rows(((f"{place} {number}", cells) for number, cells in rows), "Name every column")
    except CoatiError:
        raise
    except Exception as error:  # zipfile, the XML parser and openpyxl each have their own kinds
        raise UserError(f"{label} cannot be read: {brief(error):.200}. Save it again as .xlsx, or as CSV.") from error


def _open(path: Path, results: bool) -> Any:
    import openpyxl

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about styles and other parts that hold no text
        return openpyxl.load_workbook(path, read_only=True, data_only=results, keep_links=False)


def _refuse_inflated(path: Path, label: str) -> None:
    """Refuse a workbook that unpacks to too much, since openpyxl loads all its strings before it gives a row."""
    with zipfile.ZipFile(path) as archive:
        for part in archive.infolist():
            if part.file_size > max(limits.ROW_CHARACTERS, limits.PACKING * part.compress_size):
                raise UserError(f"{label} unpacks to over {limits.PACKING} times its size. Save it as CSV.")


def _data_sheet(tops: dict[str, list[list[str]]], names: Set[str], label: str, wanted: str | None) -> str:
    filled = [name for name, top in tops.items() if any(map(any, top))]
    found = [name for name in filled if _find_header(tops[name], names) is not None] or filled or list(tops)[:1]
    if len(found) > 1:
        problem = f"has no sheet {wanted!r}" if wanted else "has several sheets that could hold the rows"
        raise UserError(f"{label} {problem}. Name one of {', '.join(map(repr, found))} with --subset.")
    return found[0]


def _texts(values: Any, formulas: Any) -> Iterator[list[str]]:
    values.reset_dimensions()  # some programs state them wrongly
    formulas.reset_dimensions()
    for row in zip(values.iter_rows(), formulas.iter_rows(), strict=True):
        yield list(map(_text, *row))


def _text(cell: Any, written: Any) -> str:
    value = cell.value
    if value is None:
        is_uncomputed = written.data_type == "f" and cell.data_type != "str"
        return Doubtful(written.value) if is_uncomputed else ""
    if cell.data_type in ("d", "e"):
        return Doubtful(value)
    if isinstance(value, str):
        return re.sub(r"(_x000D_|\r)\n?", "\n", value)
    if isinstance(value, bool):
        return str(value).upper()
    if shown := re.fullmatch(r"(0+)(?:\.(0+))?(%?)", cell.number_format):  # 007, 1.50 or 12%
        digits, decimals, percent = shown.groups("")
        width = len(digits) + (len(decimals) + 1 if decimals else 0)
        return f"{value * (100 if percent else 1):0{width}.{len(decimals)}f}{percent}"
    return str(value) if isinstance(value, int) else f"{value:.15g}"
