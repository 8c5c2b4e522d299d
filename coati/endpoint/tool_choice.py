"""Make the policy call a tool, by writing the start of the call for it."""

from collections.abc import Sequence
from itertools import product
from typing import TypeVar

from coati.agents.context import Context, ContextBuilder
from coati.data import Turn
from coati.data.conversation import common_start
from coati.data.targets import templated_target
from coati.endpoint.calls import Refusal

Spelling = TypeVar("Spelling", str, list[int])


def call_opening(builder: ContextBuilder, context: Context, names: Sequence[str]) -> list[int]:
    """The tokens with which the chat template starts every call to one of these tools, whatever its arguments."""
    texts = []
    for name, arguments in product(names, ({}, {"a": 1}, {"b": "c"})):
        call = {"id": "call00000", "type": "function", "function": {"name": name, "arguments": arguments}}
        turn = Turn("assistant", "", extra={"tool_calls": [call]})
        target = templated_target(builder.template, context.conversation, turn)
        texts.append(target.text if target.context == context.text else "")
    if not (text := _shared(texts)):
        raise Refusal("This model's chat template gives no way to force a tool call. Use 'auto'.", "tool_choice")
    # It ends between tokens as the policy would write them, unless one of those runs on from a name into the arguments.
    opening = _shared([builder.tokens_after(context.tokens[-1], whole) for whole in texts])
    if opening and _shared(names) in builder.codec.tokenizer.decode(opening):
        return opening
    return builder.tokens_after(context.tokens[-1], text)


def _shared(spellings: Sequence[Spelling]) -> Spelling:
    """What they all start with."""
    return spellings[0][: min(common_start(spellings[0], other) for other in spellings)]
