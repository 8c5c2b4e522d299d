"""A strategy turns models into engines. Under any of them, a frozen model is replicated, sharded or offloaded."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import ClassVar, overload

import torch
from torch import Tensor, nn

from coati.batch import Row, TokenBatch
from coati.deferred import load, read, snapshot
from coati.distributed.process_group import limit_waiting
from coati.distributed.world import World
from coati.errors import UserError
from coati.strategies.compute import Compute, StrategyOptions, token_budget
from coati.strategies.engine import Engine
from coati.strategies.loading import WeightStream
from coati.strategies.precision import DTYPES, choose_precision
from coati.strategies.quantization import build_quantized, check_quantization
from coati.strategies.sharded import ShardedEngine, fully_sharded
from coati.strategies.spec import ModelSpec, OptimizerConfig
from coati.strategies.training import TrainingEngine


class Strategy(ABC):
    """One per process. It turns each model into an engine."""

    name: ClassVar[str]
    loads_once: ClassVar[bool] = False  # only the first rank reads a model's files, and sends the others its weights
    compiles: ClassVar[bool] = True  # not where weights are gathered from inside a block

    def __init__(self, world: World, options: StrategyOptions) -> None:
        self.world = world
        self.options = options
        self.asked_name, self.asked_options = self.name, options  # as `create_strategy` got them
        self.precision = choose_precision(options.precision, world.device)
        budget = token_budget(options.micro_batch_tokens, world.device)
        self.compute = Compute(world, DTYPES[self.precision], budget, options.offload, options.generation)
        self._engines: list[Engine] = []
        if world.device.type == "cuda":
            torch.backends.cuda.enable_cudnn_sdp(False)  # cuDNN attention plans anew for every length

    def fresh_copy(self) -> "Strategy":
        """For a new run, which has prepared no models yet."""
        twin = copy.copy(self)
        twin._engines = []
        return twin

    @overload
    def prepare(self, model: ModelSpec) -> Engine: ...

    @overload
    def prepare(self, model: ModelSpec, optimizer: OptimizerConfig) -> TrainingEngine: ...

    def prepare(self, model: ModelSpec, optimizer: OptimizerConfig | None = None) -> Engine:
        """Build the model and wrap it. Without an optimizer it is frozen."""
        if width := self.options.quantize:
            with self.world.sync_errors():
                check_quantization(self.name, self.options.frozen_models, frozen=optimizer is None)
            build = partial(build_quantized, model, width, self.world.device, optimizer is None, self.loads_once)
            model = replace(model, build=build)
        if optimizer is None:
            self._engines.append(frozen_engine(model, self.compute, self.options.frozen_models, self.loads_once))
        else:
            self._engines.append(self.wrap(model, optimizer))
        limit_waiting()  # DeepSpeed has made a process group of its own
        return self._engines[-1]

    def limit_passes(self, tokens: int) -> None:
        """For the models that are prepared from now on."""
        self.options = replace(self.options, micro_batch_tokens=tokens)
        self.compute = replace(self.compute, micro_batch_tokens=tokens)

    def compile(self) -> bool:
        """Compile every model that has been prepared. Whether any now is."""
        return self.compiles and sum(engine.compile() for engine in self._engines) > 0

    @classmethod
    def check_compiling(cls, asked: bool | None) -> None:
        if asked and not cls.compiles:
            raise UserError(f"--strategy {cls.name} cannot run compiled blocks. Leave --compile out, or choose fsdp.")

    @abstractmethod
    def wrap(self, model: ModelSpec, optimizer: OptimizerConfig) -> TrainingEngine:
        """Build `model`, usually with `self.build`, and return the engine that trains it."""

    def build(self, model: ModelSpec) -> nn.Module:
        """The whole model on this rank's device: trainable weights in fp32, the others in the run's precision."""
        with self.world.sync_errors():
            module = model.build()
            for weight in module.parameters():
                load([weight], self.world.device, None if weight.requires_grad else self.compute.dtype)
        return module.to(self.world.device).train()

    def build_deferred(self, model: ModelSpec) -> tuple[nn.Module, Callable[[str], Tensor]]:
        """The model with its weights still to be loaded, and a function that gives a trainable one in fp32, by name.

        Engines make their fp32 masters from the rounded weights, which would lose the low bits for good.
        """
        with self.world.sync_errors():
            module = model.build().train()
        exact = {name: snapshot(weight) for name, weight in module.named_parameters() if weight.requires_grad}
        return module, lambda name: read(exact.pop(name), self.world.device)

    def build_rounded(self, model: ModelSpec) -> tuple[nn.Module, Callable[[str], Tensor]]:
        """The same, with all weights on this rank's device in the run's precision."""
        module, exact = self.build_deferred(model)
        with self.world.sync_errors():
            load(module.parameters(), self.world.device, self.compute.dtype)
        return module.to(self.world.device), exact


class OffloadedEngine(Engine):
    """The weights visit the device only while the model scores."""

    def __init__(self, module: nn.Module, compute: Compute) -> None:
        super().__init__(module, compute)
        self.host = {}
        for tensor in (*module.parameters(), *module.buffers()):
            data = tensor.data.cpu()
            tensor.data = self.host[tensor] = data.pin_memory() if self.world.device.type == "cuda" else data

    def outputs(self, batches: Sequence[TokenBatch[Row]]) -> list[Tensor]:
        try:
            for tensor, data in self.host.items():
                tensor.data = data.to(self.world.device, non_blocking=True)
            return super().outputs(batches)
        finally:
            for tensor, data in self.host.items():
                tensor.data = data


def frozen_engine(model: ModelSpec, compute: Compute, placement: str, loads_once: bool) -> Engine:
    if placement == "shard":
        stream = WeightStream(model, compute, frozen=True)
        engine = ShardedEngine(stream.module, compute)
        engine.root = fully_sharded(stream, compute, offload=False)
        return engine
    offloads = placement == "offload"
    if loads_once:
        stream = WeightStream(model, compute, frozen=True)
        for part in stream.parts(compute.dtype):
            if offloads:  # the device holds a block at a time
                load(part.parameters(), "cpu")
        module = stream.module
    else:
        with compute.world.sync_errors():
            module = model.build().requires_grad_(False).eval()
            load(module.parameters(), "cpu" if offloads else compute.world.device, compute.dtype)
    return OffloadedEngine(module, compute) if offloads else Engine(module.to(compute.world.device), compute)
