"""Keep a text that spells a control token, such as `<|im_end|>`, from being read as that token."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from transformers import PreTrainedTokenizerBase

from coati.data.conversation import Conversation, Turn

# A text is cut at this character before it is tokenized. It is half of a surrogate pair, so no valid text has it.
BREAK = "\udbad"


def control_tokens(tokenizer: PreTrainedTokenizerBase, stop_tokens: frozenset[int]) -> Iterator[str]:
    """Yield the texts of the special tokens, the stop tokens, and the added tags that the chat template writes."""
    source = tokenizer.chat_template or ""
    template = source if isinstance(source, str) else "".join(source.values())
    for token, added in tokenizer.added_tokens_decoder.items():
        text = added.content.strip()
        is_tag = text in template and not text.isalnum()
        if text and (added.special or token in stop_tokens or is_tag):
            yield text


class Quoting:
    """Puts a `BREAK` inside each spelling of these tokens, so that the tokenizer reads it as ordinary text."""

    def __init__(self, tokens: Iterable[str]) -> None:
        longest_first = sorted((token for token in tokens if len(token) > 1), key=len, reverse=True)
        self.pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    def __call__(self, value: Any) -> Any:
        """Quote a text, or all the texts in a JSON value."""
        return _in_each_text(value, self._quoted)

    def of_turn(self, turn: Turn) -> Turn:
        """Quote all of a turn: its content, its reasoning and its calls."""
        return turn._replace(content=self(turn.content), reasoning=self(turn.reasoning), extra=self(turn.extra))

    def of_others(self, conversation: Conversation) -> Conversation:
        """Quote all that the assistant did not write: the other roles' messages, and the tools' schemas."""
        turns = tuple(
            turn if turn.role == "assistant" else turn._replace(content=self(turn.content), extra=self(turn.extra))
            for turn in conversation.turns
        )
        return replace(conversation, turns=turns, tools=self(conversation.tools))

    def _quoted(self, text: str) -> str:
        while self.pattern.search(text):  # one token may be spelled inside another
            text = self.pattern.sub(lambda found: found[0][0] + BREAK + found[0][1:], text)
        return text


def unquoted(value: Any) -> Any:
    """A text or a JSON value as it was before it was quoted."""
    return _in_each_text(value, lambda text: text.replace(BREAK, ""))


def _in_each_text(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Mapping):
        return {_in_each_text(key, change): _in_each_text(item, change) for key, item in value.items()}
    return [_in_each_text(item, change) for item in value] if isinstance(value, list | tuple) else value
