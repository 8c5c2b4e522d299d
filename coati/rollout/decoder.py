"""The fast route: packed prefills, and a token a step for all running rows, over a cache of blocks."""

import logging
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property, partial

import torch
from torch import Tensor

from coati.batch import cut_by_budget
from coati.errors import OutOfMemory
from coati.models import ActorNetwork
from coati.models.attention import PackedAttention
from coati.planner.limits import BLOCK, GROWTH
from coati.rollout.base import Sampling
from coati.rollout.blocks import SCRATCH, HybridManager, Pool
from coati.rollout.cache import KVCache
from coati.rollout.graph import Graphs, StepInputs
from coati.rollout.rows import RowState, append_draw
from coati.rollout.sampler import Distribution, Draw, distribution, sample
from coati.rollout.scheduler import Scheduler
from coati.rollout.states import CachedRecurrence, StateCache
from coati.rollout.token_attention import SpanAttention, TokenAttention
from coati.strategies.shortage import Shortage, free_memory, noting

log = logging.getLogger(__name__)

GRAPH_STEPS = 16  # between two looks at the tokens, which make the host wait for the GPU
GRAPH_SIZE = 16  # a graph's rows and blocks are a power of two, and at least so many


@dataclass
class Limits:
    """How much is decoded at a time. They only fall, when memory runs out, and change no reply."""

    rows: int
    prefill_tokens: int
    cache_bytes: int


