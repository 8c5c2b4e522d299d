"""Make the policy call a tool, by writing the start of the call for it."""

from collections.abc import Sequence
from itertools import product

from coati.agents.context import Context, ContextBuilder
from coati.data import Turn
from coati.data.conversation import common_start
from coati.data.targets import templated_target
from coati.endpoint.calls import Refusal


def call_opening(builder: ContextBuilder, context: Context, names: Sequence[str]) -> list[int]:
    """The tokens with which the chat template starts every call to one of these tools, whatever its arguments."""
    spellings = []
    for name, arguments in product(names, ({}, {"a": 1}, {"b": "c"})):
        call = {"id": "call00000", "type": "function", "function": {"name": name, "arguments": arguments}}
        turn = Turn("assistant", "", extra={"tool_calls": [call]})
        target = templated_target(builder.template, context.conversation, turn)
        text = (target.context + target.text).removeprefix(context.text)
        spellings.append(builder.tokens_after(context.tokens[-1], text) if target.context == context.text else [])
    opening = spellings[0][: min(common_start(spellings[0], other) for other in spellings)]
    if not opening:
        raise Refusal("This model's chat template gives no way to force a tool call. Use 'auto'.", "tool_choice")
    return opening
