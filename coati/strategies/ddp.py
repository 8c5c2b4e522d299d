"""torch's DistributedDataParallel: a whole model and optimizer on every rank."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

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
        wrapped = DistributedDataParallel(
            module,
            broadcast_buffers=False,
            gradient_as_bucket_view=True,
            find_unused_parameters=model.may_skip_parameters,
        )
        return DDPEngine(wrapped, self.compute, optimizer)
