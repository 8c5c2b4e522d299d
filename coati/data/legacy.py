"""Encoding as of `--data_version 1`, so that an older checkpoint resumes on the tokens that it was trained on.

Nothing here may change.
"""

from collections.abc import Callable

from transformers import PreTrainedTokenizerBase

from coati.batch import Row
from coati.data.conversation import Conversation, Turn, common_start
from coati.data.plain_text import plain_text
from coati.data.template import MARK


class LegacyEncoding:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, stop_tokens: frozenset[int], closing: list[int]) -> None:
        self.tokenizer, self.stop_tokens, self.closing = tokenizer, stop_tokens, closing

    def render(self, conversation: Conversation, open_reply: bool = False) -> str:
        if not self.tokenizer.chat_template or conversation.is_bare_text:
            return plain_text(conversation, open_reply)
        messages = conversation.messages
        return self.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=open_reply)

    def answers(
        self, conversation: Conversation, tokenize: Callable[[str], list[int]], since: int, limit: int | None
    ) -> Row:
        """The whole conversation as one row, in which the assistant's turns are found afterwards."""
        text = self.render(conversation)
        tokens = tokenize(text)
        trained: set[int] = set()
        for index, turn in enumerate(conversation.turns):
            if index < since or not turn.is_trained:
                continue
            start, end = self._span(conversation, index, text)
            first, last = common_start(tokenize(text[:start]), tokens), len(tokenize(text[:end]))
            stop = self._stop_near(tokens, last)
            if stop is None and index == len(conversation.turns) - 1:
                stop, tokens = len(tokens), tokens + self.closing
            trained.update(range(max(1, first), min(len(tokens), last if stop is None else stop + 1)))
            if limit is not None and last > limit:
                break
        return Row(tokens, sorted(trained))

    def _span(self, conversation: Conversation, index: int, text: str) -> tuple[int, int]:
        earlier, later = conversation.turns[:index], conversation.turns[index + 1 :]
        marked = self.render(conversation.with_turns(*earlier, Turn("assistant", MARK), *later))
        before, _, after = marked.partition(MARK)
        start = len(before)
        if earlier and text.startswith(prompt := self.render(conversation.with_turns(*earlier), open_reply=True)):
            start = len(prompt)
        return start, len(text) - len(after)

    def _stop_near(self, tokens: list[int], end: int) -> int | None:
        for index in range(max(end - 1, 1), len(tokens)):
            if tokens[index] in self.stop_tokens:
                return index
            if index >= end and self.tokenizer.decode(tokens[index : index + 1]).strip():
                break
        return None
