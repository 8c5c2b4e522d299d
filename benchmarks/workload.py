"""`cpu-small`: four models of distilgpt2's shape with random weights, 32 prompts of 8-64 tokens, 32 new tokens each."""

import random

from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import GPT2Config, PreTrainedTokenizerFast

PROMPTS, SHORTEST, LONGEST, NEW_TOKENS = 32, 8, 64, 32


def config(**changes: int) -> GPT2Config:
    return GPT2Config(n_layer=6, pad_token_id=0, bos_token_id=1, eos_token_id=2, **changes)


def tokenizer() -> PreTrainedTokenizerFast:
    """Token n is the word "n", so that text and tokens go back and forth without changing length."""
    words = ["<pad>", "<s>", "</s>", *map(str, range(3, config().vocab_size))]
    core = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, unk_token="<s>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", eos_token="</s>", padding_side="left")


def prompts() -> list[list[int]]:
    rng, vocabulary = random.Random(0), range(3, config().vocab_size)
    return [rng.choices(vocabulary, k=rng.randint(SHORTEST, LONGEST)) for _ in range(PROMPTS)]
