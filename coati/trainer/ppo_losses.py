"""A sample as the optimizer sees it, and the actor's and the critic's loss on a micro-batch of such."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from coati.batch import Row, TokenBatch
from coati.objectives.losses import policy_loss, value_loss
from coati.strategies import Loss


@dataclass(frozen=True, eq=False)
class Experience(Row):
    """Each tensor is [reply tokens]."""

    log_probs: Tensor
    values: Tensor
    advantages: Tensor
    returns: Tensor


@dataclass(frozen=True)
class ActorLoss:
    """(1 - c) * policy + c * ptx, each a mean over its own tokens on all ranks."""

    tokens: int
    clip: float
    ptx_tokens: int = 0
    ptx_coef: float = 0.0

    def __call__(self, log_probs: Tensor, batch: TokenBatch[Any]) -> Loss:
        if not isinstance(batch.rows[0], Experience):
            ptx = -log_probs.sum() / self.ptx_tokens
            return Loss(self.ptx_coef * ptx, {"ptx_loss": ptx})
        old = _joined(batch, "log_probs")
        losses, clipped = policy_loss(log_probs, old, _joined(batch, "advantages"), self.clip)
        policy = losses.sum() / self.tokens
        sums = {"policy_loss": policy, "clip_fraction": clipped.sum() / self.tokens}
        return Loss((1 - self.ptx_coef) * policy, sums, peaks={"ratio_error": (log_probs - old).expm1().abs().max()})


@dataclass(frozen=True)
class CriticLoss:
    tokens: int
    clip: float

    def __call__(self, values: Tensor, batch: TokenBatch[Experience]) -> Loss:
        losses = value_loss(values, _joined(batch, "values"), _joined(batch, "returns"), self.clip)
        return Loss(losses.sum() / self.tokens)


def _joined(batch: TokenBatch[Experience], name: str) -> Tensor:
    return torch.cat([getattr(row, name) for row in batch.rows]).to(batch.device)
