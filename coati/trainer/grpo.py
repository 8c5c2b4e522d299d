"""GRPO: no critic. A reply's advantage is how it compares with the other replies to its prompt."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from coati.config import GRPOConfig
from coati.errors import UserError
from coati.objectives.advantages import group_advantages
from coati.trainer.rl import RLTrainer, actor_metrics
from coati.trainer.stages import Stopwatch
from coati.trajectory import Trajectory


class GRPOTrainer(RLTrainer):
    """Group relative policy optimization (Shao et al., 2024). The KL term is part of the loss."""

    command, config_class = "grpo", GRPOConfig

    def update(self, trajectories: list[Trajectory], watch: Stopwatch) -> dict[str, float]:
        steps = []
        with watch("update"):
            self.set_advantages(trajectories)
            for minibatch in self.minibatches(trajectories):
                steps.append(self.update_actor(minibatch, self.kl.coef))
                self.count(steps[-1])
        tied = [len({trajectory.score for trajectory in group}) == 1 for group in self.groups(trajectories)]
        return actor_metrics(steps) | {"tied_groups": sum(tied) / len(tied)}

    def advantages(self, trajectories: Sequence[Trajectory]) -> list[Tensor]:
        """Every token of a reply gets the reply's standing in its group."""
        advantages = []
        for group in self.groups(trajectories):
            scores = torch.tensor([trajectory.score for trajectory in group], dtype=torch.float64)
            standings = group_advantages(scores, self.config.advantage == "leave_one_out")
            advantages += [standing.repeat(own.length) for own, standing in zip(group, standings, strict=True)]
        return advantages

    def groups(self, trajectories: Sequence[Trajectory]) -> list[list[Trajectory]]:
        """The trajectories of each prompt, in order. A group lacks those whose reward was not finite."""
        return [list(group) for _, group in groupby(trajectories, lambda own: own.index // self.group_size)]

    @property
    def group_size(self) -> int:
        return self.config.group_size

    def load_data(self) -> Sequence[Sequence[Any]]:
        config = self.config
        if (samples := config.num_collect_steps * config.experience_batch_size * self.run.ranks) % config.group_size:
            problem = f"--group_size {config.group_size} does not divide an episode's {samples} samples"
            raise UserError(f"{problem}. Change it, or --experience_batch_size.")
        return super().load_data()
