"""Read Parquet files, and undo what Arrow does to the values that are saved in it.

Arrow gives all objects of a column the same keys, and fills in null where one lacked a key. The Json type of `datasets`
avoids that, by keeping each value as JSON text.
"""

import copy
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from itertools import count
from pathlib import Path
from typing import IO, Any

from coati.data import limits
from coati.data.record import Broken, RawRows
from coati.errors import CoatiError, UserError, brief

Restore = Callable[[Any], Any]

_BATCH_ROWS = 256
_STREAMED: dict[str, Any] = {"buffer_size": 1 << 20, "pre_buffer": False}  # else Arrow reads a whole row group at once
_SMALL_ROW = 10_000
_VALUE_BYTES = 64  # about what a value costs in Python, besides its text


def restorer(schema: Iterable[Any], json_is_text: bool) -> Restore:
    """Make a function that restores one row of a table. JSON is text in Parquet, but `datasets` has parsed it."""
    columns = {field.name: restore for field in schema if (restore := _restorer(field, json_is_text))}

    def restored(row: Any) -> Any:
        if not isinstance(row, Mapping):
            return row
        try:
            return {**row, **{name: restore(row[name]) for name, restore in columns.items() if name in row}}
        except (ValueError, RecursionError) as error:
            return Broken(f"a value of the Json type is invalid ({getattr(error, 'msg', error)}). Fix that row.")

    return restored if columns else _unchanged


def restored_rows(rows: Iterable[Any]) -> Iterator[Any]:
    """Restore the rows of a data set of the `datasets` library. Any other rows stay as they are."""
    schema = getattr(getattr(rows, "features", None), "arrow_schema", ())
    return map(restorer(schema, json_is_text=False), _with_image_files(rows) if schema else rows)


def _with_image_files(rows: Any) -> Any:
    """Have a data set give its images as their bytes or paths. To decode them, it would open any path or URL."""
    is_as_stored = getattr(rows, "format", {"type": "custom"})["type"] is None  # else the user's code may need pictures
    if not is_as_stored or not any(_image_features(rows.features)):
        return rows
    rows = copy.deepcopy(rows)  # which shares the table
    for feature in _image_features(rows.info.features):
        feature.decode = False
    return rows


def _image_features(feature: Any) -> Iterator[Any]:
    if type(feature).__name__ == "Image":
        yield feature
    elif hasattr(feature, "feature"):  # a list
        yield from _image_features(feature.feature)
    elif isinstance(feature, Mapping | list):
        for inner in feature.values() if isinstance(feature, Mapping) else feature:
            yield from _image_features(inner)


def _restorer(field: Any, json_is_text: bool) -> Restore | None:
    """Make a function that restores one field's values, or return None if they need no change."""
    from pyarrow import types

    kind = field.type
    if getattr(kind, "extension_name", None) == "arrow.json":
        return (lambda text: None if text is None else limits.parsed_json(text)) if json_is_text else None
    if types.is_struct(kind):
        inner = {part.name: restore for part in kind if (restore := _restorer(part, json_is_text))}
        return partial(_object, inner, {part.name for part in kind if types.is_null(part.type)})
    if types.is_map(kind):
        restore_item = _restorer(kind.item_field, json_is_text) or _unchanged
        return lambda pairs: {key: restore_item(item) for key, item in pairs} if isinstance(pairs, list) else pairs
    if hasattr(kind, "value_field") and (restore := _restorer(kind.value_field, json_is_text)):
        return lambda items: list(map(restore, items)) if isinstance(items, list) else items
    return None


def _object(inner: Mapping[str, Restore], always_null: set[str], value: Any) -> Any:
    """Drop an object's null keys. One that is null in all rows cannot have come from another row, so it stays."""
    if not isinstance(value, dict) or not (inner or any(item is None for item in value.values())):
        return value
    kept = ((key, item) for key, item in value.items() if item is not None or key in always_null)
    return {key: inner.get(key, _unchanged)(item) for key, item in kept}


def _unchanged(value: Any) -> Any:
    return value


