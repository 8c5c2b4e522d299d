"""Turn text into tokens, and shorten a conversation until its tokens fit a limit."""

from bisect import bisect_left
from collections.abc import Callable, Iterable

from transformers import PreTrainedTokenizerBase

from coati.data.control_tokens import BREAK
from coati.data.conversation import Conversation

LONG_TEXT = 50_000  # characters; a tokenizer needs some 200 bytes for each, so longer texts are read only in part

Encode = Callable[[Conversation], list[int]]


class Tokenizing:
    """Turns text into tokens, with no special token added."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tokenizer = tokenizer
        self.known: dict[str, list[int]] = {}

    def __call__(self, text: str, limit: int | None = None) -> list[int]:
        """With a `limit`, a long text may give only its first `limit + 1` tokens."""
        if limit is not None:
            size, earlier = LONG_TEXT // 2, None
            while len(text) > max(size, LONG_TEXT):
                start = self(text[:size])[: limit + 1]
                if len(start) > limit and start == earlier:  # twice as much text changed nothing
                    return start
                size, earlier = 2 * size, start
        if BREAK in text:
            first, *others = text.split(BREAK)
            return self(first) + [token for part in others for token in self.continuation(part)]
        return self.known.get(text) or self._all([text])[0]

    def read_ahead(self, texts: Iterable[str]) -> None:
        """One call for many texts is faster, and uses all cores. It replaces what was read before."""
        short = list({text for text in texts if len(text) <= LONG_TEXT and BREAK not in text})
        self.known = dict(zip(short, self._all(short) if short else (), strict=True))

    def continuation(self, text: str, limit: int | None = None) -> list[int]:
        """Tokens that spell `text` after other tokens. On its own, some tokenizers would put a space before it."""
        for anchor in "\n0.":
            before, both = self(anchor), self(anchor + text, limit and limit + 2)
            if both[: len(before)] == before:
                return both[len(before) :]
        return self(text, limit)

    def _all(self, texts: list[str]) -> list[list[int]]:
        return self.tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)["input_ids"]


def uncut(conversation: Conversation, encode: Encode, limit: int) -> list[int] | None:
    """All of its tokens, or None if there are more than `limit`."""
    if _least_cut(conversation, encode, limit):
        return None
    tokens = encode(conversation)
    return tokens if len(tokens) <= limit else None


def cut_off_sooner(conversation: Conversation, encode: Encode, limit: int) -> list[int] | None:
    """The tokens of a conversation whose unfinished last turn ends where `limit` is reached, if any of it fits."""
    *earlier, last = conversation.turns

    def tokens(characters: int) -> list[int] | None:
        return uncut(conversation.with_turns(*earlier, last.part(0, characters)), encode, limit)

    kept = bisect_left(range(1, last.characters + 1), True, key=lambda characters: tokens(characters) is None)
    return tokens(kept) if kept else None


def fit(conversation: Conversation, encode: Encode, limit: int | None) -> tuple[Conversation, list[int]]:
    """Shorten the text, never the template, until it fits. Only a template that is too long stays over `limit`."""
    cut, tokens = excess(conversation, encode, limit)
    return conversation.shortened(cut), tokens


def excess(conversation: Conversation, encode: Encode, limit: int | None) -> tuple[int, list[int]]:
    """How many characters `fit` takes away, and the tokens that are left."""
    if limit is None:
        return 0, encode(conversation)
    least = _least_cut(conversation, encode, limit)
    if not least and len(tokens := encode(conversation)) <= limit:
        return 0, tokens

    def fits(cut: int) -> bool:
        return cut >= least and len(encode(conversation.shortened(cut))) <= limit

    cut = bisect_left(range(conversation.characters), True, key=fits)
    return cut, encode(conversation.shortened(cut))


def _least_cut(conversation: Conversation, encode: Encode, limit: int) -> int:
    """A cut that still leaves far too much. It is found from the short side, so a huge text is never encoded."""
    kept = LONG_TEXT
    while (cut := conversation.characters - kept) > 0:
        if len(encode(conversation.shortened(cut))) > 2 * limit:
            return cut
        kept *= 2
    return 0
