"""Read Excel workbooks. Every cell becomes text, as in the CSV that Excel would save."""

import re
import warnings
import zipfile
from collections.abc import Iterator, Set
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

from coati.data import limits
from coati.data.formats.tables import TITLE_LINES, find_header, report_title, table_rows
from coati.data.record import Doubtful, RawRows
from coati.errors import CoatiError, UserError, brief


def xlsx_rows(path: Path, label: str, names: Set[str], wanted: str | None) -> RawRows:
    try:
        _refuse_inflated(path, label)
        # One view has the results of formulas, and only the other tells a formula without a result from an empty cell.
        with closing(_open(path, True)) as values, closing(_open(path, False)) as formulas:
            sheets = [sheet.title for sheet in values.worksheets if sheet.sheet_state == "visible" or wanted]
            tops = {name: list(islice(_texts(values[name], formulas[name]), TITLE_LINES)) for name in sheets}
            name = wanted if wanted in tops else _data_sheet(tops, names, label, wanted)
            start, place = find_header(tops[name], names) or 0, f"{label}, sheet {name!r}, row"
            report_title(tops[name][:start], f"{place} {start + 1}")
            rows = islice(enumerate(_texts(values[name], formulas[name]), 1), start, None)
            yield from table_rows(((f"{place} {number}", cells) for number, cells in rows), "Name every column")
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
    found = [name for name in filled if find_header(tops[name], names) is not None] or filled or list(tops)[:1]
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
