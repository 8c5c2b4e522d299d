"""The two things that PPO carries from one episode to the next, besides weights."""

from dataclasses import dataclass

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
            scores = (scores - self.mean) / ((self.squared_error / self.count) ** 0.5 + 1e-8)
        scores = scores * self.scale
        if self.clip is not None:
            scores = scores.clamp(-self.clip, self.clip)
        return torch.where(ended, scores, scores - self.missing_eos_penalty)

    def _observe(self, scores: Tensor) -> None:
        from_old_mean = scores - self.mean
        self.count += len(scores)
        self.mean += from_old_mean.sum().item() / self.count
        self.squared_error += (from_old_mean * (scores - self.mean)).sum().item()
