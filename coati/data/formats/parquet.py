"""Parquet files."""

from itertools import count
from pathlib import Path

from coati.data.record import RawRows
from coati.errors import UserError, brief

_BATCH = 256


def parquet_rows(path: Path, label: str) -> RawRows:
    from pyarrow import parquet

    numbers = count(1)
    try:
        # An open file, because Arrow would take some names for URLs.
        with open(path, "rb") as file:
            for batch in parquet.ParquetFile(file, buffer_size=1 << 20).iter_batches(_BATCH, use_threads=False):
                for row in batch.to_pylist():
                    yield f"{label}, row {next(numbers)}", row
    except Exception as error:  # Arrow has many kinds
        cure = "Check that it is a whole Parquet file"
        raise UserError(f"{label} cannot be read: {brief(error):.200}. {cure}.") from error
