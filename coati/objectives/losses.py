"""Losses for each token or pair. The caller sums them and divides by the global count."""

import torch
from torch import Tensor
from torch.nn.functional import softplus


def pairwise_loss(chosen: Tensor, rejected: Tensor) -> Tensor:
    """-log sigmoid(chosen - rejected), finite at any margin. Scores [B] -> [B], fp32."""
    return softplus(rejected.float() - chosen.float())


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


def dpo_loss(chosen: Tensor, rejected: Tensor, beta: float, label_smoothing: float) -> Tensor:
    """Log-ratios to the reference [B] -> [B]. `label_smoothing` is the chance that a label is wrong."""
    right, wrong = pairwise_loss(beta * chosen, beta * rejected), pairwise_loss(beta * rejected, beta * chosen)
    return (1 - label_smoothing) * right + label_smoothing * wrong


def ipo_loss(chosen: Tensor, rejected: Tensor, beta: float) -> Tensor:
    """Log-ratios to the reference [B] -> [B]. It wants a margin of 1 / (2 beta), and no more."""
    return (chosen - rejected - 1 / (2 * beta)).square().float()
