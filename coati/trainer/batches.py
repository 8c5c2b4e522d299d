"""Micro-batches as a loss sees them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from coati.batch import Row, TokenBatch
from coati.errors import UserError
from coati.trajectory import Trajectory


@dataclass(frozen=True)
class PairBatch:
    """B pairs. Each tensor is [B]."""

    chosen_lengths: Tensor  # trained tokens in DPO; all tokens for a reward model
    rejected_lengths: Tensor
    reference_chosen: Tensor | None = None  # DPO, IPO: the starting policy's log-probability of the whole answer
    reference_rejected: Tensor | None = None


@dataclass(frozen=True)
class FeedbackBatch:
    """B answers, each with a thumbs-up or thumbs-down. Each tensor is [B]."""

    desirable: Tensor
    reference: Tensor  # the starting policy's log-probability of the whole answer
    reference_point: float  # KTO's estimate of the KL, over the whole batch of all ranks


@dataclass(frozen=True, eq=False)
class TrajectoryBatch:
    """B whole trajectories, in which the policy wrote N tokens. The tensors are on the model's device."""

    trajectories: Sequence[Trajectory]
    device: torch.device
    metrics: dict[str, Tensor] = field(default_factory=dict)  # sums over these tokens, to be logged as means
    own_log_probs: Tensor | None = None  # [N], where the pass itself gives the old log-probs

    @staticmethod
    def of(batch: TokenBatch[Row], owners: Mapping[Row, Trajectory]) -> "TrajectoryBatch":
        return TrajectoryBatch(list(dict.fromkeys(owners[row] for row in batch.rows)), batch.device)

    @cached_property
    def old_log_probs(self) -> Tensor:
        """The policy's log-probs before the episode's first update [N]."""
        if self.own_log_probs is not None:
            return self.own_log_probs
        return self.join([trajectory.log_probs for trajectory in self.trajectories])

    @cached_property
    def reference_log_probs(self) -> Tensor:
        """The starting policy's log-probs [N]."""
        parts = [part for trajectory in self.trajectories if (part := trajectory.reference_log_probs) is not None]
        if not parts:
            raise UserError("The loss reads reference_log_probs, but the run holds no reference. Set --reference True.")
        return self.join(parts)

    @cached_property
    def advantages(self) -> Tensor:
        """The advantage of each token [N]."""
        return self.join([trajectory.advantages for trajectory in self.trajectories])

    @cached_property
    def lengths(self) -> Tensor:
        """How many tokens the policy wrote in each trajectory [B]."""
        return torch.tensor([trajectory.length for trajectory in self.trajectories], device=self.device)

    def join(self, parts: list[Tensor]) -> Tensor:
        """Join a tensor for each trajectory into one [N]."""
        return torch.cat(parts).to(self.device)

    def split(self, values: Tensor) -> tuple[Tensor, ...]:
        """Split [N] into a tensor for each trajectory."""
        return values.split([trajectory.length for trajectory in self.trajectories])


def owners_of(trajectories: Sequence[Trajectory]) -> dict[Row, Trajectory]:
    return {row: trajectory for trajectory in trajectories for row in trajectory.rows}
