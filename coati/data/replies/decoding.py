"""A reply's tokens -> text, once for people and once for the parser."""

from collections.abc import Callable, Iterator
from itertools import groupby

from transformers import PreTrainedTokenizerBase

from coati.data.control_tokens import BREAK, Quoting, unquoted
from coati.data.template import ChatTemplate

IsMark = Callable[[str], bool]  # whether a special token stays in the text


class ReplyDecoder:
    """Decodes replies as they read after their prompts. `ends` are the texts of the stop tokens."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        template: ChatTemplate | None,
        stop_tokens: frozenset[int],
        keeps_special_tokens: bool,
        keeps_lead: bool,
    ) -> None:
        """`keeps_lead`: the space that a template puts before an answer stays in the reply's text."""
        self.tokenizer, self.template, self.stop_tokens = tokenizer, template, stop_tokens
        self.keeps_special_tokens, self._keeps_lead = keeps_special_tokens, keeps_lead
        added = tokenizer.added_tokens_decoder
        self._special = {index: token.content for index, token in added.items() if token.special}
        self._ends = {token: self._decode([token]) for token in stop_tokens}
        self.ends = [text for text in self._ends.values() if text.strip()]
        closing = template.closing if template else ""
        self._lead = template.lead if template else ""
        self._trail = closing.removesuffix(closing.lstrip())  # the space that the template puts after an answer
        self._quoting = Quoting([*self._special.values(), *self.ends])

    def text(self, prompt: list[int], reply: list[int], is_mark: IsMark) -> str:
        """The reply without its end token, and without those special tokens that mark no thought and no call."""
        before, tokens = prompt[-4:], self._without_end(reply)
        if not self.keeps_special_tokens:
            before = [token for token in before if token not in self._special]
            tokens = [token for token in tokens if token not in self._special or is_mark(self._special[token])]
        if self.template and self._keeps_lead:
            return self._decode(tokens)
        if self.template and self._ends_with(prompt, self.template.header):
            return self._decode(tokens).removeprefix(self._lead)
        return self._after(before, tokens)

    def as_answer(self, text: str) -> str:
        """A reply's text without the space that the template itself puts around an answer."""
        return text.removeprefix(self._lead).removesuffix(self._trail)

    def marked(self, prompt: list[int], reply: list[int], text: str) -> str:
        """The reply with all its special tokens. One that the model only spelled is quoted, and so marks nothing.

        A reply without an end token ends in a `BREAK`, which makes a call that is cut off there malformed.
        """
        tokens = self._without_end(reply)
        end = self._ends[reply[-1]] if len(tokens) < len(reply) else BREAK
        if self._special.keys().isdisjoint(tokens):
            return self._quoting(text) + end
        pieces: list[str] = []
        before = prompt
        for is_special, group in groupby(tokens, self._special.__contains__):
            run = list(group)
            pieces += map(self._special.__getitem__, run) if is_special else [self._quoting(self._after(before, run))]
            before = run
        return "".join(pieces) + end

    def cleaned(self, part: str, reply: list[int], is_mark: IsMark) -> str:
        """A part of the `marked` text, with the special tokens that `text` would keep."""
        if reply and reply[-1] in self._ends:
            part = part.removesuffix(self._ends[reply[-1]])
        for token in () if self.keeps_special_tokens else self._special.keys() & reply:
            if self._special[token] in part and not is_mark(self._special[token]):
                part = part.replace(self._special[token], "")
        return unquoted(part)

    def tails(self, prompt: list[int]) -> Iterator[str]:
        """Ever longer ends of a prompt, up to all of it."""
        size = 32
        while size < len(prompt):
            yield self._decode(prompt[-size:])
            size *= 4
        yield self._decode(prompt)

    def _after(self, before: list[int], tokens: list[int]) -> str:
        """Some tokenizers drop a text's first space, which a continuation needs."""
        start, both = self._decode(before[-4:]), self._decode(before[-4:] + tokens)
        return both[len(start) :] if both.startswith(start) else self._decode(tokens)

    def _ends_with(self, prompt: list[int], text: str) -> bool:
        """Spaces aside, which decoding may add around special tokens."""
        tail = self._decode(prompt[-len(text.encode()) :])
        return "".join(tail.split()).endswith("".join(text.split()))

    def _without_end(self, reply: list[int]) -> list[int]:
        return reply[:-1] if reply and reply[-1] in self.stop_tokens else reply

    def _decode(self, tokens: list[int]) -> str:
        return self.tokenizer.decode(tokens, clean_up_tokenization_spaces=False)
