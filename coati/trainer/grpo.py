"""GRPO: no critic. A reply's advantage is how it compares with the other replies to its prompt."""

import logging
from collections.abc import Sequence
from statistics import fmean

import torch
from torch import Tensor

from coati.config import GRPOConfig
from coati.config.objectives import GroupOptions
from coati.objectives.advantages import group_advantages, whiten
from coati.seeding import derive
from coati.trainer.base import Report
from coati.trainer.rl import RLTrainer
from coati.trainer.stages import Stopwatch
from coati.trajectory import Trajectory

log = logging.getLogger(__name__)


class GRPOTrainer(RLTrainer):
    """Group relative policy optimization (Shao et al., 2024), and its variants. The KL term is part of the loss."""

    command, config_class = "grpo", GRPOConfig

    def advantages(self, trajectories: Sequence[Trajectory]) -> list[Tensor]:
        """Every token of a reply gets the reply's standing in its group."""
        return standings(self.groups(trajectories), self.config)

    def update(self, trajectories: list[Trajectory], watch: Stopwatch) -> dict[str, float]:
        tied = [len({trajectory.score for trajectory in group}) == 1 for group in self.groups(trajectories)]
        return super().update(trajectories, watch) | {"tied_groups": fmean(tied)}

    def collect(self, episode: int, watch: Stopwatch) -> tuple[list[Trajectory], list[Trajectory]]:
        """Dynamic sampling (Yu et al., 2025): a group with equal rewards gives its place to a new prompt's."""
        if not self.config.dynamic_sampling:
            return super().collect(episode, watch)
        size, prompts, seed = self.group_size, self.prompts_of(episode), self.seed_of(episode)
        groups: dict[int, list[Trajectory]] = {}
        sampled, places = [], list(range(len(prompts) // size))
        for resamples in range(self.config.max_resamples + 1):
            if resamples:
                prompts, seed, self.ahead = self.order.replacements(episode, len(places)), derive(seed, "again"), None
            with watch("generate"):
                own = self.collector.generate(prompts, seed, size, self.ahead)
            with watch("score"):
                trajectories = self.score(prompts, own)
            sampled += trajectories
            groups.update(zip(places, self.groups(trajectories), strict=True))
            if not (places := [place for place in places if _is_tied(groups[place])]):
                break
        with watch("generate"):
            self.start_next(episode)  # only now is it known which prompts are next
        kept = [trajectory for group in groups.values() for trajectory in group]
        for index, trajectory in enumerate(kept):
            trajectory.index = index
        return sampled, kept

    def learn(self, sampled: list[Trajectory], watch: Stopwatch, kept: list[Trajectory] | None = None) -> Report:
        report = super().learn(sampled, watch, kept)
        if self.config.dynamic_sampling:
            report.metrics["replaced_groups"] = (len(sampled) - len(kept or sampled)) // self.group_size
        return report

    @property
    def group_size(self) -> int:
        return self.config.group_size

    def before_training(self) -> None:
        config = self.config
        names = dict.fromkeys(["kl_coef", "reference", "clip_range", *config.defaults()])
        log.info("--algorithm %s: %s.", config.algorithm, ", ".join(f"--{n} {getattr(config, n)}" for n in names))


def standings(groups: Sequence[Sequence[Trajectory]], config: GroupOptions) -> list[Tensor]:
    """For each trajectory, how its score compares with its group's, once for each token."""
    scores = [torch.tensor([trajectory.score for trajectory in group], dtype=torch.float64) for group in groups]
    each = torch.cat(group_advantages(scores, config.advantage == "leave_one_out", str(config.advantage_scale)))
    lengths = [trajectory.length for group in groups for trajectory in group]
    advantages = [standing.repeat(length) for standing, length in zip(each, lengths, strict=True)]
    return whiten(advantages) if config.whiten_advantages else advantages


def _is_tied(group: Sequence[Trajectory]) -> bool:
    """By the rewards as they were given: a difference in length alone says nothing of the task."""
    return len({trajectory.reward for trajectory in group if trajectory.is_finite}) < 2
