"""Losses for each token of a reply, and the weights by which they add up."""

from collections.abc import Sequence

import torch
from torch import Tensor


def token_ratios(log_probs: Tensor, old_log_probs: Tensor, lengths: Sequence[int]) -> Tensor:
    """Each token's probability over what it was. [N] -> [N]."""
    return (log_probs - old_log_probs).exp()


def reply_ratios(log_probs: Tensor, old_log_probs: Tensor, lengths: Sequence[int]) -> Tensor:
    """GSPO (Zheng et al., 2025): each token gets the geometric mean of its reply's ratios. [N] -> [N].

    Its gradient goes to that token alone (GSPO-token), so that advantages may differ within a reply.
    """
    replies = (log_probs - old_log_probs).detach().split(list(lengths))
    means = torch.cat([reply.mean().expand_as(reply) for reply in replies])
    return (means + (log_probs - log_probs.detach())).exp()


def clipped_loss(ratios: Tensor, advantages: Tensor, low: float, high: float) -> tuple[Tensor, Tensor]:
    """PPO's clipped surrogate. All [N] -> the loss [N], and where the clip took effect [N]."""
    free, clipped = -advantages * ratios, -advantages * ratios.clamp(1 - low, 1 + high)
    return torch.maximum(free, clipped), clipped > free


def cispo_loss(ratios: Tensor, advantages: Tensor, log_probs: Tensor, cap: float) -> tuple[Tensor, Tensor]:
    """CISPO (MiniMax, 2025): no token loses its gradient. All [N] -> the loss [N], and where the cap held [N]."""
    return -ratios.detach().clamp(max=cap) * advantages * log_probs, ratios > cap


def kl_loss(log_probs: Tensor, reference_log_probs: Tensor) -> Tensor:
    """An estimate of the KL from the reference that is never negative: r - log r - 1, for r = reference / policy."""
    log_ratio = reference_log_probs - log_probs
    return log_ratio.expm1() - log_ratio


def value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float) -> Tensor:
    """Half the squared error, with no credit for moving further than `clip` from `old_values`. All [N] -> [N]."""
    clipped = values.clamp(old_values - clip, old_values + clip)
    return 0.5 * torch.maximum((values - returns).square(), (clipped - returns).square())


def loss_weights(lengths: Sequence[int], weighting: str, max_length: int) -> list[float]:
    """The number of trained tokens in each reply of an optimizer step -> the weight of each of those tokens."""
    divisors = {
        "token": [sum(lengths)] * len(lengths),
        "reply": [len(lengths) * length for length in lengths],
        "constant": [len(lengths) * max_length] * len(lengths),
    }
    return [1 / divisor if length else 0.0 for length, divisor in zip(lengths, divisors[weighting], strict=True)]


def sampler_weights(gaps: Tensor, correction: str, cap: float) -> Tensor:
    """One reply's log-probs less those of the sampler that drew it [L] -> importance weights [L]."""
    level, action = correction.split("_")
    weights = (gaps.sum().expand_as(gaps) if level == "reply" else gaps).exp()
    return weights.masked_fill(weights > cap, cap if action == "truncate" else 0.0)


RATIOS = {"token": token_ratios, "reply": reply_ratios}