@dataclass
class Decoder:
    actor: ActorNetwork
    cache: KVCache
    graphs: Graphs
    scheduler: Scheduler
    sampling: Sampling
    device: torch.device
    limits: Limits
    step_distribution: Distribution = distribution
    may_retry: bool = True  # not through shards, where the other ranks wait inside the pass
    _failed_at: int | None = None

    def run(self) -> None:
        scheduler = self.scheduler
        while not scheduler.is_done:
            groups = scheduler.admit()
            fresh = [group for group in groups if not group[0].cached]
            continued = [group for group in groups if group[0].cached]
            if not (self._prefill_all(fresh, is_fresh=True) and self._prefill_all(continued, is_fresh=False)):
                continue
            scheduler.advance(0)
            if scheduler.running:
                steps = min(GRAPH_STEPS if self.graphs.enabled else 1, *(row.room for row in scheduler.running))
                scheduler.reserve(steps)
                if self._fits(partial(self._decode, scheduler.running, steps), prefilled=[]):
                    scheduler.advance(steps)

    def _prefill_all(self, groups: list[list[RowState]], is_fresh: bool) -> bool:
        lengths = [len(row.tokens) - row.cached for row, *_ in groups]
        return all(
            self._fits(partial(self._prefill, [groups[index] for index in part], is_fresh), [lengths[i] for i in part])
            for part in cut_by_budget([[length] for length in lengths], self.limits.prefill_tokens)
        )

    def _fits(self, work: Callable[[], None], prefilled: list[int]) -> bool:
        """Do `work`. If memory runs out, lower a limit, and let all rows wait to be read again into an empty cache."""
        shortages, limits, scheduler = list[Shortage](), self.limits, self.scheduler
        with noting(shortages) if self.may_retry else nullcontext():
            work()
            return True
        if len(prefilled) > 1:
            limits.prefill_tokens = sum(prefilled) // 2
        elif len(scheduler.running) > 1:
            limits.rows = len(scheduler.running) // 2
        elif any(row.blocks for row in scheduler.idle):
            limits.cache_bytes = min(limits.cache_bytes, self.cache.nbytes) // 2
        elif self._failed_at == scheduler.steps:  # one row alone has failed again, in an empty cache
            raise OutOfMemory(shortages[0].cause)
        else:
            self._failed_at = scheduler.steps
        log.warning("Decoding ran out of memory, and goes on with less at a time.")
        self.graphs.clear()
        self.cache.release()
        free_memory()
        scheduler.start_over(self.cache.manager(limits.cache_bytes), limits.rows)
        return False

    def _prefill(self, groups: list[list[RowState]], is_fresh: bool) -> None:
        """Read what the cache lacks of each group's tokens, and draw a token for each of its rows.

        A hybrid model leaves the last token to the next step, so that late rows of a group can use the state before it.
        """
        self._update_cache()
        leaders, is_hybrid = [group[0] for group in groups], bool(self.cache.states.pools)
        spans = [range(row.cached, len(row.tokens) - is_hybrid) for row in leaders]
        lengths = [len(span) for span in spans]
        tokens = self._tensor([row.tokens[place] for row, span in zip(leaders, spans, strict=True) for place in span])
        positions = self._tensor([position for span in spans for position in span])
        owners = self._tensor([index for index, span in enumerate(spans) for _ in span])
        table = self._table(leaders)
        fresh = PackedAttention(lengths, True, self.device) if is_fresh else None
        read = SpanAttention(table, spans, owners, positions)
        attend = self.cache.attend(table[owners, positions // BLOCK], positions, read, fresh)
        recurrence = CachedRecurrence(
            self.cache.states, self._tensor([row.slot or SCRATCH for row in leaders]), lengths
        )
        hidden = self.actor.run_backbone(tokens[None], positions[None], attend, recurrence)[0]
        logits = self.actor.logits(hidden[self._tensor(lengths).cumsum(0) - 1])

        for (leader, *others), span in zip(groups, spans, strict=True):
            leader.cached = span.stop
            for row in others:
                self.scheduler.blocks.share(leader, row, leader.cached)
        if is_hybrid:
            return
        rows = [row for group in groups for row in group]
        logits = logits[self._tensor([index for index, group in enumerate(groups) for _ in group])]
        seeds, ends = self._tensor([row.request.seed for row in rows]), self._tensor([row.cached for row in rows])
        append_draw(rows, sample(logits, seeds, ends, self.sampling), self.sampling)

    def _decode(self, rows: list[RowState], steps: int) -> None:
        """A row that ends early is decoded to the last step all the same, and what it then writes is ignored."""
        self._update_cache()
        table = self._table(rows, _graph_size if self.graphs.enabled else int)
        columns = [[row.tokens[-1], row.cached, row.request.seed, row.slot or SCRATCH] for row in rows]
        tokens, positions, seeds, slots = self._tensor(columns + [[0] * 4] * (len(table) - len(rows))).T.contiguous()
        draws = []
        for step in range(steps):
            if step and self.cache.states.pools:  # a row that has stopped keeps its state, for its next turn
                slots = slots.masked_fill((tokens[:, None] == self._stop_tokens).any(1), SCRATCH)
            inputs = StepInputs(tokens, positions + step, seeds, slots, table)
            draws.append(self.graphs.run(self._step, inputs, self.cache.states.restored))
            tokens = draws[-1].tokens
        for draw in draws:
            append_draw(rows, draw, self.sampling)
        for row in rows:  # only the host sees a stop string, so after one the cache has read on
            has_stop_token = row.tokens[-1] in self.sampling.stop_tokens
            row.cached = len(row.tokens) - 1 if has_stop_token else row.cached + steps

    @cached_property
    def _stop_tokens(self) -> Tensor:
        return self._tensor(sorted(self.sampling.stop_tokens))

    def _step(self, inputs: StepInputs) -> Draw:
        tokens, positions, seeds, slots, table = inputs
        blocks = table.gather(1, positions[:, None] // BLOCK)[:, 0]
        attend = self.cache.attend(blocks, positions, TokenAttention(table, positions, not self.graphs.enabled))
        recurrence = CachedRecurrence(self.cache.states, slots, [1] * len(slots))
        hidden = self.actor.run_backbone(tokens[:, None], positions[:, None], attend, recurrence)[:, 0]
        return sample(self.actor.logits(hidden), seeds, positions + 1, self.sampling, self.step_distribution)

    def _update_cache(self) -> None:
        manager = self.scheduler.blocks
        self._follow(manager.blocks, self.cache)
        if isinstance(manager, HybridManager):
            self._follow(manager.slots, self.cache.states)

    def _follow(self, pool: Pool, cache: KVCache | StateCache) -> None:
        """Make the tensors as large as the places that have been given out, and fill those that are copies."""
        if (needed := len(pool.users)) > cache.size:
            self.graphs.clear()  # they hold the old tensors' addresses
            cache.resize(max(needed, min(int(GROWTH * needed), pool.limit)))
        if copies := pool.take_copies():
            cache.copy(self._tensor(list(copies)), self._tensor(list(copies.values())))

    def _table(self, rows: list[RowState], padded: Callable[[int], int] = int) -> Tensor:
        """[padded(rows), padded(most blocks)]"""
        width = padded(max(len(row.blocks) for row in rows))
        lines = [row.blocks for row in rows] + [[]] * (padded(len(rows)) - len(rows))
        return self._tensor([line + [SCRATCH] * (width - len(line)) for line in lines])

    def _tensor(self, values: list[int] | list[list[int]]) -> Tensor:
        return torch.tensor(values, dtype=torch.long, device=self.device)


def _graph_size(count: int) -> int:
    return max(GRAPH_SIZE, 1 << (count - 1).bit_length())
