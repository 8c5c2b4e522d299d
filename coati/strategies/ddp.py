"""torch's DistributedDataParallel: a whole model and optimizer on every rank."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from coati.batch import Row, TokenBatch
from coati.strategies.base import Strategy
from coati.strategies.compute import Compute
from coati.strategies.naive import NaiveEngine
from coati.strategies.spec import ModelSpec, OptimizerConfig
from coati.strategies.training import TrainingEngine


class DDPEngine(NaiveEngine):
    reduces_last_pass = True

    def __init__(self, module: nn.Module, compute: Compute, config: OptimizerConfig, wrapped: nn.Module) -> None:
        super().__init__(module, compute, config)
        self.wrapped = wrapped

    @contextmanager
    def accumulating(self, last: bool) -> Iterator[Callable[[TokenBatch[Row]], Tensor]]:
        # Only the last pass communicates, so ranks may hold different numbers of micro-batches.
        with nullcontext() if last else getattr(self.wrapped, "no_sync", nullcontext)():
            yield lambda batch: self.run(lambda _: self.wrapped(batch))


class DDPStrategy(Strategy):
    name = "ddp"

    def wrap(self, model: ModelSpec, optimizer: OptimizerConfig) -> TrainingEngine:
        self.world.require_process_group()
        # Syncing buffers in the forward pass would make it a collective. torch 2.13 renamed the switch.
        renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
        options: dict[str, Any] = {"forward_sync_buffers" if renamed else "broadcast_buffers": False}
        module = self.build(model)
        wrapped = DistributedDataParallel(
            module, gradient_as_bucket_view=True, find_unused_parameters=model.may_skip_parameters, **options
        )
        return DDPEngine(module, self.compute, optimizer, wrapped)
