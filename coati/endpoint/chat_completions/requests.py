"""The body of a request -> a `Call`. A parameter that cannot be honoured is refused by name."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from coati.config.templates import template_kwargs
from coati.data import Conversation, Turn
from coati.data.conversation import REASONING_KEYS
from coati.data.parts import read_message
from coati.data.tool_rows import function_of, schemas_by_name
from coati.endpoint.calls import Call, Refusal
from coati.errors import UserError

MOST_CHOICES, MOST_STOP_STRINGS, LONGEST_STOP_STRING = 128, 16, 256

_READ = {
    *("messages", "tools", "tool_choice", "parallel_tool_calls", "chat_template_kwargs", "reasoning_effort"),
    *("n", "max_tokens", "max_completion_tokens", "stop", "temperature", "top_k", "top_p", "seed"),
    *("model", "stream", "stream_options", "logprobs"),
}
# These are for OpenAI's books and caches, and change no reply.
_WITHOUT_EFFECT = {
    *("user", "metadata", "store", "service_tier", "safety_identifier"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"),
}
# Clients send these with the value that turns them off.
_TURNED_OFF: dict[str, Any] = {
    **dict.fromkeys(("frequency_penalty", "presence_penalty", "top_logprobs", "min_p"), 0),
    "repetition_penalty": 1,
    "logit_bias": {},
    "modalities": ["text"],
    "response_format": {"type": "text"},
}
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
_KINDS = {bool: "true or false", str: "a string", list: "an array", dict: "an object"}


def read_call(body: Any) -> Call:
    body = _object(body, "The request")
    for name in sorted(body.keys() - _READ - _WITHOUT_EFFECT):
        if body[name] != _TURNED_OFF.get(name):
            cure = "Ask for the JSON in the prompt, or use a tool" if name == "response_format" else "Leave it out"
            raise Refusal(f"This endpoint cannot honour {name!r:.80}. {cure}.", name[:80], "unsupported_parameter")
    _typed(body, "stream_options", dict)
    tools = [_tool(tool) for tool in _typed(body, "tools", list, [])]
    turns = [_turn(message, f"messages[{i}]") for i, message in enumerate(_typed(body, "messages", list, []))]
    if not turns:
        raise Refusal("'messages' must hold at least one message.", "messages")
    drawing = {
        "temperature": _number(body, "temperature", 0, 100),
        "top_p": _number(body, "top_p", 0, 1),
        "top_k": 0 if body.get("top_k") == -1 else _whole(body, "top_k", 0, 10**9),  # vLLM's clients send -1 for all
    }
    return Call(
        Conversation(tuple(turns), "dialogue", tuple(tools), _template_kwargs(body)),
        choices=_whole(body, "n", 1, MOST_CHOICES) or 1,
        max_tokens=_whole(body, "max_completion_tokens", 1) or _whole(body, "max_tokens", 1),
        stop=_stop(body),
        reads_calls=body.get("tool_choice") != "none",
        forced_tools=_forced_tools(body.get("tool_choice", "auto"), list(schemas_by_name(tools))),
        parallel_tool_calls=_typed(body, "parallel_tool_calls", bool, True),
        streams=_typed(body, "stream", bool, False),
        with_log_probs=bool(body.get("logprobs")),
        drawing={name: value for name, value in drawing.items() if value is not None},
        seed=_whole(body, "seed", -math.inf),
    )


def _turn(message: Any, where: str) -> Turn:
    message = _object(message, where)
    if (role := _ROLES.get(_typed(message, "role", str, "", where))) is None:
        raise Refusal(f"{where} must have one of the roles {', '.join(_ROLES)}.", where)
    for name in message.keys() & {"function_call", "audio"}:
        raise Refusal(f"This endpoint cannot honour {name!r} in {where}. Leave it out.", where)
    extra = {name: _typed(message, name, str, "", where) for name in ("name", "tool_call_id") if name in message}
    if calls := _typed(message, "tool_calls", list, [], where):
        extra["tool_calls"] = [_tool_call(call, where) for call in calls]
    reasoning = next((message[key] for key in REASONING_KEYS if isinstance(message.get(key), str)), "")
    try:
        turn = read_message({"role": role, "content": message.get("content")}, where)
    except UserError as error:
        raise Refusal(f"{where}: {error}", where) from None
    return turn._replace(reasoning=reasoning, extra=extra)


def _tool_call(call: Any, where: str) -> dict[str, Any]:
    """On the wire its arguments are a string, and chat templates want an object."""
    try:
        function = function_of(call, ["arguments"])
    except ValueError as error:
        raise Refusal(f"A tool call in {where} {str(error).partition('. ')[0]}.", where) from None
    with_id = {"id": _typed(call, "id", str, "", where)} if call.get("id") else {}
    return {**with_id, "type": "function", "function": {"name": function.name, "arguments": function.arguments}}


def _tool(tool: Any) -> dict[str, Any]:
    function = _object(tool, "tools").get("function")
    if tool.get("type") != "function" or not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise Refusal("Each tool must be of the type 'function', and have a function with a name.", "tools")
    _typed(_typed(function, "parameters", dict, {}, "tools"), "properties", dict, {}, "tools")
    # `strict` is for the server, and the model is not shown it.
    return {"type": "function", "function": {key: value for key, value in function.items() if key != "strict"}}


def _forced_tools(choice: Any, offered: Sequence[str]) -> tuple[str, ...]:
    if choice in ("auto", "none"):
        return ()
    if choice == "required" and offered:
        return tuple(offered)
    function = choice.get("function") if isinstance(choice, dict) else None
    if isinstance(function, dict) and function.get("name") in offered:
        return (function["name"],)
    raise Refusal("'tool_choice' must be 'auto' or 'none'; or, with 'tools', 'required' or one of them.", "tool_choice")


def _stop(body: Mapping[str, Any]) -> tuple[str, ...]:
    stop = [body["stop"]] if isinstance(body.get("stop"), str) else _typed(body, "stop", list, [])
    are_short = all(isinstance(string, str) and 0 < len(string) <= LONGEST_STOP_STRING for string in stop)
    if len(stop) > MOST_STOP_STRINGS or not are_short:
        raise Refusal(
            f"'stop' takes up to {MOST_STOP_STRINGS} strings of 1 to {LONGEST_STOP_STRING} characters.", "stop"
        )
    return tuple(stop)


def _template_kwargs(body: Mapping[str, Any]) -> dict[str, Any]:
    effort = {"reasoning_effort": _typed(body, "reasoning_effort", str)} if "reasoning_effort" in body else {}
    try:
        return template_kwargs(_typed(body, "chat_template_kwargs", dict, {})) | effort
    except ValueError as error:
        raise Refusal(f"'chat_template_kwargs' {error}.", "chat_template_kwargs") from None


def _object(value: Any, where: str) -> dict[str, Any]:
    """A JSON object without its nulls, which stand for what was left out."""
    if not isinstance(value, dict):
        raise Refusal(f"{where} must be a JSON object.", where)
    return {name: item for name, item in value.items() if item is not None}


def _typed(fields: Mapping[str, Any], name: str, kind: type, default: Any = None, where: str = "") -> Any:
    if (value := fields.get(name)) is not None and not isinstance(value, kind):
        raise Refusal(f"{name!r}{f' in {where}' * bool(where)} must be {_KINDS[kind]}.", where or name)
    return default if value is None else value


def _number(body: Mapping[str, Any], name: str, least: float, most: float) -> Any:
    if (value := body.get(name)) is not None and not (type(value) in (int, float) and least <= value <= most):
        raise Refusal(f"{name!r} must be a number from {least} to {most}.", name)
    return value


def _whole(body: Mapping[str, Any], name: str, least: float, most: float = math.inf) -> int | None:
    if type(value := _number(body, name, least, most)) is float:
        raise Refusal(f"{name!r} must be a whole number.", name)
    return value
