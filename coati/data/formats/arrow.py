"""Undo what Arrow does to the values that are saved in it.

Arrow gives all objects of a column the same keys, and fills in null where one lacked a key. The Json type of `datasets`
avoids that, by keeping each value as JSON text.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

from coati.data import limits
from coati.data.record import Broken

Restore = Callable[[Any], Any]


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
    return map(restorer(schema, json_is_text=False), rows)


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
