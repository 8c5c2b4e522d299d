"""From rewards to advantages, token by token."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence


def token_rewards(score: float, log_probs: Tensor, reference_log_probs: Tensor, kl_coef: float) -> Tensor:
    """The KL penalty on each token of one reply, plus its score on the last. [L] -> [L]."""
    rewards = -kl_coef * (log_probs - reference_log_probs)
    rewards[-1:] += score
    return rewards


def gae(rewards: Sequence[Tensor], values: Sequence[Tensor], gamma: float, lam: float) -> list[Tensor]:
    """Generalized advantage estimates for replies of any lengths, each [L]. The value after a reply's end is 0."""
    reward, value = pad_sequence(list(rewards), batch_first=True), pad_sequence(list(values), batch_first=True)
    advantage = reward - value
    advantage[:, :-1] += gamma * value[:, 1:]
    for position in reversed(range(advantage.shape[1] - 1)):
        advantage[:, position] += gamma * lam * advantage[:, position + 1]
    return [row[: len(reply)] for row, reply in zip(advantage, rewards, strict=True)]


def whiten(rows: Sequence[Tensor]) -> list[Tensor]:
    """Shift and scale all the rows together to mean 0 and variance 1."""
    variance, mean = torch.var_mean(torch.cat(list(rows)), correction=0)
    return [(row - mean) * torch.rsqrt(variance + 1e-8) for row in rows]


def group_advantages(groups: Sequence[Tensor], leave_one_out: bool, scale: str) -> list[Tensor]:
    """The scores of each prompt, each [G] -> each less the mean of all, or of the others. Ties give exactly 0.

    They are then divided by the deviation of the scores in the `group` or in the whole `batch`, or by `none`.
    """
    everything, advantages = torch.cat(list(groups)), []
    for scores in groups:
        offsets = scores - scores[0]
        if offsets.any():
            spread = {"group": offsets, "batch": everything}.get(scale)
            offsets = (offsets - offsets.mean()) * (len(scores) / (len(scores) - 1) if leave_one_out else 1)
            offsets = offsets if spread is None else offsets / (spread.std() + 1e-4)
        advantages.append(offsets)
    return advantages
