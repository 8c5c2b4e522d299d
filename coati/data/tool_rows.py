"""Tools and calls, as OpenAI's and ShareGPT's rows write them -> the form of `transformers`."""

import json
from collections.abc import Collection, Mapping, Sequence, Sized
from typing import Any, NamedTuple

from coati.data import limits
from coati.data.conversation import Conversation, Turn
from coati.data.record import Record
from coati.data.store import is_json

_ARGUMENT_KEYS = ("arguments", "parameters", "args")
_LABELS = ("id", "call_id", "index", "type", "function", "name")
_HOLD_VALUES = ("default", "const", "enum", "examples")  # null is a proper value in these keywords, and in no other
_HOLD_NAMES = ("properties", "patternProperties", "$defs", "definitions")


class Function(NamedTuple):
    """What a tool call asks for."""

    name: str
    arguments: Mapping[str, Any]
    other_keys: Collection[str]  # the call's keys that hold something else
    names_arguments: bool  # whether the call has a key for its arguments at all

    def stray_argument(self, parameters: Collection[str] = ()) -> str | None:
        """A key that seems to hold an argument, which the call would run without. `parameters` are the tool's."""
        suspects = (*_ARGUMENT_KEYS, *parameters)
        return next((key for key in self.other_keys if key in suspects or not self.names_arguments), None)


def function_of(call: Any, argument_keys: Sequence[str] = _ARGUMENT_KEYS) -> Function:
    """Read a call in any of its spellings, from a row or from a reply. A `ValueError` says what is wrong with it."""
    function = (call.get("function") or call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise ValueError("has no name. Give each call a name and arguments")
    key = next((key for key in argument_keys if function.get(key)), None)
    try:
        arguments = function[key] if key else {}
        arguments = limits.parsed_json(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError) as error:
        raise ValueError(f"is invalid JSON ({getattr(error, 'msg', error)}). Fix that row") from None
    if not isinstance(arguments, Mapping):
        raise ValueError("has arguments that are not an object. Give each argument by its name")
    given = {**call, **function}
    others = [name for name, value in given.items() if name not in (key, *_LABELS) and not _is_blank(value)]
    return Function(function["name"], arguments, others, any(function.get(key) is not None for key in argument_keys))


def schemas_by_name(tools: Sequence[Mapping[str, Any]]) -> dict[str, Mapping[str, Any]]:
    """Each tool's description and parameters. A tool without a name is left out."""
    functions = (tool.get("function", tool) for tool in tools)
    return {tool["name"]: tool for tool in functions if isinstance(tool, Mapping) and isinstance(tool.get("name"), str)}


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
    tools = checked_json(record, "'tools'", tools)
    return tuple(unpadded_schema(tools) if record.rules.strips_arrow_padding else tools)


def calls_of(record: Record, name: str, value: Any) -> list[dict[str, Any]]:
    """One call or several, as objects or JSON text. Their arguments become objects."""
    what, calls = f"a tool call in {name!r}", []
    for call in _listed(_json(record, what, value) if isinstance(value, str) else value):
        try:
            function = function_of(call, _ARGUMENT_KEYS if record.rules.checks_call_arguments else _ARGUMENT_KEYS[:2])
        except ValueError as error:
            raise record.error(f"{what} {error}.") from None
        if record.rules.checks_call_arguments and (key := function.stray_argument()):
            raise record.error(f"{what} has {key!r:.40}, which would be lost. Put its arguments under 'arguments'.")
        with_id = {"id": call["id"]} if call.get("id") is not None else {}
        named = {"name": function.name, "arguments": function.arguments}
        calls.append({**with_id, "type": "function", "function": named})
    return checked_json(record, what, calls)


def checked_json(record: Record, what: str, value: Any) -> Any:
    """`value` in plain JSON types, with text that a tokenizer takes."""
    if limits.is_too_deep({what: value}, record.where):
        raise record.error(limits.TOO_DEEP)
    try:
        text = json.dumps(value, ensure_ascii=False, default=lambda array: array.tolist()).encode()
    except (TypeError, ValueError, AttributeError):
        problem = f"{what} holds broken Unicode, or a value that is not JSON"
        raise record.error(f"{problem}. Fix or remove that row.") from None
    return value if is_json(value) else json.loads(text)


def _json(record: Record, what: str, text: str) -> Any:
    try:
        return limits.parsed_json(text)
    except (ValueError, RecursionError) as error:
        raise record.error(f"{what} is invalid JSON ({getattr(error, 'msg', error)}). Fix that row.") from None


def _is_blank(value: Any) -> bool:
    """Tables fill the keys that a row lacks with null."""
    return value is None or (isinstance(value, Sized) and not len(value))


def _listed(value: Any) -> list[Any]:
    value = value.tolist() if hasattr(value, "tolist") else value
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def _schema_of(function: Any) -> dict[str, Any]:
    from transformers.utils import get_json_schema

    return get_json_schema(function)


def unpadded_schema(schema: Any) -> Any:
    """A schema without the nulls that Arrow adds for the keys of other rows. They stay in rows saved as JSON too."""
    if isinstance(schema, list):
        return list(map(unpadded_schema, schema))
    if not isinstance(schema, dict):
        return schema
    kept = {}
    for key, value in schema.items():
        if key in _HOLD_VALUES:
            kept[key] = value
        elif key in _HOLD_NAMES and isinstance(value, dict):
            kept[key] = {name: unpadded_schema(inner) for name, inner in value.items() if inner is not None}
        elif value is not None:
            kept[key] = unpadded_schema(value)
    return kept


def with_unpadded_calls(conversation: Conversation, tools: Sequence[Mapping[str, Any]]) -> Conversation:
    """Undo in calls what Arrow adds: nulls, and 3.0 for 3. Only the tools' schemas tell these from what was meant."""
    functions = [function for tool in tools if isinstance(function := tool.get("function"), dict)]
    parameters = {str(function.get("name")): function.get("parameters") for function in functions}

    def unpadded(turn: Turn) -> Turn:
        calls = []
        for call in turn.tool_calls:
            function = call["function"]
            arguments = _unpadded_value(function["arguments"], parameters.get(function["name"]))
            calls.append({**call, "function": {**function, "arguments": arguments}})
        return turn._replace(extra={**turn.extra, "tool_calls": calls}) if calls else turn

    return conversation.with_turns(*map(unpadded, conversation.turns))


def _unpadded_value(value: Any, schema: Any) -> Any:
    if not isinstance(schema, dict):
        return value
    if isinstance(value, float) and value.is_integer() and schema.get("type") == "integer":
        return int(value)
    if isinstance(value, list):
        return [_unpadded_value(item, schema.get("items")) for item in value]
    if isinstance(value, dict) and isinstance(declared := schema.get("properties"), dict):
        kept = ((key, item) for key, item in value.items() if item is not None or _may_be_null(declared.get(key)))
        return {key: _unpadded_value(item, declared.get(key)) for key, item in kept}
    return value


def _may_be_null(schema: Any) -> bool:
    if not isinstance(schema, dict):
        return False
    kind = schema.get("type")
    return not isinstance(kind, str | list) or "null" in kind or schema.get("nullable") is True
