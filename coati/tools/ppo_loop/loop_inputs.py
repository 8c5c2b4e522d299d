"""What a hand-written loop hands in: texts, tokens and rewards, each checked."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from coati.batch import Row
from coati.config.lengths import Limit
from coati.data import Codec, Conversation, EncodedPrompt, Prompt, Turn
from coati.data.tokenizing import fit
from coati.errors import UserError
from coati.rollout import Reply, Sampling
from coati.strategies import Engine

Text = str | Tensor | Sequence[int]


def as_list(items: Any, name: str) -> list[Any]:
    if isinstance(items, str | bytes | dict) or not hasattr(items, "__len__") or getattr(items, "ndim", 1) == 0:
        raise UserError(f"{name} must be a list with one item for each sample, not one {type(items).__name__}.")
    return list(items)


def as_tokens(item: Any, name: str, vocabulary: int) -> list[int]:
    tokens = item.tolist() if hasattr(item, "tolist") else item
    if not isinstance(tokens, list | tuple) or not all(type(token) is int for token in tokens):
        kind = f"{item.dtype} of shape {list(item.shape)}" if isinstance(item, Tensor) else type(item).__name__
        raise UserError(f"{name} must be a text, or a one-dimensional tensor of token ids, but it is a {kind}.")
    if not tokens:
        raise UserError(f"{name} is empty. Leave that sample out.")
    if unknown := [token for token in tokens if not 0 <= token < vocabulary]:
        raise UserError(f"{name} holds the id {unknown[0]}, but the model has {vocabulary} tokens. Use its tokenizer.")
    return list(tokens)


def as_query(item: Any, name: str, codec: Codec, vocabulary: int, limit: Limit) -> EncodedPrompt:
    """A text is treated as a row of --prompt_dataset is. Tokens are taken as they are."""
    if isinstance(item, str):
        if not item.strip():
            raise UserError(f"{name} is empty. Leave that sample out.")
        whole = Conversation((Turn("user", item),), "plain")
        seen, tokens = fit(whole, codec.prompt, limit.tokens if limit.cuts else None)
    else:
        tokens = as_tokens(item, name, vocabulary)
        item = codec.tokenizer.decode(tokens, skip_special_tokens=True)
        seen = whole = Conversation((Turn("user", item),), "plain")
    if len(tokens) > limit.tokens:
        problem = f"max_input_len is {limit.tokens}" if limit.cuts else f"only {limit.tokens} leave room for a reply"
        cure = "raise that" if limit.cuts else "set max_input_len to have texts cut"
        raise UserError(f"{name} has {len(tokens)} tokens, but {problem}. Shorten it, or {cure}.")
    return EncodedPrompt(Prompt(whole, item, {}), seen, tokens)


def as_number(item: Any, name: str) -> float:
    number = item.item() if hasattr(item, "item") and torch.as_tensor(item).numel() == 1 else item
    if not isinstance(number, Real):
        kind = f"tensor of shape {list(item.shape)}" if hasattr(item, "shape") else type(item).__name__
        raise UserError(f"{name} must be one number, but it is a {kind}.")
    return float(number)


def as_range(length: Any, limit: int) -> range:
    """A number of tokens, or the least and the most."""
    bounds = (limit, limit) if length is None else length if isinstance(length, tuple | list) else (length, length)
    if len(bounds) != 2 or not all(type(bound) is int for bound in bounds) or not 1 <= bounds[0] <= bounds[1]:
        raise UserError(f"length is {length!r}, but must be a number of tokens or a pair such as (4, 16).")
    if bounds[1] > limit:
        raise UserError(f"length goes up to {bounds[1]}, but max_new_tokens is {limit}. Raise that.")
    return range(bounds[0], bounds[1] + 1)


class Responses:
    """An episode's generated replies come back exactly: a text alone would lose its stop token, and may split anew."""

    def __init__(self, codec: Codec, vocabulary: int, context: int | None) -> None:
        self.codec, self.vocabulary, self.context = codec, vocabulary, context
        self.generated: dict[object, list[Reply]] = defaultdict(list)

    def remember(self, prompt: EncodedPrompt, reply: Reply) -> str:
        text = self.codec.reader.read(prompt.tokens, reply.tokens).text
        for form in (text, tuple(reply.tokens)):
            self.generated[tuple(prompt.tokens), form].append(reply)
        return text

    def recognise(self, prompts: list[EncodedPrompt], responses: list[Any]) -> list[Reply | list[int]]:
        """Each as the reply that it was, or else as tokens."""
        found, uses = list[Reply | list[int]](), Counter[object]()
        for index, (prompt, item) in enumerate(zip(prompts, responses, strict=True)):
            name = f"responses[{index}]"
            form = item if isinstance(item, str) else tuple(as_tokens(item, name, self.vocabulary))
            if replies := self.generated.get(key := (tuple(prompt.tokens), form)):
                found.append(replies[uses[key] % len(replies)])
                uses[key] += 1
                continue
            tokens = self.codec.tokenizer(form, add_special_tokens=False).input_ids if isinstance(form, str) else form
            if self.context is not None and len(prompt.tokens) + len(tokens) > self.context:
                raise UserError(f"{name} and its query do not fit in the model's {self.context} tokens. Shorten it.")
            found.append(as_tokens(tokens, name, self.vocabulary))
        return found


def with_log_probs(
    actor: Engine, sampling: Sampling, prompts: list[EncodedPrompt], known: list[Reply | list[int]]
) -> list[Reply]:
    """Replies from elsewhere cost a forward pass."""
    rows = [Row.reply(p.tokens, item) for p, item in zip(prompts, known, strict=True) if isinstance(item, list)]
    outputs = iter(actor.infer(rows, sampling.temperature))

    def scored(tokens: list[int]) -> Reply:
        return Reply.without_entropies(tokens, next(outputs).tolist(), sampling)

    return [scored(item) if isinstance(item, list) else item for item in known]
