"""Files, folders and hub names -> records. This is the one place that reads data."""

import codecs
import csv
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from coati.data.columns import KNOWN, canonical
from coati.data.hub import hub_rows
from coati.errors import UserError, brief
from coati.options import could_be_hub_name

_JSON, _TABLES, _TEXT = (".json", ".jsonl", ".ndjson"), (".csv", ".tsv"), (".txt",)


@dataclass(frozen=True)
class Record:
    columns: Mapping[str, Any]
    where: str  # the file and row, for messages

    def error(self, problem: str) -> UserError:
        return UserError(f"{self.where}: {problem}")


def read_records(
    dataset: Any, flag: str, subset: str | None = None, limit: int | None = None, held_out: bool = False
) -> list[Record]:
    """`dataset` is a path, a hub name or an iterable of mappings. `held_out` prefers a test split, if it has one."""
    label = f"{flag} {dataset}" if isinstance(dataset, str | Path) else flag
    records = []
    for place, row in islice(_rows(dataset, label, subset, held_out), limit):
        where = f"{label}, {place}"
        if not isinstance(row, str | Mapping):
            raise UserError(f"{where}: a row must be an object with named columns, not {type(row).__name__}.")
        columns = {"text": row} if isinstance(row, str) else {canonical(name): row[name] for name in row}
        if len(columns) < len(row) and not isinstance(row, str):
            raise UserError(f"{where}: two columns differ only in case or spacing. Rename one of them.")
        records.append(Record(columns, where))
    if not records:
        raise UserError(f"{label} has no rows. Give data with at least one.")
    return records


def _rows(dataset: Any, label: str, subset: str | None, held_out: bool) -> Iterable[tuple[str, Any]]:
    if not isinstance(dataset, str | Path):
        return _numbered(dataset)
    path = Path(dataset)
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    is_hub_name = could_be_hub_name(dataset) and suffix not in (*_JSON, *_TABLES, *_TEXT, ".parquet")
    if not path.exists() and not is_hub_name:
        raise UserError(f"{label}: there is no such file or folder. Check the path.")
    if not path.exists() or path.is_dir() or suffix == ".parquet":
        return _numbered(hub_rows(str(dataset), label, subset, held_out))
    text = read_text(path, label)
    if suffix in _JSON or (suffix not in _TABLES and re.match(r'\s*(\[\s*)?\{\s*"', text)):
        return _json_rows(text, label)
    if suffix in _TABLES:
        return _table_rows(text, label)
    if suffix in _TEXT:
        return ((f"line {number}", line.strip()) for number, line in _lines(text))
    raise UserError(f"{label}: unknown kind of file. Use .json, .jsonl, .csv, .tsv, .txt (each also .gz) or .parquet.")


def read_text(path: Path, label: str) -> str:
    try:
        raw = path.read_bytes()
        raw = gzip.decompress(raw) if raw.startswith(b"\x1f\x8b") else raw
        return raw.decode("utf-16" if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise UserError(f"{label}, line {line}: this is not UTF-8 text. Save the file as UTF-8.") from None
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"{label} cannot be read: {brief(error)}. Check that the file is whole and readable.") from None


def _numbered(rows: Iterable[Any]) -> Iterator[tuple[str, Any]]:
    return ((f"row {number}", row) for number, row in enumerate(rows, 1))


def _lines(text: str) -> Iterator[tuple[int, str]]:
    # Not `splitlines`, which also cuts at characters that may stand inside a row.
    return ((number, line) for number, line in enumerate(io.StringIO(text, newline=None), 1) if line.strip())


def _json_rows(text: str, label: str) -> Iterator[tuple[str, Any]]:
    """JSON and JSON Lines alike, whatever the file is called: a series of values."""
    decoder, blank, line, at = json.JSONDecoder(), re.compile(r"[\s\ufeff]*"), 1, 0
    while (gap := blank.match(text, at)) and (start := gap.end()) < len(text):
        line += text.count("\n", at, start)
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            # In JSON Lines, a row that is cut short is noticed only on the next line.
            place = line if text[start] == "{" and text[start + 1 : start + 2] not in "\r\n" else error.lineno
            raise UserError(f"{label}, line {place}: invalid JSON ({error.msg}). Fix or remove that row.") from None
        if at == 0 and not text[end:].strip() and (rows := _whole_file_rows(value)) is not None:
            yield from _numbered(rows)
        else:
            yield f"line {line}", value
        line, at = line + text.count("\n", start, end), end


def _whole_file_rows(value: Any) -> list[Any] | None:
    """The rows of a file that is one list, or one object around one list."""
    if isinstance(value, dict) and not KNOWN & set(map(canonical, value)):
        lists = [item for item in value.values() if isinstance(item, list)]
        value = lists[0] if len(lists) == 1 else value
    return value if isinstance(value, list) else None


def _table_rows(text: str, label: str) -> Iterator[tuple[str, Any]]:
    csv.field_size_limit(2**31 - 1)
    header_line, delimiter, spaced = _find_header(text)
    # Unless the header has one too, a space after the delimiter belongs to the text: completions often start so.
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=spaced, strict=True)
    header: list[str] = []
    line = 1
    try:
        for cells in reader:
            if not header and line >= header_line and any(cells):
                header = [canonical(name) for name in cells]
                if twice := {name for name in header if name and header.count(name) > 1}:
                    raise UserError(f"{label}, line {line}: two columns are called {min(twice)!r}. Rename one.")
            elif header and any(cell.strip() for cell in cells) and [canonical(cell) for cell in cells] != header:
                if any(cell.strip() for cell in cells[len(header) :]):
                    raise csv.Error(f"{len(cells)} cells under {len(header)} columns")
                yield f"line {line}", {name: cell for name, cell in zip(header, cells, strict=False) if name}
            line = reader.line_num + 1
    except csv.Error as error:
        cure = f'Put quotes around cells that hold {delimiter!r}, and double each " inside them'
        raise UserError(f"{label}, line {line}: invalid CSV ({error}). {cure}.") from None


def _find_header(text: str) -> tuple[int, str, bool]:
    """The first line that names a known column, below any title; its delimiter; and whether a space follows that."""
    for number, line in islice(_lines(text), 20):
        known = {mark: len(KNOWN & {canonical(name.strip(' \n"')) for name in line.split(mark)}) for mark in ",;\t|"}
        if any(known.values()):
            mark = max(known, key=known.__getitem__)
            return number, mark, f"{mark} " in line
    return 1, ",", False
