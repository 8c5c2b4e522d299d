"""What a reward is, and how several add up."""

import math
from asyncio import Semaphore
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

from coati.data import Conversation, Turn
from coati.distributed.workers import Pending
from coati.distributed.world import World
from coati.errors import UserError
from coati.trajectory import Trajectory


class RewardError(UserError):
    """A reward function or server failed while it scored. The run had begun, so it ends as a failure."""

    exit_status = 1


@dataclass
class RewardContext:
    """The state that a run shares with its reward functions: its progress, and what they have logged."""

    world: World
    has_environments: bool = False  # if so, functions get the argument `environments`, as in TRL
    step: int = 0  # finished episodes
    total_steps: int = 0
    epoch: float = 0.0  # passes over the prompts so far
    metrics: dict[str, list[float]] = field(default_factory=dict)  # from `log_metric`, on this rank
    extras: dict[str, list[Any]] = field(default_factory=dict)  # from `log_extra`: a value for each trajectory
    imported: dict[str, ModuleType] = field(default_factory=dict)  # the user's files, so that each runs only once
    resources: ExitStack = field(default_factory=ExitStack)  # closed when the run ends

    seed: int = 0  # of the batch that is being written or scored
    group_size: int = 1  # in that batch, where a trajectory's group is its `index // group_size`
    counts: Counter[str] = field(default_factory=Counter)  # metrics that are totals over all ranks, such as tokens
    judge_slots: dict[tuple[str, int], Semaphore] = field(default_factory=dict)  # tasks share a URL's limit
    defers_judges: bool = False  # if so, a judge gives 0, and the caller adds its scores later


@dataclass(frozen=True)
class Score:
    """The reward of one trajectory. A `total` that is not finite leaves the trajectory out of training."""

    total: float
    parts: dict[str, float] = field(default_factory=dict)  # in a sum, each reward by its name, before its weight
    has_opinion: bool = True  # False if the reward gave None, which a sum skips

    @staticmethod
    def of(value: float | None) -> "Score":
        return Score(math.nan, has_opinion=False) if value is None else Score(value)


class Reward:
    """A reward gives a number to each trajectory. A subclass defines `__call__`."""

    def __call__(self, trajectories: Sequence[Trajectory]) -> Sequence[float | None]:
        """Score this rank's trajectories. None stands for no opinion. All ranks call this together."""
        raise NotImplementedError(f"{type(self).__name__} has no __call__ method")

    def start_scores(self, trajectories: Sequence[Trajectory]) -> Pending[list[Score]]:
        """Begin to score, and return a function that waits for the scores. coati calls a reward in no other way.

        A reward that can work while the trainer does something else overrides this, and needs no `__call__`.
        """
        return lambda: [Score.of(value) for value in self(trajectories)]

    @property
    def starts_early(self) -> bool:
        """Whether the sampler is to call `start_group`."""
        return False

    def start_group(self, group: Sequence[Trajectory]) -> None:
        """Begin work on a prompt's finished trajectories, while others are still being decoded. It must not wait.

        Only a group that lies on one rank comes here, and `start_scores` later gets it again with all the others.
        """


class WeightedSum(Reward):
    """The sum of several named rewards. As in TRL, one that gives None adds nothing. If all do, the sum is NaN."""

    def __init__(self, rewards: Mapping[str, Reward], weights: Sequence[float]) -> None:
        self.rewards, self.weights = rewards, weights

    def start_scores(self, trajectories: Sequence[Trajectory]) -> Pending[list[Score]]:
        started = [reward.start_scores(trajectories) for reward in self.rewards.values()]
        return lambda: [self._sum(scores) for scores in zip(*(pending() for pending in started), strict=True)]

    @property
    def starts_early(self) -> bool:
        return any(reward.starts_early for reward in self.rewards.values())

    def start_group(self, group: Sequence[Trajectory]) -> None:
        for reward in self.rewards.values():
            reward.start_group(group)

    def _sum(self, scores: Sequence[Score]) -> Score:
        weighted = zip(self.weights, scores, strict=True)
        terms = [weight * score.total for weight, score in weighted if weight and score.has_opinion]
        parts = {name: score.total for name, score in zip(self.rewards, scores, strict=True)}
        return Score(sum(terms) if terms else math.nan, parts)


def terms_of(reward: Reward | None) -> list[tuple[str, Reward, float]]:
    """The rewards that add up to this one, each with its name and weight. A lone reward has an empty name."""
    if isinstance(reward, WeightedSum):
        return list(zip(reward.rewards, reward.rewards.values(), reward.weights, strict=True))
    return [("", reward, 1.0)] if reward else []


def conversation_of(trajectory: Trajectory) -> Conversation:
    """Join the prompt, as the policy saw it, and all the messages that followed."""
    first, *later = trajectory.messages or [{"role": "assistant", "content": trajectory.text}]
    answered = trajectory.source.seen.answered(first)
    return answered.with_turns(*answered.turns, *map(Turn.of, later))
