"""One file -> its rows, as a stream. The content decides the format where the name does not."""

import logging
import re
from collections.abc import Set
from itertools import chain
from pathlib import Path

from coati.data.formats.json_rows import json_rows
from coati.data.formats.parquet import parquet_rows
from coati.data.formats.tables import csv_rows, starts_with_header
from coati.data.formats.text import blocks_of, text_rows, unfenced
from coati.data.formats.xlsx import xlsx_rows
from coati.data.record import RawRows
from coati.errors import UserError

log = logging.getLogger(__name__)

JSON, TABLES, TEXT = (".json", ".jsonl", ".ndjson"), (".csv", ".tsv"), (".txt",)
SUFFIXES = (*JSON, *TABLES, *TEXT, ".parquet", ".xlsx")


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def file_rows(path: Path, label: str, names: Set[str], sheet: str | None) -> RawRows:
    """A table's header is the line that has one of `names`."""
    suffix = suffix_of(path)
    if suffix == ".parquet":
        return parquet_rows(path, label)
    if suffix == ".xlsx":
        return xlsx_rows(path, label, names, sheet)
    blocks = blocks_of(path, label)
    head = next(blocks, "")
    blocks = chain([head], blocks)
    if head.startswith(("PK\3\4", "PAR1\x15")) or (suffix not in SUFFIXES and re.search("[\0-\6]|^%PDF", head)):
        raise UserError(f"{label}: unknown kind of file. Save or name it as one of {', '.join(SUFFIXES)}.")
    if suffix in JSON or re.match(r'\s*(\[\s*)?\{\s*"', head):
        return json_rows(unfenced(blocks), label)
    if suffix in TABLES or starts_with_header(head, names):
        return csv_rows(unfenced(blocks), label, names)
    if suffix not in TEXT:
        log.warning("%s: its name does not tell its format, so it is read as a text on each line.", label)
    return text_rows(blocks, label)
