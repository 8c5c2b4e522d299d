"""Generate in this process, with the actor's own weights."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial

import torch
from torch import Tensor, nn

from coati.errors import OutOfMemory
from coati.models import ActorNetwork
from coati.models.network import announce_plain_route
from coati.planner.limits import CPU_CACHE_BYTES, LASTING_SHARE, MOST_LOGITS, ROOMY_SHARE
from coati.rollout.base import Reply, Request, Respond, Rollout, Sampling
from coati.rollout.cache import KVCache
from coati.rollout.decoder import Decoder, Limits
from coati.rollout.graph import Graphs
from coati.rollout.lockstep import in_lockstep
from coati.rollout.matmul import few_row_matmuls
from coati.rollout.plain import PlainDecoder, tolerates_left_padding
from coati.rollout.rows import RowState
from coati.rollout.sampler import compiled_distribution, distribution
from coati.rollout.scheduler import Scheduler
from coati.rollout.weights import addresses, is_compiled, rounded_into
from coati.strategies import Engine, TrainingEngine
from coati.strategies.shortage import Shortage, free_memory, noting

log = logging.getLogger(__name__)

WAVE_TOKENS = 256  # on the plain route, a batch has room for its rows to double, or to grow by at least so much


class NativeRollout(Rollout):
    """Prompts that do not fit in memory wait their turn, so that a large batch is slower and nothing worse."""

    def __init__(self, engine: Engine) -> None:
        self.engine, self.world, self.device = engine, engine.world, engine.world.device
        self.graphs = Graphs(enabled=self.device.type == "cuda")
        self.cache: KVCache | None = None
        self.last_cache_size, self.peak_bytes = 1, 0
        self.lowered: dict[str, int] = {}  # the limits that have had to fall, and that later rollouts keep to
        self.first_step: int | None = None
        self.lasting_weights: dict[str, Tensor] = {}
        self.needs_generate: bool | None = None  # on the plain route, once that has been tried

    def generate(self, prompts: Sequence[list[int]], seeds: Sequence[int], sampling: Sampling) -> list[Reply]:
        requests = [Request(prompt, seed, sampling.limit(prompt)) for prompt, seed in zip(prompts, seeds, strict=True)]
        rows = [RowState(number, request) for number, request in enumerate(requests)]
        self._run(rows, sampling, lambda *_: None)
        return [row.reply() for row in rows]

    def interact(self, requests: Sequence[Request], sampling: Sampling, respond: Respond) -> None:
        """On the fast route, a row pauses with its cache while the others are decoded."""
        if self.engine.module.pads:
            return super().interact(requests, sampling, respond)
        return self._run([RowState(number, request) for number, request in enumerate(requests)], sampling, respond)

    def stream(self, prompt: list[int], seed: int, sampling: Sampling, show: Callable[[list[int]], None]) -> Reply:
        """The reply that `generate` gives, shown as it grows. For one process only."""
        row = RowState(0, Request(prompt, seed, sampling.limit(prompt)), show)
        self._run([row], sampling, lambda *_: None)
        return row.reply()

    def _run(self, rows: list[RowState], sampling: Sampling, respond: Respond) -> None:
        def decode(actor: nn.Module, in_step: bool) -> None:
            assert isinstance(actor, ActorNetwork)
            graphs = Graphs(enabled=False) if in_step or actor.pads else self.graphs  # a graph cannot gather shards
            with ExitStack() as stack:
                if in_step:
                    stack.enter_context(in_lockstep(actor, self.world, partial(self._idle_pass, actor)))
                else:
                    stack.enter_context(rounded_into(actor, self.lasting_weights, self._lasting_bytes(graphs)))
                    stack.enter_context(few_row_matmuls(actor))
                limits = stack.enter_context(self._limits(actor))
                if actor.pads:
                    self._decode_plainly(actor, rows, sampling, limits, may_retry=not in_step)
                else:
                    self._decode(actor, rows, sampling, respond, graphs, limits, may_retry=not in_step)

        with self.world.sync_errors():
            self.engine.generate(decode)

    @contextmanager
    def _limits(self, actor: ActorNetwork) -> Iterator[Limits]:
        """Those for one rollout. Any that it lowers stay lowered."""
        held = self.cache.nbytes if self.cache else 0
        usual = Limits(self._most_rows(actor), self.engine.compute.micro_batch_tokens, self._cache_bytes(held))
        limits = Limits(**{name: min(value, self.lowered.get(name, value)) for name, value in vars(usual).items()})
        yield limits
        self.lowered |= {name: value for name, value in vars(limits).items() if value < getattr(usual, name)}

    def _decode(
        self,
        actor: ActorNetwork,
        rows: list[RowState],
        sampling: Sampling,
        respond: Respond,
        graphs: Graphs,
        limits: Limits,
        may_retry: bool,
    ) -> None:
        cache = self.cache = self.cache or KVCache(actor, self.device)
        cache.clear()
        manager = cache.manager(limits.cache_bytes)
        scheduler = Scheduler(rows, respond, manager, limits.rows)
        if graphs.enabled:
            graphs.begin((addresses(actor), sampling.temperature, sampling.top_k, sampling.top_p))
            if (size := min(self.last_cache_size, manager.blocks.limit)) > cache.size:  # growing costs new graphs
                graphs.clear()
                cache.resize(size)
        weigh = compiled_distribution(self.device) if graphs.enabled and is_compiled(actor) else distribution
        try:
            Decoder(actor, cache, graphs, scheduler, sampling, self.device, limits, weigh, may_retry).run()
        finally:
            self.last_cache_size = cache.size
            if cache.nbytes + sum(each.nbytes for each in self.lasting_weights.values()) > self._lasting_bytes(graphs):
                self.graphs.clear()
                self.lasting_weights.clear()
                cache.release()

    def _decode_plainly(
        self, actor: ActorNetwork, rows: list[RowState], sampling: Sampling, limits: Limits, may_retry: bool
    ) -> None:
        decoder, compute = PlainDecoder(actor, sampling, self.device), self.engine.compute
        if self.needs_generate is None:
            obstacle = decoder.obstacle(is_fp32=compute.dtype == torch.float32)
            self.needs_generate = obstacle is not None
            if obstacle:
                announce_plain_route(actor.transformer.config.model_type, "`generate` to decode", obstacle)
        failed: list[int] = []
        while unfinished := [row for row in rows if row.room]:
            wave, shortages = self._next_wave(actor, unfinished, limits), list[Shortage]()
            with noting(shortages) if may_retry else nullcontext():
                if self.needs_generate:
                    decoder.run_in_generate(wave)
                else:
                    decoder.run(wave, limits.prefill_tokens, limits.cache_bytes // self._bytes_per_token(actor))
                continue
            if len(wave) == 1 and failed == wave[0].tokens:  # one row alone has failed again, and got no further
                raise OutOfMemory(shortages[0].cause)
            limits.rows, failed = max(1, len(wave) // 2), wave[0].tokens.copy()
            log.warning("Decoding ran out of memory, and goes on with %d rows at a time.", limits.rows)
            free_memory()

    def _next_wave(self, actor: ActorNetwork, rows: list[RowState], limits: Limits) -> list[RowState]:
        """The longest rows that can share a batch on the plain route, as many as have room to grow in the cache."""
        first, may_mix = max(rows, key=lambda row: len(row.tokens)), tolerates_left_padding(actor)
        longest = len(first.tokens)
        alike = sorted((row for row in rows if may_mix or len(row.tokens) == longest), key=lambda row: -len(row.tokens))
        growth, count = min(max(row.room for row in alike), max(longest, WAVE_TOKENS)), limits.rows
        if self.needs_generate:
            # It reads all prompts in one pass. Its rows cannot leave, and would run out of positions past their limit.
            alike, growth = [row for row in alike if row.room == first.room], first.room
            count = min(count, limits.prefill_tokens // longest)
        fitting = limits.cache_bytes // self._bytes_per_token(actor) // (longest + growth)
        return alike[: max(1, min(count, fitting))]

    def _idle_pass(self, actor: ActorNetwork) -> None:
        zero = torch.zeros(1, 1, dtype=torch.long, device=self.device)
        if actor.pads:
            actor.transformer(input_ids=zero, use_cache=False)
        else:
            KVCache(actor, self.device)  # which makes one pass

    def _most_rows(self, actor: ActorNetwork) -> int:
        return max(1, MOST_LOGITS.get(self.device.type, MOST_LOGITS["cpu"]) // actor.vocabulary)

    def _cache_bytes(self, held: int = 0) -> int:
        return (self.engine.compute.free_bytes() + held) // 2 if self.device.type == "cuda" else CPU_CACHE_BYTES

    def _lasting_bytes(self, graphs: Graphs) -> int:
        if not graphs.enabled or self.device.type != "cuda":
            return 0
        if isinstance(self.engine, TrainingEngine):  # what it needs is known only after an update
            self.first_step = self.engine.steps if self.first_step is None else self.first_step
            if self.engine.steps == self.first_step:
                return 0
        self.peak_bytes = max(self.peak_bytes, torch.cuda.max_memory_allocated(self.device))
        total = torch.cuda.get_device_properties(self.device).total_memory
        return max(0, int(min(LASTING_SHARE * total, ROOMY_SHARE * total - self.peak_bytes)))

    def _bytes_per_token(self, actor: ActorNetwork) -> int:
        config = actor.transformer.config.get_text_config()
        heads = getattr(config, "num_attention_heads", 1)
        head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
        width = (getattr(config, "num_key_value_heads", None) or heads) * head_size
        return 2 * config.num_hidden_layers * width * self.engine.compute.dtype.itemsize
