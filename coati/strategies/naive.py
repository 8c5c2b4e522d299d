"""One process, plain torch: fp32 weights under autocast."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from coati.spec import ModelSpec, OptimizerConfig
from coati.strategies.base import Strategy
from coati.strategies.engine import Compute, TrainingEngine
from coati.strategies.precision import squared_norm


class NaiveEngine(TrainingEngine):
    def __init__(self, module: nn.Module, compute: Compute, config: OptimizerConfig) -> None:
        super().__init__(module, compute, config)
        self.optimizer = self.adamw()

    def _gradients(self) -> list[Tensor]:
        return [weight.grad for weight in self.trainable.values() if weight.grad is not None]

    def backward(self, loss: Tensor) -> None:
        loss.backward()

    def gradient_norm(self) -> float:
        return squared_norm(self._gradients()).sqrt().item()

    def update(self, lr: float, divisor: float) -> None:
        if divisor != 1:
            torch._foreach_div_(self._gradients(), divisor)
        for group in self.optimizer.param_groups:
            group["lr"] = lr
        self.optimizer.step()

    def zero_grad(self) -> None:
        self.optimizer.zero_grad()

    def named_weights(self) -> Iterator[tuple[str, Tensor]]:
        return ((name, weight.detach()) for name, weight in self.trainable.items())


class NaiveStrategy(Strategy):
    name = "naive"

    def wrap(self, module: nn.Module, model: ModelSpec, optimizer: OptimizerConfig) -> TrainingEngine:
        return NaiveEngine(module, self.compute, optimizer)
