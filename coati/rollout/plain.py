"""The plain route, for models that the fast route cannot drive: left-padded rows, over the model's own cache."""

import inspect
import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from coati.errors import OutOfMemory, brief
from coati.models import ActorNetwork
from coati.models.heads import ban
from coati.rollout.base import Decoder, MemoryLimits, RowState, Watch, append_draw
from coati.rollout.images import position_shift
from coati.rollout.requests import Reply, Request, Sampling
from coati.rollout.sampler import sample
from coati.strategies.shortage import Shortage, free_memory, noting

log = logging.getLogger(__name__)

CACHE_NAMES = ("cache", "cache_params", "past_key_values")  # the name depends on the family and on transformers
LEAST_GROWTH = 256  # a batch leaves room in the cache for its rows to double, or to grow by at least this many tokens


@dataclass
class PlainDecoder(Decoder):
    """A decoder that runs one padded batch at a time.

    A model's own cache cannot take in a row. So when a new row joins, the batch is read again with that row in it.
    """

    model: "PaddedModel"
    limits: MemoryLimits
    cache_tokens: int  # how many tokens the cache may hold
    needs_generate: bool  # then a step decodes a whole batch to its end, inside transformers' `generate`

    def __post_init__(self) -> None:
        super().__post_init__()
        self._batch: list[RowState] = []
        self._passes: Iterator[bool] = iter(())
        self._has_new_rows = False
        self._failed_at: list[int] = []  # the tokens of the row that last ran out of memory

    def add(self, number: int, request: Request, watch: Watch | None = None) -> None:
        super().add(number, request, watch)
        self.rows[number].shift = position_shift(self.model.vision, request.prompt)
        self._has_new_rows = True

    def _step(self) -> dict[int, Reply]:
        running = {row for row in self._batch if row.room}
        if self._has_new_rows or not running:
            batch, self._has_new_rows = self._choose_batch(), False
            if set(batch) > running:  # new rows never push a running row out
                self._batch = batch
                self._passes = self.model.passes(batch, self.limits.prefill_tokens, self.cache_tokens)
        batch, shortages = self._batch, list[Shortage]()
        with noting(shortages) if self.limits.can_fall else nullcontext():
            if self.needs_generate:
                self.model.generate(batch)
            elif not next(self._passes, False):
                self._batch = []
        if shortages:
            self._halve_batch(shortages[0])
        return {row.number: row.reply() for row in batch if not (row.room or row.is_paused)}

    def _idle_step(self) -> None:
        self.model.transformer(input_ids=torch.zeros(1, 1, dtype=torch.long, device=self.world.device), use_cache=False)

    def _choose_batch(self) -> list[RowState]:
        """Take the longest rows that can share a batch, as many as have room to grow in the cache."""
        rows = sorted(self.unfinished, key=lambda row: -len(row.tokens))
        first, longest = rows[0], len(rows[0].tokens)
        if not self.model.tolerates_padding:
            rows = [row for row in rows if len(row.tokens) == longest]
        growth, count = min(max(row.room for row in rows), max(longest, LEAST_GROWTH)), self.limits.rows
        if self.needs_generate:
            # It reads all prompts in one pass. Its rows cannot leave, and would run out of positions past their limit.
            rows, growth = [row for row in rows if row.room == first.room], first.room
            count = min(count, self.limits.prefill_tokens // longest)
        return rows[: max(1, min(count, self.cache_tokens // (longest + growth)))]

    def _halve_batch(self, shortage: Shortage) -> None:
        batch, self._batch = self._batch, []
        if len(batch) == 1 and self._failed_at == batch[0].tokens:  # one row alone has failed again, at the same token
            raise OutOfMemory(shortage.cause)
        self.limits.rows, self._failed_at = max(1, len(batch) // 2), batch[0].tokens.copy()
        log.warning("Decoding ran out of memory, and goes on with %d rows at a time.", self.limits.rows)
        free_memory()


class PaddedModel:
    """A model that decodes a batch of left-padded rows through its own forward, and draws with coati's sampler."""

    def __init__(self, actor: ActorNetwork, sampling: Sampling, device: torch.device) -> None:
        self.transformer, self.sampling, self.device = actor.transformer, sampling, device
        self.placeholders, self.vision = actor.placeholders, actor.vision
        self.arguments = inspect.signature(self.transformer.forward).parameters
        self.cache_name = next((name for name in CACHE_NAMES if name in self.arguments), CACHE_NAMES[-1])
        # A model that takes no positions may count the padding, as recurrent ones do. ALiBi reads the mask.
        self.tolerates_padding = actor.family.packs is False or "position_ids" in self.arguments

    def passes(self, rows: list[RowState], prefill_tokens: int, cache_tokens: float = math.inf) -> Iterator[bool]:
        """Yield True after each token that it draws for the rows, until they have ended or outgrown `cache_tokens`.

        First it reads each distinct prompt once, in passes of about `prefill_tokens`.
        """
        prompts: dict[tuple[int, ...], int] = {}
        origins = self._tensor([prompts.setdefault(tuple(row.tokens), len(prompts)) for row in rows])
        tokens, mask = self._left_padded(distinct := list(prompts))
        is_padded = not mask.all()
        # Some hybrids ignore the mask of a single row, so a pass has at least two.
        count = max(1, min(math.ceil(tokens.numel() / prefill_tokens), len(tokens) // (2 if is_padded else 1)))
        outputs, done = [], 0
        for part, seen in zip(tokens.tensor_split(count), mask.tensor_split(count), strict=True):
            these = distinct[done : (done := done + len(part))]
            inputs = {"position_ids": (seen.cumsum(1) - 1).relu()} | self.vision.padded_inputs(these, seen)
            with self._placing_images(these, mask.shape[1]):
                outputs.append(self._forward(part, seen if is_padded else None, **inputs))
        logits, cache = torch.cat([logits for logits, _ in outputs]), _joined([cache for _, cache in outputs])
        del outputs
        logits, mask = logits[origins], mask[origins]
        cache.reorder_cache(origins)
        while True:
            self._draw(rows, logits)
            yield True
            live = [index for index, row in enumerate(rows) if row.room]
            if not live or (len(live) > 1 and len(live) * mask.shape[1] > cache_tokens):
                return
            if len(live) <= 7 * len(rows) // 8:  # removing rows copies the cache, so several go at once
                rows, mask = [rows[index] for index in live], mask[self._tensor(live)]
                cache.reorder_cache(self._tensor(live))
            mask = torch.nn.functional.pad(mask, (0, 1), value=1)
            newest = self._tensor([row.tokens[-1] for row in rows])[:, None]
            positions = self._tensor([len(row.tokens) - 1 + row.shift for row in rows])[:, None]
            logits, cache = self._forward(newest, mask if is_padded else None, cache, position_ids=positions)

    def generate(self, rows: list[RowState]) -> None:
        """Decode the rows to their end, for a model whose cache only transformers' `generate` can drive."""

        def force_our_draw(_: Tensor, logits: Tensor) -> Tensor:
            first_pass.close()
            return torch.full_like(logits, -math.inf).scatter_(1, self._draw(rows, logits)[:, None], 0.0)

        def have_ended(*_: object, **__: object) -> Tensor:
            return self._tensor([row.room for row in rows]) == 0

        prompts, first_pass = [row.tokens for row in rows], ExitStack()
        tokens, mask = self._left_padded(prompts)
        saved = self.transformer.generation_config  # its penalties and bans would change the distribution
        most_tokens = max(row.room for row in rows)
        self.transformer.generation_config = GenerationConfig(max_new_tokens=most_tokens, pad_token_id=0)
        try:
            first_pass.enter_context(self._placing_images(prompts, mask.shape[1]))
            self.transformer.generate(
                tokens,
                attention_mask=mask,
                logits_processor=LogitsProcessorList([force_our_draw]),
                stopping_criteria=StoppingCriteriaList([have_ended]),
                use_cache=True,
                synced_gpus=False,
                **self.vision.padded_inputs(prompts, mask),
            )
        finally:
            first_pass.close()
            self.transformer.generation_config = saved

    def cache_problem(self, dtype: torch.dtype) -> str | None:
        """Try `passes`, which joins, repeats and removes rows of the model's cache. Return what went wrong, or None."""
        lengths = (5, 2, 4, 3, 5) if self.tolerates_padding else (3,) * 5
        prompts = [[4 + (index % 4 * 3 + at) % 8 for at in range(length)] for index, length in enumerate(lengths)]
        rows = [RowState(index, Request(prompt, index, 2 + index % 3)) for index, prompt in enumerate(prompts)]
        try:
            list(self.passes(rows, prefill_tokens=10))
            tokens = torch.nn.utils.rnn.pad_sequence([self._tensor(row.tokens) for row in rows], batch_first=True)
            logits = self.transformer(input_ids=tokens, use_cache=False).logits[:, :-1].float()
        except Exception as error:
            return brief(error)
        logits = ban(logits.flatten(0, 1), self.placeholders).view_as(logits)
        wanted = logits.log_softmax(-1).gather(2, tokens[:, 1:, None])[..., 0].tolist()
        errors = [
            abs(got - line[at])
            for row, line in zip(rows, wanted, strict=True)
            for at, got in enumerate(row.log_probs, len(row.request.prompt) - 1)
        ]
        tolerance = 1e-3 if dtype == torch.float32 else 0.1
        return None if sum(errors) / len(errors) < tolerance else "its cache gave other numbers"

    def _forward(
        self, tokens: Tensor, mask: Tensor | None, cache: Cache | None = None, **more: Tensor
    ) -> tuple[Tensor, Cache]:
        """Read tokens [B, L], and return the last logits [B, V]. The mask covers the cache too.

        The model gets those of `more` that it has an argument for, such as `position_ids`.
        """
        optional = {"logits_to_keep": 1, **more}
        inputs = {name: value for name, value in optional.items() if name in self.arguments} | {self.cache_name: cache}
        output = self.transformer(input_ids=tokens, attention_mask=mask, use_cache=True, **inputs)
        return output.logits[:, -1], getattr(output, self.cache_name)

    def _draw(self, rows: list[RowState], logits: Tensor) -> Tensor:
        seeds, ends = self._tensor([row.request.seed for row in rows]), self._tensor([len(row.tokens) for row in rows])
        draw = sample(ban(logits, self.placeholders), seeds, ends, self.sampling)
        append_draw(rows, draw, self.sampling)
        return draw.tokens

    def _placing_images(self, prompts: Sequence[Sequence[int]], width: int) -> AbstractContextManager[None]:
        """The block must hold the one pass that reads these prompts, padded on the left to `width`."""
        padded = [token for prompt in prompts for token in [0] * (width - len(prompt)) + list(prompt)]
        return self.vision.placing(padded, self.device)

    def _left_padded(self, prompts: Sequence[Sequence[int]]) -> tuple[Tensor, Tensor]:
        """Return the padded tokens and their mask, both [B, L]."""
        width = max(map(len, prompts))
        tokens = self._tensor([[0] * (width - len(prompt)) + list(prompt) for prompt in prompts])
        return tokens, self._tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts])

    def _tensor(self, values: list[int] | list[list[int]]) -> Tensor:
        return torch.tensor(values, dtype=torch.long, device=self.device)


def _joined(caches: list[Cache]) -> Cache:
    """Join equally wide caches into one with all their rows. It goes a layer at a time, to save memory."""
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


def bytes_per_token(actor: ActorNetwork, dtype: torch.dtype) -> int:
    """Estimate the size of one token's keys and values in the model's own cache."""
    config = actor.transformer.config.get_text_config()
    heads = getattr(config, "num_attention_heads", 1)
    head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
    width = (getattr(config, "num_key_value_heads", None) or heads) * head_size
    return 2 * config.num_hidden_layers * width * dtype.itemsize
