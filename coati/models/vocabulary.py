"""Keep a tokenizer and a model's embeddings in step."""

import copy

import torch
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase


def embeddings_needed(tokenizer: PreTrainedTokenizerBase) -> int:
    """Some tokens do not count, because nobody has added them to train on.

    Gemma 3's text models have one for images, and no embedding for it. transformers makes up others as it loads.
    """
    roles = ("image", "audio", "video", "unk", "mask", "sep", "cls")
    unused = {tokenizer.special_tokens_map.get(f"{role}_token") for role in roles} - {tokenizer.eos_token}
    return 1 + max(index for token, index in tokenizer.get_vocab().items() if token not in unused)


def with_vocabulary(config: PreTrainedConfig, size: int | None) -> PreTrainedConfig:
    """A copy of `config`, for that many tokens if a `size` is given."""
    config = copy.deepcopy(config)
    text = config.get_text_config()
    if size is not None:
        text.vocab_size = size
        if (getattr(text, "pad_token_id", None) or 0) >= size:  # torch refuses a padding index without an embedding
            text.pad_token_id = None
    return config


@torch.no_grad()
def resize_embeddings(model: PreTrainedModel, size: int) -> None:
    """A new token starts as the mean of the others, so that the model writes much as it did."""
    former = model.get_input_embeddings().num_embeddings
    if size == former:
        return
    model.resize_token_embeddings(size, mean_resizing=False)
    for layer in filter(None, (model.get_input_embeddings(), model.get_output_embeddings())):
        for weight in layer.parameters():
            weight[former:] = weight[:former].mean(0)


def pad_apart_from_eos(tokenizer: PreTrainedTokenizerBase, embeddings: int) -> int:
    """Give `tokenizer` such a pad token: transformers scores the last token that is not padding.

    It is taken from the vocabulary, because a new token would resize the embeddings and orphan LoRA adapters.
    """
    for token in (tokenizer.pad_token, tokenizer.unk_token):
        if token not in (None, tokenizer.eos_token) and tokenizer.convert_tokens_to_ids(token) < embeddings:
            break
    else:  # the longest token is the least likely to end a text
        ordinary = tokenizer.get_vocab().keys() - tokenizer.get_added_vocab().keys()
        token = max(ordinary, key=lambda text: (len(text), text))
    tokenizer.add_special_tokens({"pad_token": token})
    return tokenizer.pad_token_id
