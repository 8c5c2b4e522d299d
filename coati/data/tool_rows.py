"""Tools and calls, as OpenAI's and ShareGPT's rows write them -> the form of `transformers`."""

import json
from collections.abc import Mapping
from typing import Any

from coati.data import limits
from coati.data.packing import is_json
from coati.data.record import Record


def tools_of(record: Record) -> tuple[dict[str, Any], ...]:
    """The row's JSON schemas. A column of that name may also hold something else, for a reward function."""
    tools = record.fields.get(record.first("tools") or "functions")
    if tools is None:
        return ()
    if isinstance(tools, str) and tools.lstrip().startswith(("[", "{")):
        tools = _json(record, "'tools'", tools)
    tools = _listed(tools.strip() or None if isinstance(tools, str) else tools)
    tools = [_schema_of(tool) if callable(tool) else tool for tool in tools]
    if not all(isinstance(tool, Mapping) for tool in tools):
        record.notes["'tools' holds no JSON schemas, so the template does not get it"] += 1
        return ()
    tools = [
        tool if "function" in tool or "name" not in tool else {"type": "function", "function": tool} for tool in tools
    ]
    return tuple(checked_json(record, "'tools'", tools))


def calls_of(record: Record, name: str, value: Any) -> list[dict[str, Any]]:
    """One call or several, as objects or JSON text. Their arguments become objects."""
    what, calls = f"a tool call in {name!r}", []
    for call in _listed(_json(record, what, value) if isinstance(value, str) else value):
        function = (call.get("function") or call) if isinstance(call, Mapping) else None
        if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
            raise record.error(f"{what} has no name. Give each call a name and arguments.")
        arguments = function.get("arguments") or function.get("parameters") or {}
        arguments = _json(record, what, arguments) if isinstance(arguments, str) else arguments
        if not isinstance(arguments, Mapping):
            raise record.error(f"the arguments of {what} are not an object. Give each argument by its name.")
        with_id = {"id": call["id"]} if call.get("id") is not None else {}
        calls.append({**with_id, "type": "function", "function": {"name": function["name"], "arguments": arguments}})
    return checked_json(record, what, calls)


def checked_json(record: Record, what: str, value: Any) -> Any:
    """`value` in plain JSON types, with text that a tokenizer takes."""
    if limits.is_too_deep({what: value}, record.where):
        raise record.error(limits.TOO_DEEP)
    try:
        text = json.dumps(value, ensure_ascii=False, default=lambda array: array.tolist()).encode()
    except (TypeError, ValueError, AttributeError):
        raise record.error(
            f"{what} holds broken Unicode, or a value that is not JSON. Fix or remove that row."
        ) from None
    return value if is_json(value) else json.loads(text)


def _json(record: Record, what: str, text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise record.error(f"{what} is invalid JSON ({getattr(error, 'msg', error)}). Fix that row.") from None


def _listed(value: Any) -> list[Any]:
    value = value.tolist() if hasattr(value, "tolist") else value
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def _schema_of(function: Any) -> dict[str, Any]:
    from transformers.utils import get_json_schema

    return get_json_schema(function)
