"""A tokenizer in which token n is the word "n", so that any tokens survive their way through text."""

from collections.abc import Iterable, Sequence

from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast

SPECIAL_WORDS = ("<pad>", "<s>", "</s>")


def numerals(size: int, own_words: Sequence[str] = ()) -> PreTrainedTokenizerBase:
    """The first tokens are `SPECIAL_WORDS` and `own_words` instead."""
    words = [*SPECIAL_WORDS, *own_words]
    words += map(str, range(len(words), size))
    core = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, unk_token="<s>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", eos_token="</s>", padding_side="left")


def spelled(tokens: Iterable[int]) -> str:
    """A real model's first tokens have no numeral, so the first that has one stands in."""
    return " ".join(str(max(token, len(SPECIAL_WORDS))) for token in tokens)
