"""torch's DistributedDataParallel: a whole model and optimizer on every rank."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from coati.spec import ModelSpec, OptimizerConfig
from coati.strategies.base import Strategy
from coati.strategies.engine import Compute, TrainingEngine
from coati.strategies.naive import NaiveEngine


class DDPEngine(NaiveEngine):
    def __init__(self, wrapped: DistributedDataParallel, compute: Compute, config: OptimizerConfig) -> None:
        super().__init__(wrapped.module, compute, config)
        self.wrapped = wrapped

    @contextmanager
    def accumulating(self, last: bool) -> Iterator[nn.Module]:
        # Only the last pass communicates, so ranks may hold different numbers of micro-batches.
        with nullcontext() if last else self.wrapped.no_sync():
            yield self.wrapped


class DDPStrategy(Strategy):
    name = "ddp"

    def wrap(self, module: nn.Module, model: ModelSpec, optimizer: OptimizerConfig) -> TrainingEngine:
        self.world.require_process_group()
        # Syncing buffers in the forward pass would make it a collective. torch 2.13 renamed the switch.
        renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
        options: dict[str, Any] = {"forward_sync_buffers" if renamed else "broadcast_buffers": False}
        wrapped = DistributedDataParallel(
            module,
            **options,
            gradient_as_bucket_view=True,
            find_unused_parameters=model.may_skip_parameters,
        )
        return DDPEngine(wrapped, self.compute, optimizer)
