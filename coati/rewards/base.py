import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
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
    """What a run tells its rewards, and what they tell it."""

    world: World
    has_environments: bool = False  # then functions get `environments`, as in TRL
    step: int = 0  # finished episodes
    total_steps: int = 0
    epoch: float = 0.0  # passes over the prompts so far
    metrics: dict[str, list[float]] = field(default_factory=dict)  # on this rank; the run logs the means
    extras: dict[str, list[Any]] = field(default_factory=dict)  # a value for each sample of this rank's last call
    imported: dict[str, ModuleType] = field(default_factory=dict)  # the user's files, each run once


@dataclass(frozen=True)
class Score:
    total: float
    parts: dict[str, float]  # where several rewards add up: each one by name, before its weight


class Reward(ABC):
    """Trajectories in, numbers out."""

    @abstractmethod
    def __call__(self, completions: Sequence[Trajectory]) -> Sequence[float | None]:
        """A raw reward for each of this rank's completions, or None for no opinion. All ranks call this together."""

    def start(self, completions: Sequence[Trajectory]) -> Pending[Sequence[float | None]]:
        """Only async functions, and models on other workers, begin before its result is asked for."""
        return partial(self, completions)

    def start_scores(self, completions: Sequence[Trajectory]) -> Pending[list[Score]]:
        totals = self.start(completions)
        return lambda: [Score(math.nan if total is None else total, {}) for total in totals()]


def conversation_of(trajectory: Trajectory) -> Conversation:
    """The prompt as the policy saw it, and all that followed."""
    first, *later = trajectory.messages or [{"role": "assistant", "content": trajectory.text}]
    answered = trajectory.source.seen.answered(first)
    return answered.with_turns(*answered.turns, *map(Turn.of, later))