def parquet_rows(path: Path, label: str, strips_padding: bool = True) -> RawRows:
    """Yield a file's rows. A small file can stand for gigabytes, so sizes are estimated before anything is unpacked."""
    numbers = count(1)
    try:
        # An open file, because Arrow would take some names for URLs.
        with open(path, "rb") as file:
            for batch in _batches(file, label):
                rows = batch.to_pylist()
                for row in map(restorer(batch.schema, json_is_text=True), rows) if strips_padding else rows:
                    yield f"{label}, row {next(numbers)}", row
    except CoatiError:
        raise
    except MemoryError:
        raise UserError(f"{label}, row {next(numbers)} or soon after: too large for the memory. Split it.") from None
    except Exception as error:  # Arrow has many kinds
        cure = "Check that it is a whole Parquet file"
        raise UserError(f"{label} cannot be read: {brief(error):.200}. {cure}.") from error


def _batches(file: IO[bytes], label: str) -> Iterator[Any]:
    from pyarrow import parquet

    table = parquet.ParquetFile(file, **_STREAMED)
    groups = [table.metadata.row_group(index) for index in range(table.num_row_groups)]
    chunks = [group.column(index) for group in groups for index in range(group.num_columns)]
    room = max(limits.UNPACKED_BYTES, limits.PARQUET_PACKING * os.fstat(file.fileno()).st_size)
    if sum(map(_least_bytes, chunks)) > room or any(map(_is_inflated, chunks)):
        raise _too_packed(label)
    for index in (index for index, group in enumerate(groups) if group.num_rows):
        row_bytes = _row_bytes(file, table.metadata, index)
        if row_bytes > limits.UNPACKED_BYTES:
            raise _too_packed(label)
        size = min(_BATCH_ROWS, limits.UNPACKED_BYTES // 4 // row_bytes + 1)
        for batch in table.iter_batches(size, [index], use_threads=False):
            room -= batch.nbytes
            if room < 0:
                raise _too_packed(label)
            yield batch


def _least_bytes(chunk: Any) -> int:
    return chunk.total_uncompressed_size + _VALUE_BYTES * chunk.num_values


def _is_inflated(chunk: Any) -> bool:
    """Whether a column's chunk unpacks to too much. It may be a single page, which is unpacked whole."""
    return chunk.total_uncompressed_size > max(limits.UNPACKED_BYTES // 2, limits.PACKING * chunk.total_compressed_size)


def _row_bytes(file: IO[bytes], metadata: Any, index: int) -> int:
    """Estimate the bytes of a row group's mean row, as if each text in it were its column's longest repeated one."""
    group, total = metadata.row_group(index), 0
    for column in range(group.num_columns):
        chunk = group.column(column)
        total += _least_bytes(chunk)
        may_repeat = chunk.has_dictionary_page and chunk.physical_type == "BYTE_ARRAY"
        if may_repeat and total // group.num_rows <= limits.UNPACKED_BYTES:
            total += chunk.num_values * _longest_entry(file, metadata, index, column)
    return total // group.num_rows + 1


def _longest_entry(file: IO[bytes], metadata: Any, index: int, column: int) -> int:
    """Measure a column's longest repeated text. Those are in a dictionary, which comes with the first text read."""
    import pyarrow
    from pyarrow import compute, parquet

    group = metadata.row_group(index)
    chunk = group.column(column)
    if chunk.total_uncompressed_size * chunk.num_values <= _SMALL_ROW * group.num_rows:
        return chunk.total_uncompressed_size  # it cannot be longer, and this is not worth a look
    table = parquet.ParquetFile(file, metadata=metadata, read_dictionary=[column], **_STREAMED)
    for batch in table.iter_batches(1, [index], [metadata.schema.column(column).path], use_threads=False):
        values = batch.column(0)
        while values.type.num_fields:
            values = values.field(0) if pyarrow.types.is_struct(values.type) else values.values
        if not pyarrow.types.is_dictionary(values.type):
            break
        if len(values.dictionary):
            return compute.max(compute.binary_length(values.dictionary)).as_py()
    return 0


def _too_packed(label: str) -> UserError:
    cure = "Check where it came from, or save its rows as JSON Lines"
    return UserError(f"{label} unpacks to far more than its size, or to rows that are too large. {cure}.")
