"""Each token's entropy and its KL from a teacher, with their gradients, without ever holding all logits."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from coati.models.heads import LogitTransform, RawLogits, target_columns, tile_width

# Sizes of one family pad their embeddings differently. An id that only the student has, or that the teacher may not
# draw, gets this log-probability, which is finite, and low enough to teach the student not to write it.
ABSENT = -20.0


@dataclass(frozen=True, eq=False)
class TeacherDistribution:
    """What a teacher would write at N positions. It is kept as hidden states, and made again a tile at a time."""

    hidden: Tensor  # [N, H], in the run's precision
    weight: Tensor  # [V, H]: its output layer
    bias: Tensor | None
    transform: LogitTransform  # with the temperature and the banned tokens

    def log_probs(self, start: int, count: int) -> Tensor:
        """Of the ids from `start` on: [N, count], fp32."""
        known = self._logits(slice(start, start + count)).sub_(self._total)
        known.nan_to_num_(nan=torch.nan, neginf=ABSENT)
        return torch.nn.functional.pad(known, (0, count - known.shape[1]), value=ABSENT)

    def log_probs_of(self, tokens: Tensor) -> Tensor:
        """Of one token at each position: [N] -> [N]."""
        known = tokens.clamp(max=len(self.weight) - 1)
        logits = (self.hidden.float() * self.weight[known].float()).sum(1)
        logits = self.transform.in_place(logits if self.bias is None else logits + self.bias[known])[0]
        can_draw = (known == tokens) & torch.isin(tokens, tokens.new_tensor(self.transform.banned), invert=True)
        return torch.where(can_draw, logits - self._total[:, 0], ABSENT)

    @cached_property
    def _total(self) -> Tensor:
        """The log-sum-exp of all logits: [N, 1]."""
        width = tile_width(len(self.hidden), self.hidden.device)
        tiles = (slice(start, start + width) for start in range(0, len(self.weight), width))
        return torch.stack([self._logits(tile).logsumexp(1) for tile in tiles], 1).logsumexp(1, keepdim=True)

    @cached_property
    def _raw(self) -> RawLogits:
        return RawLogits(self.hidden, self.weight, self.bias, self.transform.banned)

    def _logits(self, tile: slice) -> Tensor:
        return self.transform.in_place(self._raw[tile])[0]


def with_entropy(logits: Tensor, targets: Tensor, teacher: TeacherDistribution | None) -> Tensor:
    """Whole logits [N, V] and targets [N] -> the targets' log-probabilities and the entropies, [N, 2].

    With a `teacher`, a third column has the KL from it.
    """
    log_probs = logits.log_softmax(1).clamp(min=-1e30)
    terms = [-log_probs, *([log_probs - teacher.log_probs(0, logits.shape[1])] if teacher else [])]
    means = [(log_probs.exp() * term).sum(1, keepdim=True) for term in terms]
    return torch.cat([log_probs.gather(1, targets[:, None]), *means], 1)


class TiledWithEntropy(torch.autograd.Function):
    """The same from hidden states [N, H] and the head's weights. The backward pass makes each tile again."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        transform: LogitTransform,
        teacher: TeacherDistribution | None,
    ) -> Tensor:
        picked, totals, means, taught = hidden.new_zeros(len(hidden), 1, dtype=torch.float32), [], [], []
        for tile, logits, _ in _tiles(hidden, weight, bias, transform):
            columns, inside = target_columns(targets, tile.start, logits.shape[1])
            picked = torch.where(inside, logits.gather(1, columns), picked)
            totals.append(logits.logsumexp(1))
            shares = logits.softmax(1)
            means.append((shares * logits).sum(1))
            if teacher:
                taught.append((shares * teacher.log_probs(tile.start, logits.shape[1])).sum(1))
        tile_totals = torch.stack(totals, 1)
        total, tile_shares = tile_totals.logsumexp(1, keepdim=True), tile_totals.softmax(1)
        entropy = (tile_shares * (total - torch.stack(means, 1))).sum(1, keepdim=True)
        kl = [-entropy - (tile_shares * torch.stack(taught, 1)).sum(1, keepdim=True)] if teacher else []
        ctx.transform, ctx.teacher = transform, teacher
        ctx.save_for_backward(hidden, weight, bias, targets, total, entropy, *kl)
        return torch.cat([picked - total, entropy, *kl], 1)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        with torch._C.DisableTorchFunctionSubclass():  # or Gemini would take each tile for a use of its own
            saved: list[Any] = [tensor if tensor is None else tensor.detach() for tensor in ctx.saved_tensors]
        hidden, weight, bias, targets, total, entropy, *kl = saved
        of_log_prob, of_entropy, *of_kl = (gradients[0] * ctx.transform.steepest).split(1, dim=1)
        to_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        to_weight = hidden.new_empty(weight.shape, dtype=weight.dtype) if ctx.needs_input_grad[1] else None
        to_bias = hidden.new_empty(len(weight), dtype=torch.float32) if ctx.needs_input_grad[2] else None
        for tile, logits, slope in _tiles(hidden, weight, bias, ctx.transform):
            # d log p(target) / d logits = one_hot(target) - p, d entropy / d logits = -p (log p + entropy),
            # and d KL / d logits = p (log p - log q - KL)
            log_probs = logits - total
            factors = of_log_prob + of_entropy * (log_probs + entropy)
            if ctx.teacher:
                factors -= of_kl[0] * (log_probs - ctx.teacher.log_probs(tile.start, logits.shape[1]) - kl[0])
            to_logits = -log_probs.exp() * factors
            columns, inside = target_columns(targets, tile.start, logits.shape[1])
            to_logits.scatter_add_(1, columns, of_log_prob * inside)
            to_logits = (to_logits if slope is None else to_logits * slope).to(hidden.dtype)
            to_hidden += to_logits @ weight[tile].to(hidden.dtype)
            if to_weight is not None:
                to_weight[tile] = to_logits.T @ hidden
            if to_bias is not None:
                to_bias[tile] = to_logits.sum(0, dtype=torch.float32)
        return to_hidden, to_weight, to_bias, None, None, None


def _tiles(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, transform: LogitTransform
) -> Iterator[tuple[slice, Tensor, Tensor | None]]:
    """Each part of the vocabulary, with its logits [N, tile] and, under a cap, their slopes."""
    width = tile_width(4 * len(hidden), hidden.device)  # about four tensors of a tile's size live at once
    raw = RawLogits(hidden, weight, bias, transform.banned)
    for start in range(0, len(weight), width):
        tile = slice(start, start + width)
        logits, slope = transform.in_place(raw[tile])
        yield tile, logits.clamp_(min=-1e30), slope
