"""A reply -> its message and calls; their results -> messages."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from coati.agents.context import Context, ContextBuilder
from coati.data import Turn
from coati.trajectory import ToolCall


def read_turn(
    builder: ContextBuilder, context: Context, reply: list[int], schemas: Sequence[Mapping[str, Any]]
) -> tuple[Turn, bool]:
    """The turn with its well-formed calls, and whether the policy also began a call that is not."""
    turn = Turn.of(builder.codec.reply_message(context.tokens, reply, schemas))
    calls = [call for call in turn.tool_calls if schemas and _is_well_formed(call)]
    if len(calls) < len(turn.tool_calls):
        return Turn("assistant", builder.codec.reply_text(context.tokens, reply)), bool(schemas)
    if calls and builder.template.reads("tool_call_id"):
        first = 100 * len(context.conversation.turns)  # Mistral's templates ask for nine letters or digits
        calls = [{"id": f"call{first + number:05}"} | dict(call) for number, call in enumerate(calls)]
        turn = turn._replace(extra={**turn.extra, "tool_calls": calls})
    opening = _opening(builder.codec.tokenizer)
    begun = len(opening.findall(builder.spelled(reply))) - len(opening.findall(turn.reasoning))
    return turn, bool(schemas) and begun > len(calls)


def result_turns(turn: Turn, results: Sequence[ToolCall]) -> list[Turn]:
    """`results` has one for each of the turn's calls, and then maybe the error for a malformed one."""
    ids = [{"tool_call_id": call["id"]} if "id" in call else {} for call in turn.tool_calls]
    pairs = zip(results, [*ids, {}], strict=False)
    return [Turn("tool", result.text, extra={"name": result.name, **own}) for result, own in pairs]


def _is_well_formed(call: Any) -> bool:
    """A parser hands on any JSON, and also NaN and lone surrogates, which could be neither encoded nor logged."""
    try:
        json.dumps(call, ensure_ascii=False, allow_nan=False).encode()
        return isinstance(call["function"]["name"], str) and isinstance(call["function"]["arguments"], Mapping)
    except (TypeError, KeyError, ValueError, RecursionError):
        return False


def _opening(tokenizer: Any) -> re.Pattern[str]:
    """What a call begins with."""
    field = (getattr(tokenizer, "response_template", None) or {}).get("fields", {}).get("tool_calls", {})
    opening = field.get("open")
    return re.compile(re.escape(opening if isinstance(opening, str) else "<tool_call>"))
