"""Losses for each pair, or each labelled answer. The caller sums them and divides by the global count."""

import torch
from torch import Tensor
from torch.nn.functional import softplus


def pairwise_loss(chosen: Tensor, rejected: Tensor) -> Tensor:
    """-log sigmoid(chosen - rejected), finite at any margin. Scores [B] -> [B], fp32."""
    return softplus(rejected.float() - chosen.float())


def dpo_loss(chosen: Tensor, rejected: Tensor, beta: float, label_smoothing: float) -> Tensor:
    """Log-ratios to the reference [B] -> [B]. `label_smoothing` is the chance that a label is wrong."""
    right, wrong = pairwise_loss(beta * chosen, beta * rejected), pairwise_loss(beta * rejected, beta * chosen)
    return (1 - label_smoothing) * right + label_smoothing * wrong


def ipo_loss(chosen: Tensor, rejected: Tensor, beta: float) -> Tensor:
    """Log-ratios to the reference [B] -> [B]. It wants a margin of 1 / (2 beta), and no more."""
    return (chosen - rejected - 1 / (2 * beta)).square().float()


def simpo_loss(chosen: Tensor, rejected: Tensor, beta: float, gamma: float, label_smoothing: float) -> Tensor:
    """Mean log-probs of a token [B] -> [B]. `gamma` is the margin that the rewards should have (Meng et al., 2024)."""
    return dpo_loss(chosen - gamma / beta, rejected, beta, label_smoothing)


def orpo_loss(chosen: Tensor, rejected: Tensor, beta: float) -> Tensor:
    """Mean log-probs of a token [B] -> [B]: SFT on the chosen answer, plus the odds ratio (Hong et al., 2024)."""
    return -chosen.float() + beta * pairwise_loss(_log_odds(chosen), _log_odds(rejected))


def kto_loss(log_ratios: Tensor, desirable: Tensor, reference_point: float, beta: float) -> Tensor:
    """Log-ratios to the reference [B] and their labels [B] -> [B] (Ethayarajh et al., 2024)."""
    gains = beta * (log_ratios - reference_point)
    return torch.where(desirable, -gains, gains).sigmoid().float()


def _log_odds(log_probs: Tensor) -> Tensor:
    """log(p / (1 - p)), finite where p has been rounded to 1."""
    return log_probs - (-log_probs.clamp(max=-1e-8).expm1()).log()
