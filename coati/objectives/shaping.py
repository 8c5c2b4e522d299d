"""From rewards to scores, and the KL coefficient. The two classes carry their state from episode to episode."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, repeat

import torch
from torch import Tensor


@dataclass
class KLController:
    """The KL coefficient: fixed, or steered toward `target` by proportional control."""

    coef: float
    target: float | None
    horizon: int

    def update(self, kl: float, samples: int) -> None:
        if self.target is not None:
            error = min(0.2, max(-0.2, kl / self.target - 1))
            self.coef *= 1 + error * min(1.0, samples / self.horizon)


@dataclass
class RewardShaper:
    """Normalize, scale, clip, then penalize replies that never ended, in that order."""

    normalize: bool
    scale: float
    clip: float | None
    missing_eos_penalty: float
    count: int = 0
    mean: float = 0.0
    squared_error: float = 0.0

    def __call__(self, scores: Tensor, ended: Tensor) -> Tensor:
        """Raw scores [B] and whether each reply ended [B] -> [B], float64."""
        scores = scores.double()
        if self.normalize:
            self._observe(scores)
            scores = (scores - self.mean) / self._deviation
        scores = scores * self.scale
        if self.clip is not None:
            scores = scores.clamp(-self.clip, self.clip)
        return torch.where(ended, scores, scores - self.missing_eos_penalty)

    @property
    def factor(self) -> float:
        """What the last call multiplied differences between rewards by, before clipping."""
        return self.scale / self._deviation if self.normalize else self.scale

    @property
    def _deviation(self) -> float:
        deviation = (self.squared_error / self.count) ** 0.5
        return deviation + 1e-8 if deviation > 1e-8 else 1.0  # rewards that are all equal have no scale yet

    def _observe(self, scores: Tensor) -> None:
        from_old_mean = scores - self.mean
        self.count += len(scores)
        self.mean += from_old_mean.sum().item() / self.count
        self.squared_error += (from_old_mean * (scores - self.mean)).sum().item()


def standardized_sum(rewards: Tensor, weights: Sequence[float]) -> Tensor:
    """K rewards for each of a group's replies [G, K] -> [G]: each standardized in the group, weighed, and summed.

    A reward that is NaN has no opinion, and adds 0. Rewards beyond the `weights` have the weight 1.
    """
    total = rewards.new_zeros(len(rewards))
    for column, weight in zip(rewards.T, chain(weights, repeat(1.0)), strict=False):
        known = column.isfinite()
        if len(column[known].unique()) > 1:
            total[known] += weight * (column[known] - column[known].mean()) / (column[known].std() + 1e-4)
    return total


def length_penalty(length: int, cap: int, share: float) -> float:
    """DAPO's: 0 up to the last `share` of the cap, and from there in a straight line to 1."""
    return min(1.0, max(0.0, 1 - (cap - length) / (share * cap))) if share else 0.0
