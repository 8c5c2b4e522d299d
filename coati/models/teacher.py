"""A teacher's distribution over the vocabulary, kept as its hidden states and made again a tile at a time."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from coati.models.heads import LogitTransform, RawLogits, tile_width

# Sizes of one family pad their embeddings differently. An id that only the student has gets this log-probability,
# which is finite, and low enough to teach the student not to write it.
ABSENT = -20.0


@dataclass(frozen=True, eq=False)
class TeacherDistribution:
    """What a teacher would write at N positions."""

    hidden: Tensor  # [N, H], in the run's precision
    weight: Tensor  # [V, H]: its output layer
    bias: Tensor | None
    transform: LogitTransform  # with the temperature

    def log_probs(self, start: int, count: int) -> Tensor:
        """Of the ids from `start` on: [N, count], fp32."""
        known = self._logits(slice(start, start + count)).sub_(self._total)
        return torch.nn.functional.pad(known.clamp_(min=-1e30), (0, count - known.shape[1]), value=ABSENT)

    def log_probs_of(self, tokens: Tensor) -> Tensor:
        """Of one token at each position: [N] -> [N]."""
        known = tokens.clamp(max=len(self.weight) - 1)
        logits = (self.hidden.float() * self.weight[known].float()).sum(1)
        logits = self.transform.in_place(logits if self.bias is None else logits + self.bias[known])[0]
        return torch.where(known == tokens, logits - self._total[:, 0], ABSENT)

    @cached_property
    def _total(self) -> Tensor:
        """The log-sum-exp of all logits: [N, 1]."""
        width = tile_width(len(self.hidden), self.hidden.device)
        tiles = (slice(start, start + width) for start in range(0, len(self.weight), width))
        return torch.stack([self._logits(tile).logsumexp(1) for tile in tiles], 1).logsumexp(1, keepdim=True)

    @cached_property
    def _raw(self) -> RawLogits:
        return RawLogits(self.hidden, self.weight, self.bias)

    def _logits(self, tile: slice) -> Tensor:
        return self.transform.in_place(self._raw[tile])[0]
