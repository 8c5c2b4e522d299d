"""Read the rows of one file as a stream. Where the file's name does not tell its format, its content does."""

import logging
import re
from collections.abc import Set
from itertools import chain
from pathlib import Path

from coati.config.data import DataOptions
from coati.data.columns import CONTENT
from coati.data.formats import decoding
from coati.data.formats.arrow import parquet_rows
from coati.data.formats.json_rows import json_rows
from coati.data.formats.tables import csv_rows, is_table, xlsx_rows
from coati.data.record import RawRows
from coati.errors import UserError
from coati.migration import rules_of

log = logging.getLogger(__name__)

JSON, TABLES, TEXT = (".json", ".jsonl", ".ndjson"), (".csv", ".tsv"), (".txt",)
SUFFIXES = (*JSON, *TABLES, *TEXT, ".parquet", ".xlsx")


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def file_rows(path: Path, label: str, mapped: Set[str], sheet: str | None, options: DataOptions) -> RawRows:
    """Yield each row with its place. `mapped` has the columns that --columns names, which help to find a header."""
    suffix, names, rules = suffix_of(path), CONTENT | mapped, rules_of(options)
    if suffix == ".parquet":
        return parquet_rows(path, label, rules.strips_arrow_padding)
    if suffix == ".xlsx":
        return xlsx_rows(path, label, names, sheet)
    raw = decoding.bytes_of(path, label)
    start = next(raw, b"")
    if start.startswith((b"PK\3\4", b"PAR1\x15")) or (suffix not in SUFFIXES and start.startswith(b"%PDF")):
        raise _unknown_kind(label)
    blocks = decoding.text_of(chain([start], raw), label, options.encoding)
    head = next(blocks, "")
    blocks = chain([head], blocks)
    if options.encoding is None and re.search(r"\A.{0,3}\x00|\n\x00[^\x00]", head):
        raise UserError(f"{label} has NUL characters, as UTF-16 without a mark does. {decoding.CURE} to utf-16-le.")
    if suffix not in SUFFIXES and re.search("[\0-\6]", head):
        raise _unknown_kind(label)
    if suffix in JSON or re.match(r'\s*(\[\s*)?\{\s*"', head):
        return json_rows(decoding.unfenced(blocks), label, mapped, rules.checks_guesses)
    if suffix in TABLES or is_table(head, label, names, may_be_prose=rules.checks_guesses and not mapped):
        return csv_rows(decoding.unfenced(blocks), label, names)
    if suffix not in TEXT:
        log.warning("%s: its name does not tell its format, so it is read as a text on each line.", label)
    return decoding.text_rows(blocks, label)


def _unknown_kind(label: str) -> UserError:
    return UserError(f"{label}: unknown kind of file. Save or name it as one of {', '.join(SUFFIXES)}.")
