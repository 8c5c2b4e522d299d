"""Generate in this process, with the actor's own weights."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby

import torch
from torch import Tensor, nn

from coati.models import ActorNetwork
from coati.rollout.base import Reply, Rollout, Sampling
from coati.rollout.decoder import Decoder
from coati.rollout.graph import Graphs
from coati.rollout.lockstep import in_lockstep
from coati.rollout.plain import decode_plainly, tolerates_left_padding
from coati.rollout.sampler import Watch
from coati.strategies import Engine

CPU_CACHE_BYTES = 2**30


class NativeRollout(Rollout):
    """Prompts go in waves that fit in memory, so that a large batch is slower and nothing worse."""

    def __init__(self, engine: Engine) -> None:
        self.engine, self.world = engine, engine.world
        self.device = engine.world.device
        self.graphs = Graphs(enabled=self.device.type == "cuda")

    def generate(self, prompts: Sequence[list[int]], seeds: Sequence[int], sampling: Sampling) -> list[Reply]:
        def decode(actor: nn.Module, in_step: bool) -> list[Reply]:
            assert isinstance(actor, ActorNetwork)
            graphs = Graphs(enabled=False) if in_step else self.graphs  # a graph cannot gather shards
            idle_pass = partial(self._decode, actor, [[0]], [0], replace(sampling, max_new_tokens=1), graphs)
            replies: dict[int, Reply] = {}
            with in_lockstep(actor, self.engine.world, idle_pass) if in_step else actor.rounded_once():
                for wave in self._waves(actor, [len(prompt) for prompt in prompts], sampling.max_new_tokens):
                    results = self._decode(
                        actor, [prompts[i] for i in wave], [seeds[i] for i in wave], sampling, graphs
                    )
                    replies.update(zip(wave, results, strict=True))
            return [replies[index] for index in range(len(prompts))]

        return self.engine.generate(decode)

    def stream(self, prompt: list[int], seed: int, sampling: Sampling, show: Callable[[list[int]], None]) -> Reply:
        """The reply that `generate` gives, shown as it grows. For one process only."""
        tokens: list[int] = []

        def watch(newest: Tensor) -> None:
            if sampling.stop_tokens.isdisjoint(tokens[-1:]):  # a GPU notices the end a few steps late
                tokens.append(int(newest))
                show(tokens.copy())

        def decode(actor: nn.Module, _: bool) -> Reply:
            assert isinstance(actor, ActorNetwork)
            with actor.rounded_once():
                return self._decode(actor, [prompt], [seed], sampling, self.graphs, watch)[0]

        return self.engine.generate(decode)

    def _decode(
        self,
        actor: ActorNetwork,
        prompts: list[list[int]],
        seeds: list[int],
        sampling: Sampling,
        graphs: Graphs,
        watch: Watch | None = None,
    ) -> list[Reply]:
        noise = torch.tensor(seeds, device=self.device)
        if actor.pads:
            return decode_plainly(actor, prompts, noise, sampling, watch)
        return Decoder(actor, prompts, noise, sampling, graphs).run(self.engine.compute.micro_batch_tokens, watch)

    def _waves(self, actor: ActorNetwork, lengths: list[int], new_tokens: int) -> Iterator[list[int]]:
        order = sorted(range(len(lengths)), key=lambda i: -lengths[i])
        may_mix = not actor.pads or tolerates_left_padding(actor)
        cache_bytes = self.engine.compute.free_bytes() // 2 if self.device.type == "cuda" else CPU_CACHE_BYTES
        cache_tokens = cache_bytes // self._bytes_per_token(actor)
        most_logits = 2 ** (26 if self.device.type == "cuda" else 24)
        for _, alike in groupby(order, key=lambda i: may_mix or lengths[i]):
            waiting = list(alike)
            while waiting:
                longest = lengths[waiting[0]]
                rows = min(cache_tokens // (longest + new_tokens), most_logits // actor.vocabulary)
                if actor.pads:  # `generate` reads all the prompts in one pass
                    rows = min(rows, self.engine.compute.micro_batch_tokens // longest)
                wave, waiting = waiting[: max(1, rows)], waiting[max(1, rows) :]
                yield wave

    def _bytes_per_token(self, actor: ActorNetwork) -> int:
        config = actor.transformer.config.get_text_config()
        heads = getattr(config, "num_attention_heads", 1)
        head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
        width = (getattr(config, "num_key_value_heads", None) or heads) * head_size
        return 2 * config.num_hidden_layers * width * self.engine.compute.dtype.itemsize
