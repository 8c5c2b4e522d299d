"""The tokenizer of the tiny models: one token for each word of the help desk, and bytes for any other text."""

import re
from functools import cache

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast

from coati.embedded.helpdesk import phrases

_SPECIAL = ("<s>", "<pad>", "</s>")  # RoBERTa counts positions from its pad id, which is 1
_SPACE = "\u0120"  # how a byte-level vocabulary writes it


def built_in_tokenizer() -> PreTrainedTokenizerBase:
    words = sorted({"User", "Assistant", "System", *re.findall(r"[A-Za-z]+", " ".join(phrases()))})
    entries = (*_SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet()), *words, *(_SPACE + word for word in words))
    vocabulary = {token: index for index, token in enumerate(dict.fromkeys(entries))}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges=[], ignore_merges=True))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", pad_token="<pad>", eos_token="</s>")


def is_built_in(tokenizer: PreTrainedTokenizerBase) -> bool:
    """Whether a model with this tokenizer comes from the built-in task."""
    return len(tokenizer) == len(_vocabulary()) and tokenizer.get_vocab() == _vocabulary()


@cache
def _vocabulary() -> dict[str, int]:
    return built_in_tokenizer().get_vocab()
