"""A reply's tokens -> a message, where the tokenizer says how to parse its model's responses."""

from collections.abc import Mapping, Sequence
from typing import Any

from transformers import PreTrainedTokenizerBase

from coati.data.conversation import Turn


def parsed_response(
    tokenizer: PreTrainedTokenizerBase, prompt: list[int], reply: list[int], tools: Sequence[Mapping[str, Any]]
) -> dict[str, Any] | None:
    """It holds only what the model wrote, and no prefill. None if the reply cannot be parsed."""
    if not getattr(tokenizer, "response_template", None):
        return None
    turn, given = _parsed(tokenizer, prompt, reply, tools), _parsed(tokenizer, prompt, "", tools)
    if turn is None or given is None:
        return turn and turn.message
    tail = tokenizer.decode(prompt[-4:], clean_up_tokenization_spaces=False)
    space = tail[len(tail.rstrip()) :]  # the parser trims it off the prefill

    def written(text: str, prefill: str) -> str:
        return text.removeprefix(prefill.rstrip()).removeprefix(space) if prefill.strip() else text

    content, reasoning = written(turn.content, given.content), written(turn.reasoning, given.reasoning)
    return turn._replace(content=content, reasoning=reasoning).message


def _parsed(
    tokenizer: PreTrainedTokenizerBase, prompt: list[int], reply: list[int] | str, tools: Sequence[Mapping[str, Any]]
) -> Turn | None:
    options: dict[str, Any] = {"tools": list(tools)} if tools else {}
    try:
        turn = Turn.of({**tokenizer.parse_response(reply or "", prefix=prompt, **options), "role": "assistant"})
    except (ValueError, TypeError, KeyError, RecursionError):  # a policy writes all kinds of things
        return None
    return turn if isinstance(turn.content, str) and isinstance(turn.reasoning, str) else None
