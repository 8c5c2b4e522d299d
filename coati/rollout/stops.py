"""Strings that end a reply."""

from collections.abc import Sequence

from transformers import PreTrainedTokenizerBase


class StopStrings:
    """They are looked for in the reply's text, special tokens included, and never in the prompt."""

    def __init__(self, strings: Sequence[str], tokenizer: PreTrainedTokenizerBase) -> None:
        self.strings, self.tokenizer = strings, tokenizer
        self.reach = max(len(string.encode()) for string in strings)  # in tokens, since each has at least a byte
        # Some tokenizers drop a text's first space, so tokens are decoded behind these.
        self.lead: list[int] = tokenizer.encode("a", add_special_tokens=False)
        self.lead_length = len(self._decode(self.lead))

    def are_completed(self, tokens: Sequence[int], end: int) -> bool:
        """Whether `tokens[:end]` holds a stop string, given that `tokens[:end - 1]` holds none."""
        for reach in range(self.reach, self.reach + 4):
            text = self._decode([*self.lead, *tokens[max(0, end - reach) : end]])[self.lead_length :]
            if not text.startswith("\ufffd"):  # a start inside a character can garble all the bytes after it
                break
        return any(string in text for string in self.strings)

    def _decode(self, tokens: list[int]) -> str:
        return self.tokenizer.decode(tokens, skip_special_tokens=False, clean_up_tokenization_spaces=False)
