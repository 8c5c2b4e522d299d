from abc import ABC, abstractmethod
from typing import ClassVar, overload

import torch
from torch import nn

from coati.distributed import World
from coati.spec import ModelSpec, OptimizerConfig
from coati.strategies.engine import Compute, Engine, TrainingEngine
from coati.strategies.precision import DTYPES, cast, choose_precision


class Strategy(ABC):
    """One per process. It turns each model into an engine."""

    name: ClassVar[str]

    def __init__(self, world: World, precision: str = "auto", micro_batch_tokens: int | None = None) -> None:
        on_gpu = world.device.type == "cuda"
        self.world = world
        self.precision = choose_precision(precision, world.device)
        self.compute = Compute(world, DTYPES[self.precision], micro_batch_tokens or (8192 if on_gpu else 2048))
        if on_gpu:
            torch.backends.cuda.enable_cudnn_sdp(False)  # cuDNN attention plans anew for every length

    @overload
    def prepare(self, model: ModelSpec) -> Engine: ...

    @overload
    def prepare(self, model: ModelSpec, optimizer: OptimizerConfig) -> TrainingEngine: ...

    def prepare(self, model: ModelSpec, optimizer: OptimizerConfig | None = None) -> Engine:
        """Build the model and wrap it. Without an optimizer it is a frozen replica."""
        with self.world.together():
            module = model.build()
        if optimizer is None:
            module.requires_grad_(False)
        cast((weight for weight in module.parameters() if not weight.requires_grad), self.compute.dtype)
        module.to(self.world.device).train(optimizer is not None)
        return Engine(module, self.compute) if optimizer is None else self.wrap(module, model, optimizer)

    @abstractmethod
    def wrap(self, module: nn.Module, model: ModelSpec, optimizer: OptimizerConfig) -> TrainingEngine:
        """`module` is on its device, with its trainable weights in fp32."""
