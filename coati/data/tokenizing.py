"""Text -> tokens, with no special token added."""

from collections.abc import Iterable

from transformers import PreTrainedTokenizerBase

from coati.data.control_tokens import BREAK

LONG_TEXT = 50_000  # characters; a tokenizer needs some 200 bytes for each, so longer texts are read only in part


class Tokenizing:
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
