"""The plain route: left-padded rows, the model's own cache, and coati's sampler."""

import inspect
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from coati.errors import brief
from coati.models import ActorNetwork
from coati.rollout.base import Request, Sampling
from coati.rollout.rows import RowState, append_draw
from coati.rollout.sampler import sample

CACHE_NAMES = ("cache", "cache_params", "past_key_values")  # by family and by version of transformers


def tolerates_left_padding(actor: ActorNetwork) -> bool:
    """A model that takes no positions may count the padding, as recurrent ones do. ALiBi reads the mask."""
    return actor.family.packs is False or "position_ids" in inspect.signature(actor.transformer.forward).parameters


class PlainDecoder:
    """Decodes rows until their turns end."""

    def __init__(self, actor: ActorNetwork, sampling: Sampling, device: torch.device) -> None:
        self.actor, self.model, self.sampling, self.device = actor, actor.transformer, sampling, device
        self.arguments = inspect.signature(self.model.forward).parameters
        self.cache_name = next((name for name in CACHE_NAMES if name in self.arguments), CACHE_NAMES[-1])

    def run(self, rows: list[RowState], prefill_tokens: int, cache_tokens: float = math.inf) -> None:
        """Reads each distinct prompt once, in passes of about `prefill_tokens`, and drops the rows that have ended.

        If several rows outgrow `cache_tokens`, it returns before they have ended.
        """
        prompts: dict[tuple[int, ...], int] = {}
        origins = self._tensor([prompts.setdefault(tuple(row.tokens), len(prompts)) for row in rows])
        tokens, mask = self._left_padded(list(prompts))
        is_padded = not mask.all()
        # Some hybrids ignore the mask of a single row, so a pass has at least two.
        passes = max(1, min(math.ceil(tokens.numel() / prefill_tokens), len(tokens) // (2 if is_padded else 1)))
        parts = zip(tokens.tensor_split(passes), mask.tensor_split(passes), strict=True)
        outputs = [
            self._forward(part, seen if is_padded else None, (seen.cumsum(1) - 1).relu()) for part, seen in parts
        ]
        logits, cache = torch.cat([logits for logits, _ in outputs]), _joined([cache for _, cache in outputs])
        del outputs
        logits, mask = logits[origins], mask[origins]
        cache.reorder_cache(origins)
        while True:
            self._draw(rows, logits)
            live = [index for index, row in enumerate(rows) if row.room]
            if not live or (len(live) > 1 and len(live) * mask.shape[1] > cache_tokens):
                return
            if len(live) <= 7 * len(rows) // 8:  # dropping copies the cache
                rows, mask = [rows[index] for index in live], mask[self._tensor(live)]
                cache.reorder_cache(self._tensor(live))
            mask = torch.nn.functional.pad(mask, (0, 1), value=1)
            newest = self._tensor([row.tokens[-1] for row in rows])[:, None]
            positions = self._tensor([len(row.tokens) - 1 for row in rows])[:, None]
            logits, cache = self._forward(newest, mask if is_padded else None, positions, cache)

    def run_in_generate(self, rows: list[RowState]) -> None:
        """For a model whose cache only transformers' `generate` can drive. All rows stay until the last has ended."""

        def force_our_draw(_: Tensor, logits: Tensor) -> Tensor:
            return torch.full_like(logits, -math.inf).scatter_(1, self._draw(rows, logits)[:, None], 0.0)

        def have_ended(*_: object, **__: object) -> Tensor:
            return self._tensor([row.room for row in rows]) == 0

        tokens, mask = self._left_padded([row.tokens for row in rows])
        checkpoints_settings = self.model.generation_config  # its penalties and bans would bend the distribution
        self.model.generation_config = GenerationConfig(max_new_tokens=max(row.room for row in rows), pad_token_id=0)
        try:
            self.model.generate(
                tokens,
                attention_mask=mask,
                logits_processor=LogitsProcessorList([force_our_draw]),
                stopping_criteria=StoppingCriteriaList([have_ended]),
                use_cache=True,
                synced_gpus=False,
            )
        finally:
            self.model.generation_config = checkpoints_settings

    def obstacle(self, is_fp32: bool) -> str | None:
        """Why `run` cannot be trusted with this model, or None. The trial joins, repeats and drops rows of a cache."""
        lengths = (5, 2, 4, 3, 5) if tolerates_left_padding(self.actor) else (3,) * 5
        prompts = [[4 + (index % 4 * 3 + at) % 8 for at in range(length)] for index, length in enumerate(lengths)]
        rows = [RowState(index, Request(prompt, index, 2 + index % 3)) for index, prompt in enumerate(prompts)]
        try:
            PlainDecoder(self.actor, Sampling(4, frozenset()), self.device).run(rows, prefill_tokens=10)
            tokens = torch.nn.utils.rnn.pad_sequence([self._tensor(row.tokens) for row in rows], batch_first=True)
            logits = self.model(input_ids=tokens, use_cache=False).logits[:, :-1].float()
        except Exception as error:
            return brief(error)
        wanted = logits.log_softmax(-1).gather(2, tokens[:, 1:, None])[..., 0].tolist()
        errors = [
            abs(got - line[at])
            for row, line in zip(rows, wanted, strict=True)
            for at, got in enumerate(row.log_probs, len(row.request.prompt) - 1)
        ]
        return None if sum(errors) / len(errors) < (1e-3 if is_fp32 else 0.1) else "its cache gave other numbers"

    def _forward(
        self, tokens: Tensor, mask: Tensor | None, positions: Tensor, cache: Cache | None = None
    ) -> tuple[Tensor, Cache]:
        """Tokens and positions [B, L], and the mask of all columns so far -> the last column's logits [B, V]."""
        optional = {"position_ids": positions, "logits_to_keep": 1}
        inputs = {name: value for name, value in optional.items() if name in self.arguments} | {self.cache_name: cache}
        output = self.model(input_ids=tokens, attention_mask=mask, use_cache=True, **inputs)
        return output.logits[:, -1], getattr(output, self.cache_name)

    def _draw(self, rows: list[RowState], logits: Tensor) -> Tensor:
        seeds, ends = self._tensor([row.request.seed for row in rows]), self._tensor([len(row.tokens) for row in rows])
        draw = sample(logits, seeds, ends, self.sampling)
        append_draw(rows, draw, self.sampling)
        return draw.tokens

    def _left_padded(self, prompts: Sequence[Sequence[int]]) -> tuple[Tensor, Tensor]:
        """Tokens and their mask, both [B, L]."""
        width = max(map(len, prompts))
        tokens = self._tensor([[0] * (width - len(prompt)) + list(prompt) for prompt in prompts])
        return tokens, self._tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts])

    def _tensor(self, values: list[int] | list[list[int]]) -> Tensor:
        return torch.tensor(values, dtype=torch.long, device=self.device)


def _joined(caches: list[Cache]) -> Cache:
    """One cache with the rows of all, which are equally wide. It empties them a layer at a time."""
    if len(caches) > 1:
        for layers in zip(*(cache.layers for cache in caches), strict=True):
            state = _joined_state([vars(layer) for layer in layers])
            for layer in layers:
                vars(layer).update(state)
    return caches[0]


def _joined_state(parts: list[Any]) -> Any:
    if isinstance(parts[0], dict):
        return {name: _joined_state([part[name] for part in parts]) for name in parts[0]}
    return torch.cat(parts) if isinstance(parts[0], Tensor) and parts[0].dim() > 1 else parts[0]
