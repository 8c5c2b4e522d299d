"""The rollout that decodes in this process, with the actor's own weights."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from coati.distributed.world import World
from coati.models import ActorNetwork
from coati.models.network import announce_plain_route
from coati.planner.limits import CPU_CACHE_BYTES, LASTING_SHARE, MOST_LOGITS, ROOMY_SHARE
from coati.rollout.base import Decoder, MemoryLimits, Rollout
from coati.rollout.cache import KVCache
from coati.rollout.graph import Graphs
from coati.rollout.paged import PagedDecoder
from coati.rollout.plain import PaddedModel, PlainDecoder, bytes_per_token
from coati.rollout.requests import Sampling
from coati.rollout.weights import addresses, few_row_matmuls, rounded_weights
from coati.strategies import Engine, TrainingEngine


class NativeRollout(Rollout):
    """It prepares the actor for decoding, and opens the decoder that suits it: the fast route's, or the plain route's.

    Requests that do not fit in memory wait for a place, so a large batch is slower but does not fail.
    """

    def __init__(self, engine: Engine) -> None:
        self.engine, self.world, self.device = engine, engine.world, engine.world.device
        self.lowered: dict[str, int] = {}  # the limits that fell when memory ran out; later decoders keep to them
        self.needs_generate: bool | None = None  # on the plain route: whether the model failed the trial of its cache
        # CUDA graphs hold the addresses of the cache and the rounded weights. So if memory allows, all three are kept.
        self.graphs = Graphs(enabled=self.device.type == "cuda")
        self.cache: KVCache | None = None
        self.kept_weights: dict[str, Tensor] = {}
        self.last_cache_size, self.peak_bytes = 1, 0
        self.first_step: int | None = None  # the optimizer's step when the first decoder was opened

    def decode(self, sampling: Sampling, loop: Callable[[Decoder], None]) -> None:
        def run(actor: nn.Module, is_sharded: bool) -> None:
            assert isinstance(actor, ActorNetwork)
            graphs = Graphs(enabled=False) if is_sharded or actor.pads else self.graphs  # a graph cannot gather shards
            world = self.world if is_sharded else World(device=self.device)
            with ExitStack() as stack:
                if not is_sharded:
                    stack.enter_context(rounded_weights(actor, self.kept_weights, self._bytes_to_keep(graphs)))
                    stack.enter_context(few_row_matmuls(actor))
                limits = stack.enter_context(self._limits(actor, can_fall=not is_sharded))
                if actor.pads:
                    decoder = self._plain_decoder(actor, sampling, limits, world)
                else:
                    decoder = stack.enter_context(self._paged_decoder(actor, sampling, limits, world, graphs))
                if is_sharded:  # every forward pass is a collective
                    embeddings = actor.transformer.get_input_embeddings()
                    stack.enter_context(embeddings.register_forward_pre_hook(decoder.vote, prepend=True))
                decoder.run(loop)

        with self.world.sync_errors():
            self.engine.generate(run)

    @contextmanager
    def _limits(self, actor: ActorNetwork, can_fall: bool) -> Iterator[MemoryLimits]:
        """Provide the limits for one decoder, and remember those that it lowers."""
        usual = {
            "rows": self._most_rows(actor),
            "prefill_tokens": self.engine.compute.micro_batch_tokens,
            "cache_bytes": self._cache_bytes(),
        }
        lowest = {name: min(value, self.lowered.get(name, value)) for name, value in usual.items()}
        yield (limits := MemoryLimits(can_fall=can_fall, **lowest))
        self.lowered |= {name: getattr(limits, name) for name in usual if getattr(limits, name) < usual[name]}

    @contextmanager
    def _paged_decoder(
        self, actor: ActorNetwork, sampling: Sampling, limits: MemoryLimits, world: World, graphs: Graphs
    ) -> Iterator[Decoder]:
        cache = self.cache = self.cache or KVCache(actor, self.device)
        cache.clear()
        decoder = PagedDecoder(world, actor, sampling, limits, cache, graphs)
        if graphs.enabled:
            graphs.begin((addresses(actor), sampling.temperature, sampling.top_k, sampling.top_p))
            # Start as large as last time, because each time the cache grows, the graphs are recorded again.
            if (size := min(self.last_cache_size, decoder.scheduler.blocks.blocks.limit)) > cache.size:
                graphs.clear()
                cache.resize(size)
        try:
            yield decoder
        finally:
            self.last_cache_size = cache.size
            if cache.nbytes + sum(weight.nbytes for weight in self.kept_weights.values()) > self._bytes_to_keep(graphs):
                self.graphs.clear()
                self.kept_weights.clear()
                cache.release()

    def _plain_decoder(self, actor: ActorNetwork, sampling: Sampling, limits: MemoryLimits, world: World) -> Decoder:
        dtype = self.engine.compute.dtype
        if self.needs_generate is None:
            problem = PaddedModel(actor, Sampling(4, frozenset()), self.device).cache_problem(dtype)
            self.needs_generate = problem is not None
            if problem:
                announce_plain_route(actor.transformer.config.model_type, "`generate` to decode", problem)
        cache_tokens = limits.cache_bytes // bytes_per_token(actor, dtype)
        return PlainDecoder(world, PaddedModel(actor, sampling, self.device), limits, cache_tokens, self.needs_generate)

    def _most_rows(self, actor: ActorNetwork) -> int:
        return max(1, MOST_LOGITS.get(self.device.type, MOST_LOGITS["cpu"]) // actor.vocabulary)

    def _cache_bytes(self) -> int:
        if self.device.type != "cuda":
            return CPU_CACHE_BYTES
        return (self.engine.compute.free_bytes() + (self.cache.nbytes if self.cache else 0)) // 2

    def _bytes_to_keep(self, graphs: Graphs) -> int:
        """Return how much of the GPU's memory the cache and the rounded weights may keep between two decoders."""
        if not graphs.enabled or self.device.type != "cuda":
            return 0
        if isinstance(self.engine, TrainingEngine):  # the memory that training needs is known only after an update
            self.first_step = self.engine.steps if self.first_step is None else self.first_step
            if self.engine.steps == self.first_step:
                return 0
        self.peak_bytes = max(self.peak_bytes, torch.cuda.max_memory_allocated(self.device))
        total = torch.cuda.get_device_properties(self.device).total_memory
        return max(0, int(min(LASTING_SHARE * total, ROOMY_SHARE * total - self.peak_bytes)))
