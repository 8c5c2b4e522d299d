"""Samples as the optimizer sees them, and the actor's and the critic's loss on a micro-batch of such.

Each tensor of a row is [reply tokens].
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from coati.batch import Row, TokenBatch
from coati.objectives.advantages import gae
from coati.objectives.losses import kl_loss, policy_loss, value_loss
from coati.strategies import Loss
from coati.trainer.experience import Sample


@dataclass(frozen=True, eq=False)
class Experience(Row):
    log_probs: Tensor
    reference_log_probs: Tensor
    advantages: Tensor

    @staticmethod
    def of(sample: Sample, advantages: Tensor, cap: float) -> "Experience":
        """A truncated importance weight on each advantage makes up for a sampler that was not quite this policy."""
        advantages = advantages * torch.tensor(sample.log_gaps).exp().clamp(max=cap)
        log_probs, reference = torch.tensor(sample.reply.log_probs), torch.tensor(sample.reference_log_probs)
        return Experience(sample.row.tokens, sample.row.trained, log_probs, reference, advantages)


@dataclass(frozen=True)
class ActorLoss:
    """(1 - c) * (policy + kl_coef * KL) + c * ptx, each a mean over its own tokens on all ranks."""

    tokens: int
    clip: float
    kl_coef: float
    ptx_tokens: int
    ptx_coef: float

    def __call__(self, log_probs: Tensor, batch: TokenBatch[Any]) -> Loss:
        if not isinstance(batch.rows[0], Experience):
            ptx = -log_probs.sum() / self.ptx_tokens
            return Loss(self.ptx_coef * ptx, {"ptx_loss": ptx})
        old = _joined(batch, "log_probs")
        losses, clipped = policy_loss(log_probs, old, _joined(batch, "advantages"), self.clip)
        loss = losses.sum() / self.tokens
        sums = {"policy_loss": loss, "clip_fraction": clipped.sum() / self.tokens}
        if self.kl_coef:
            sums["kl_loss"] = kl_loss(log_probs, _joined(batch, "reference_log_probs")).sum() / self.tokens
            loss = loss + self.kl_coef * sums["kl_loss"]
        return Loss((1 - self.ptx_coef) * loss, sums, peaks={"ratio_error": (log_probs - old).expm1().abs().max()})


@dataclass(frozen=True, eq=False)
class Valued(Row):
    values: Tensor
    returns: Tensor


@dataclass(frozen=True)
class CriticLoss:
    tokens: int
    clip: float

    def __call__(self, values: Tensor, batch: TokenBatch[Valued]) -> Loss:
        losses = value_loss(values, _joined(batch, "values"), _joined(batch, "returns"), self.clip)
        return Loss(losses.sum() / self.tokens)


@dataclass(frozen=True, eq=False)
class Rewarded(Row):
    index: int
    rewards: Tensor


@dataclass(frozen=True)
class FirstCriticLoss:
    """The same loss before the critic has moved, when its outputs are the episode's values. It notes them in `seen`."""

    tokens: int
    gamma: float
    lam: float
    seen: dict[int, list[float]]

    def __call__(self, values: Tensor, batch: TokenBatch[Rewarded]) -> Loss:
        old = batch.split(values.detach().cpu())
        self.seen.update((row.index, own.tolist()) for row, own in zip(batch.rows, old, strict=True))
        advantages = torch.cat(gae([row.rewards for row in batch.rows], old, self.gamma, self.lam)).to(batch.device)
        return Loss(0.5 * (values - (values.detach() + advantages)).square().sum() / self.tokens)


def _joined(batch: TokenBatch[Any], name: str) -> Tensor:
    return torch.cat([getattr(row, name) for row in batch.rows]).to(batch.device)
