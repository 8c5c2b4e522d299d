"""The fast route: prompts are read in packed prefills, and then each step draws a token for every running row."""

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
from coati.models.heads import ban
from coati.planner.limits import BLOCK, GROWTH
from coati.rollout.base import Decoder, MemoryLimits, RowState, Watch, append_draw
from coati.rollout.blocks import SCRATCH, HybridManager, Pool
from coati.rollout.cache import KVCache
from coati.rollout.graph import Graphs, StepInputs
from coati.rollout.images import last_seen, position_shift
from coati.rollout.requests import Reply, Request, Sampling
from coati.rollout.sampler import Draw, compiled_distribution, distribution, sample
from coati.rollout.scheduler import Scheduler
from coati.rollout.states import CachedRecurrence, Storage
from coati.rollout.token_attention import SpanAttention, TokenAttention
from coati.rollout.weights import is_compiled
from coati.strategies.shortage import Shortage, free_memory, noting

log = logging.getLogger(__name__)

GRAPH_STEPS = 16  # CUDA graphs draw this many tokens at a time, because reading them makes the host wait for the GPU
GRAPH_SIZE = 16  # a graph's numbers of rows and blocks are powers of two, and at least this


@dataclass
class PagedDecoder(Decoder):
    """A decoder whose rows keep their keys and values in a shared pool of blocks, so that each can come and go."""

    actor: ActorNetwork
    sampling: Sampling
    limits: MemoryLimits
    cache: KVCache
    graphs: Graphs
    patience = 128

    def __post_init__(self) -> None:
        super().__post_init__()
        self.device = self.world.device
        self.scheduler = Scheduler(self.cache.manager(self.limits.cache_bytes), self.limits.rows)
        compiles = self.graphs.enabled and is_compiled(self.actor)
        self._distribution = compiled_distribution(self.device) if compiles else distribution
        self._has_just_prefilled = False
        self._failed_at: int | None = None  # the step at which a single row last ran out of memory

    def add(self, number: int, request: Request, watch: Watch | None = None) -> None:
        super().add(number, request, watch)
        self.rows[number].shift = position_shift(self.actor.vision, request.prompt)
        self.scheduler.add(self.rows[number])

    def drop(self, number: int) -> None:
        self.scheduler.drop(self.rows[number])
        super().drop(number)

    @property
    def batch_size(self) -> int:
        return len(self.scheduler.running)

    def _step(self) -> dict[int, Reply]:
        """Prefill the rows that join, or else decode. Two prefills never follow each other while rows are running."""
        scheduler = self.scheduler
        groups = [] if self._has_just_prefilled and scheduler.running else scheduler.admit()
        self._has_just_prefilled = bool(groups)
        if groups:
            fresh = [group for group in groups if not group[0].cached]
            continued = [group for group in groups if group[0].cached]
            if self._prefill_in_parts(fresh, is_fresh=True):
                self._prefill_in_parts(continued, is_fresh=False)
        else:
            steps = min(GRAPH_STEPS if self.graphs.enabled else 1, *(row.room for row in scheduler.running))
            scheduler.reserve(steps)
            if self._attempt(partial(self._decode, scheduler.running, steps), prefill_lengths=[]):
                self.steps += steps
        return {row.number: row.reply() for row in scheduler.pause_finished()}

    def _idle_step(self) -> None:
        KVCache(self.actor, self.device)  # building a cache makes one forward pass

    def _prefill_in_parts(self, groups: list[list[RowState]], is_fresh: bool) -> bool:
        """Prefill in passes that keep to the limit of tokens. Return whether memory was enough for them all."""
        lengths = [len(row.tokens) - row.cached for row, *_ in groups]
        return all(
            self._attempt(partial(self._prefill, [groups[i] for i in part], is_fresh), [lengths[i] for i in part])
            for part in cut_by_budget([[length] for length in lengths], self.limits.prefill_tokens)
        )

    def _attempt(self, work: Callable[[], None], prefill_lengths: list[int]) -> bool:
        """Do `work`. If memory runs out, lower a limit, start over with an empty cache, and return False."""
        shortages, limits, scheduler = list[Shortage](), self.limits, self.scheduler
        with noting(shortages) if limits.can_fall else nullcontext():
            work()
            return True
        if len(prefill_lengths) > 1:
            limits.prefill_tokens = sum(prefill_lengths) // 2
        elif len(scheduler.running) > 1:
            limits.rows = len(scheduler.running) // 2
        elif any(row.blocks for row in scheduler.idle):
            limits.cache_bytes = min(limits.cache_bytes, self.cache.nbytes) // 2
        elif self._failed_at == self.steps:  # one row alone has failed again, in an empty cache
            raise OutOfMemory(shortages[0].cause)
        else:
            self._failed_at = self.steps
        log.warning("Decoding ran out of memory, and goes on with less at a time.")
        self.graphs.clear()
        self.cache.release()
        free_memory()
        scheduler.start_over(self.cache.manager(limits.cache_bytes), limits.rows)
        return False

    def _prefill(self, groups: list[list[RowState]], is_fresh: bool) -> None:
        """Read the tokens of each group that are not cached yet, in one pass, and draw a first token for each row.

        A hybrid model leaves the last token to the next step, so that rows that come later can use the state before it.
        `is_fresh` says that nothing of these rows is cached.
        """
        self._update_cache()
        leaders, is_hybrid = [group[0] for group in groups], bool(self.cache.states.pools)
        spans = [range(row.cached, len(row.tokens) - (is_hybrid and row.ends_in_text)) for row in leaders]
        logits = self._logits(self._read(leaders, spans, is_fresh))

        for (leader, *others), span in zip(groups, spans, strict=True):
            leader.cached = span.stop
            for row in others:
                self.scheduler.blocks.share(leader, row, leader.cached)
        origins = {row: index for index, group in enumerate(groups) for row in group if row.cached == len(row.tokens)}
        if rows := list(origins):
            logits = logits[self._tensor(list(origins.values()))]
            seeds, ends = self._tensor([row.request.seed for row in rows]), self._tensor([row.cached for row in rows])
            append_draw(rows, sample(logits, seeds, ends, self.sampling), self.sampling)

    def _read(self, rows: list[RowState], spans: list[range], is_fresh: bool) -> Tensor:
        """Put a span of each row's tokens into the cache, and return the hidden state [B, H] at each span's end."""
        vision, lengths = self.actor.vision, [len(span) for span in spans]
        prefixes = [row.tokens[: span.stop] for row, span in zip(rows, spans, strict=True)]
        tokens = [token for prefix, span in zip(prefixes, spans, strict=True) for token in prefix[span.start :]]
        positions = self._tensor([position for span in spans for position in span])
        owners = self._tensor([index for index, span in enumerate(spans) for _ in span])
        spatial = vision.positions_of_rows(prefixes, [span.start for span in spans])
        rotary = positions[None] if spatial is None else spatial[:, None].to(self.device)

        table, ahead = self._table(rows), last_seen(vision, prefixes, spans)
        fresh = PackedAttention(lengths, True, self.device) if is_fresh and ahead is None else None
        read = SpanAttention(table, spans, owners, positions, ahead)
        attend = self.cache.attend(table[owners, positions // BLOCK], positions, read, fresh)
        recurrence = CachedRecurrence(self.cache.states, self._tensor([row.slot or SCRATCH for row in rows]), lengths)
        with vision.placing(tokens, self.device):
            hidden = self.actor.run_backbone(self._tensor(tokens)[None], rotary, attend, recurrence)[0]
        return hidden[self._tensor(lengths).cumsum(0) - 1]

    def _decode(self, rows: list[RowState], steps: int) -> None:
        """Draw `steps` tokens for each row. Those that follow the end of a reply are ignored."""
        self._update_cache()
        table = self._table(rows, _graph_size if self.graphs.enabled else int)
        lines = [[row.tokens[-1], row.cached, row.shift, row.request.seed, row.slot or SCRATCH] for row in rows]
        padding = [[0] * 5] * (len(table) - len(rows))
        tokens, positions, shifts, seeds, slots = self._tensor(lines + padding).T.contiguous()
        draws = []
        for step in range(steps):
            if step and self.cache.states.pools:  # a row that has stopped keeps its state, for its next turn
                slots = slots.masked_fill((tokens[:, None] == self._stop_tokens).any(1), SCRATCH)
            inputs = StepInputs(tokens, positions + step, shifts, seeds, slots, table)
            draws.append(self.graphs.run(self._draw_next, inputs, self.cache.states.restored))
            tokens = draws[-1].tokens
        for draw in draws:
            append_draw(rows, draw, self.sampling)
        for row in rows:  # the device knows no stop strings, so it has cached the tokens that follow one
            has_stop_token = row.tokens[-1] in self.sampling.stop_tokens
            row.cached = len(row.tokens) - 1 if has_stop_token else row.cached + steps

    @cached_property
    def _stop_tokens(self) -> Tensor:
        return self._tensor(sorted(self.sampling.stop_tokens))

    def _draw_next(self, inputs: StepInputs) -> Draw:
        """Read each row's newest token and draw the next one. This is the work that a CUDA graph records."""
        tokens, positions, shifts, seeds, slots, table = inputs
        blocks = table.gather(1, positions[:, None] // BLOCK)[:, 0]
        attend = self.cache.attend(blocks, positions, TokenAttention(table, positions, not self.graphs.enabled))
        recurrence = CachedRecurrence(self.cache.states, slots, [1] * len(slots))
        hidden = self.actor.run_backbone(tokens[:, None], (positions + shifts)[:, None], attend, recurrence)[:, 0]
        return sample(self._logits(hidden), seeds, positions + 1, self.sampling, self._distribution)

    def _logits(self, hidden: Tensor) -> Tensor:
        """[B, H] -> [B, V]"""
        return ban(self.actor.logits(hidden), self.actor.placeholders)

    def _update_cache(self) -> None:
        manager = self.scheduler.blocks
        self._match(manager.blocks, self.cache)
        if isinstance(manager, HybridManager):
            self._match(manager.slots, self.cache.states)

    def _match(self, pool: Pool, cache: Storage) -> None:
        """Grow the cache to hold every place that the pool has given out, and make the copies that the pool wants."""
        if (needed := len(pool.users)) > cache.size:
            self.graphs.clear()  # they hold the old tensors' addresses
            cache.resize(max(needed, min(int(GROWTH * needed), pool.limit)))
        if copies := pool.take_copies():
            cache.copy(self._tensor(list(copies)), self._tensor(list(copies.values())))

    def _table(self, rows: list[RowState], padded: Callable[[int], int] = int) -> Tensor:
        """List each row's blocks, in a table [padded(rows), padded(most blocks)]."""
        width = padded(max(len(row.blocks) for row in rows))
        lines = [row.blocks for row in rows] + [[]] * (padded(len(rows)) - len(rows))
        return self._tensor([line + [SCRATCH] * (width - len(line)) for line in lines])

    def _tensor(self, values: list[int] | list[list[int]]) -> Tensor:
        return torch.tensor(values, dtype=torch.long, device=self.device)


def _graph_size(count: int) -> int:
    return max(GRAPH_SIZE, 1 << (count - 1).bit_length())
