"""The fast route: one packed prefill, then a token a step over a preallocated cache."""

from collections.abc import Sequence

import torch
from torch import Tensor

from coati.batch import Row, TokenBatch, cut_by_budget
from coati.models import ActorNetwork
from coati.rollout.base import Reply, Sampling
from coati.rollout.cache import KVCache
from coati.rollout.graph import Graphs, Step
from coati.rollout.sampler import Draw, Watch, sample

GRAPH_POLL_STEPS = 16  # asking which rows have ended makes the host wait for the GPU


class Decoder:
    """Decodes one batch of prompts. Its tensors [B] hold the rows that are still being decoded."""

    def __init__(
        self, actor: ActorNetwork, prompts: Sequence[list[int]], seeds: Tensor, sampling: Sampling, graphs: Graphs
    ) -> None:
        self.actor, self.prompts, self.sampling, self.graphs = actor, prompts, sampling, graphs
        self.seeds = seeds
        self.rows = torch.arange(len(prompts), device=seeds.device)
        self.positions = seeds.new_tensor([len(prompt) - 1 for prompt in prompts])  # of each row's newest token
        self.tokens = torch.zeros_like(seeds)
        self.ended = torch.zeros_like(seeds, dtype=torch.bool)
        self.width = max(map(len, prompts))  # the cache's columns in use
        self.cache = KVCache(len(prompts), self.width + sampling.max_new_tokens - 1)

    def run(self, prefill_tokens: int, watch: Watch | None = None) -> list[Reply]:
        steps = self.sampling.max_new_tokens
        stops = self.seeds.new_tensor(sorted(self.sampling.stop_tokens))
        draw = self._prefill(prefill_tokens)
        record = Draw(*(part.new_zeros(len(self.prompts), steps) for part in draw))
        step: Step | None = None
        for index in range(steps):
            for whole, part in zip(record, draw, strict=True):
                whole[self.rows, index] = part
            if watch:
                watch(draw.tokens)
            if index == steps - 1:
                break
            self.tokens.copy_(draw.tokens)
            self.positions += 1
            self.ended |= (self.tokens[:, None] == stops).any(-1)
            if not self.graphs.enabled or index % GRAPH_POLL_STEPS == 0:
                live = int((~self.ended).sum())
                if live == 0:
                    break
                if self._dropping_pays(live, steps - index):
                    self._drop_ended()
                    step = None
            self.width += 1
            step = step or self.graphs.capture(self._step)
            draw = step()
        return record.replies(self.sampling.stop_tokens)

    def _prefill(self, budget: int) -> Draw:
        """Fill the cache, and draw each row's first token. A prompt that repeats is read once."""
        firsts: dict[tuple[int, ...], int] = {}
        origins = [firsts.setdefault(tuple(prompt), row) for row, prompt in enumerate(self.prompts)]
        distinct, newest = list(firsts.values()), dict[int, Tensor]()
        for part in cut_by_budget([[len(prompt)] for prompt in firsts], budget):
            rows = [distinct[index] for index in part]
            batch = TokenBatch([Row.scored(self.prompts[row]) for row in rows], self.seeds.device)
            hidden = self.actor.run_backbone(batch.tokens[None], batch.positions[None], self.cache.prefill(batch, rows))
            # The head runs in every pass, because a sharded model's ranks must all make the same calls.
            newest.update(zip(rows, self.actor.logits(hidden[0, batch.trained]), strict=True))
        if len(distinct) < len(origins):
            self.cache.keep(self.seeds.new_tensor(origins), self.width)
        return sample(torch.stack([newest[row] for row in origins]), self.seeds, self.positions + 1, self.sampling)

    def _step(self) -> Draw:
        attend = self.cache.step(self.positions, self.cache.capacity if self.graphs.enabled else self.width)
        hidden = self.actor.run_backbone(self.tokens[:, None], self.positions[:, None], attend)[:, 0]
        return sample(self.actor.logits(hidden), self.seeds, self.positions + 1, self.sampling)

    def _dropping_pays(self, live: int, steps_left: int) -> bool:
        if self.graphs.enabled:  # it costs a new capture, and a small batch is no faster on a GPU
            return live <= len(self.rows) // 2 and len(self.rows) >= 64 and steps_left >= 4 * GRAPH_POLL_STEPS
        return live <= 7 * len(self.rows) // 8

    def _drop_ended(self) -> None:
        live = (~self.ended).nonzero().squeeze(1)
        self.cache.keep(live, self.width)
        self.rows, self.seeds, self.tokens = self.rows[live], self.seeds[live], self.tokens[live]
        self.positions, self.ended = self.positions[live], self.ended[live]
