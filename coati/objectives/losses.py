"""Losses for each token of a reply. The caller sums them and divides by the global count."""

import torch
from torch import Tensor


def policy_loss(log_probs: Tensor, old_log_probs: Tensor, advantages: Tensor, clip: float) -> tuple[Tensor, Tensor]:
    """PPO's clipped surrogate. All [N] -> the loss [N], and where the clip took effect [N]."""
    ratio = (log_probs - old_log_probs).exp()
    free, clipped = -advantages * ratio, -advantages * ratio.clamp(1 - clip, 1 + clip)
    return torch.maximum(free, clipped), clipped > free


def value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float) -> Tensor:
    """Half the squared error, with no credit for moving further than `clip` from `old_values`. All [N] -> [N]."""
    clipped = values.clamp(old_values - clip, old_values + clip)
    return 0.5 * torch.maximum((values - returns).square(), (clipped - returns).square())


def kl_loss(log_probs: Tensor, reference_log_probs: Tensor) -> Tensor:
    """An estimate of the KL from the reference that is never negative: r - log r - 1, for r = reference / policy."""
    log_ratio = reference_log_probs - log_probs
    return log_ratio.expm1() - log_ratio
