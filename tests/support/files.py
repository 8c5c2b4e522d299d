"""Rows, saved by other libraries than the ones under test, and read back."""

import csv
import io
import json

from coati.config.data import DataOptions
from coati.data import DataSource, as_answer, read_rows


def table(rows, delimiter=",", **options):
    text = io.StringIO()
    cells = [list(rows[0]), *([row[key] for key in rows[0]] for row in rows)]
    csv.writer(text, delimiter=delimiter, **options).writerows(cells)
    return text.getvalue()


def lines(rows, **options):
    return "\n".join(json.dumps(row, ensure_ascii=False, **options) for row in rows)


def workbook(change=lambda book: None, **sheets):
    """Each sheet is a list of lists of cells."""
    import openpyxl

    book, file = openpyxl.Workbook(), io.BytesIO()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for cells in rows:
            sheet.append(cells)
    change(book)
    book.save(file)
    return file.getvalue()


def parquet(rows):
    import pyarrow.parquet

    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file := io.BytesIO())
    return file.getvalue()


def saved(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def columns(dataset, subset=None, limit=None, held_out=False):
    """The rows as they stand, before their shape is recognised. `held_out` prefers a test split."""
    source, rows = DataSource.open(dataset, "--dataset", subset), []
    split = source.split(held_out=held_out)
    read_rows(source, split, lambda record: rows.append(record.columns) or [], DataOptions(), limit)
    return rows


def read(dataset, recognise=as_answer, max_rows=None, **flags):
    options = DataOptions(**flags)
    source = DataSource.open(dataset, "--dataset", options.subset)
    return read_rows(source, source.split(options.split), recognise, options, max_rows)


def texts(dataset, **flags):
    """What each turn of each row says."""
    return [[turn.content for turn in conversation.turns] for conversation in read(dataset, **flags)]
