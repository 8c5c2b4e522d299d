"""Plain torch, with whole fp32 weights under autocast: in one process, or on every rank of DistributedDataParallel."""

import inspect
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from coati.batch import Row, TokenBatch
from coati.strategies.base import Strategy
from coati.strategies.compute import Compute
from coati.strategies.precision import squared_norm
from coati.strategies.spec import ModelSpec, OptimizerConfig
from coati.strategies.training import TrainingEngine, set_lr


class NaiveEngine(TrainingEngine):
    """Whole weights and a whole optimizer. With --offload, that works on twins of the weights in host memory."""

    def __init__(self, module: nn.Module, compute: Compute, config: OptimizerConfig) -> None:
        super().__init__(module, compute, config)
        self.twins = {w: w.detach().to("cpu", copy=True) for w in self.trainable.values()} if compute.offload else {}
        self.optimizer = self.adamw(list(self.twins.values()))

    def backward(self, loss: Tensor) -> None:
        loss.backward()

    @torch.no_grad()
    def update(self, lr: float) -> float:
        gradients = [weight.grad for weight in self.trainable.values() if weight.grad is not None]
        norm = self.gradient_norm(gradients)
        if math.isfinite(norm):
            if (divisor := self.divisor(norm)) != 1:
                torch._foreach_div_(gradients, divisor)
            for weight, twin in self.twins.items():
                twin.grad = None if weight.grad is None else weight.grad.cpu()
            set_lr(self.optimizer, lr)
            self.optimizer.step()
            for weight, twin in self.twins.items():
                weight.copy_(twin)
        self.optimizer.zero_grad()
        self.module.zero_grad()
        return norm

    def gradient_norm(self, gradients: list[Tensor]) -> float:
        return squared_norm(gradients) ** 0.5

    def named_weights(self) -> Iterator[tuple[str, Tensor]]:
        return ((name, weight.detach()) for name, weight in self.trainable.items())


class NaiveStrategy(Strategy):
    name = "naive"

    def wrap(self, model: ModelSpec, optimizer: OptimizerConfig) -> TrainingEngine:
        return NaiveEngine(self.build(model), self.compute, optimizer)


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
