"""Take out of tools and calls what a table has added to them.

Rows that were once in Arrow keep its marks when they are saved as JSON: null for the keys of other rows, and 3.0 for
3. Only the tools' schemas tell these from what was meant.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from coati.data.conversation import Conversation, Turn

_HOLD_VALUES = ("default", "const", "enum", "examples")  # null is a proper value in these keywords, and in no other
_HOLD_NAMES = ("properties", "patternProperties", "$defs", "definitions")


def unpadded_schema(schema: Any) -> Any:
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
