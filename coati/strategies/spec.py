"""What a strategy is given: how to build a model, and how to optimize it."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from torch import nn


@dataclass(frozen=True)
class ModelSpec:
    """`build` gives the same fp32 weights on every call and every rank.

    The module maps a `TokenBatch` to one number per trained token, and sets `pads` if its forward pads the batch.
    """

    build: Callable[[], nn.Module]
    may_skip_parameters: bool = False  # a forward might leave some trainable parameter without a gradient


@dataclass(frozen=True)
class OptimizerConfig:
    """AdamW and its schedule. Strategies build the optimizer, because some engines replace the parameters."""

    lr: float
    total_steps: int
    schedule: str = "constant"
    warmup_steps: int = 0
    weight_decay: float = 0.0
    max_grad_norm: float = 1.0
    # Some gradients are zero but for rounding (a key's bias). Adam's usual 1e-8 would blow that noise up into steps.
    eps: float = 1e-6

    def lr_at(self, step: int) -> float:
        """The rate of the step that follows `step` finished ones. No step has rate 0."""
        if step < self.warmup_steps:
            return self.lr * (step + 1) / self.warmup_steps
        done = min(1.0, (step - self.warmup_steps) / max(1, self.total_steps - self.warmup_steps))
        factors = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
        return self.lr * factors[self.schedule]
