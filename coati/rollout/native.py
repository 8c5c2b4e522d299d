"""Generate in this process, with the actor's own weights."""

from collections.abc import Iterator, Sequence
from itertools import groupby

import torch

from coati.models import Actor
from coati.models.actor import rows_per_head_call
from coati.rollout.base import Reply, Rollout, Sampling
from coati.rollout.decoder import Decoder
from coati.rollout.graph import Graphs
from coati.rollout.plain import decode_plainly, tolerates_left_padding
from coati.strategies import Engine

CPU_CACHE_BYTES = 2**30


class NativeRollout(Rollout):
    """Prompts go in waves that fit in memory, so that a large batch is slower and nothing worse."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.device = engine.world.device
        self.graphs = Graphs(self.device)

    def generate(self, prompts: Sequence[list[int]], seeds: Sequence[int], sampling: Sampling) -> list[Reply]:
        replies: dict[int, Reply] = {}
        with self.engine.for_generation() as actor:
            assert isinstance(actor, Actor)
            for wave in self._waves(actor, [len(prompt) for prompt in prompts], sampling.max_new_tokens):
                tokens = [prompts[i] for i in wave]
                noise = torch.tensor([seeds[i] for i in wave], device=self.device)
                if actor.pads:
                    results = decode_plainly(actor, tokens, noise, sampling)
                else:
                    budget = self.engine.compute.micro_batch_tokens
                    results = Decoder(actor, tokens, noise, sampling, self.graphs).run(budget)
                replies.update(zip(wave, results, strict=True))
        return [replies[index] for index in range(len(prompts))]

    def _waves(self, actor: Actor, lengths: list[int], new_tokens: int) -> Iterator[list[int]]:
        order = sorted(range(len(lengths)), key=lambda i: -lengths[i])
        may_mix = not actor.pads or tolerates_left_padding(actor)
        cache_tokens = self._cache_bytes() // self._bytes_per_token(actor)
        for _, alike in groupby(order, key=lambda i: may_mix or lengths[i]):
            waiting = list(alike)
            while waiting:
                longest = lengths[waiting[0]]
                rows = min(cache_tokens // (longest + new_tokens), rows_per_head_call(actor.vocabulary, self.device))
                if actor.pads:  # `generate` reads all the prompts in one pass
                    rows = min(rows, self.engine.compute.micro_batch_tokens // longest)
                wave, waiting = waiting[: max(1, rows)], waiting[max(1, rows) :]
                yield wave

    def _cache_bytes(self) -> int:
        if self.device.type != "cuda":
            return CPU_CACHE_BYTES
        idle = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)
        return (torch.cuda.mem_get_info(self.device)[0] + idle) // 2

    def _bytes_per_token(self, actor: Actor) -> int:
        config = actor.transformer.config.get_text_config()
        heads = getattr(config, "num_attention_heads", 1)
        head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
        width = (getattr(config, "num_key_value_heads", None) or heads) * head_size
        return 2 * config.num_hidden_layers * width * self.engine.compute.dtype.itemsize
