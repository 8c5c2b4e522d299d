import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from coati.data import EncodedPrompt
from coati.workers import Pending


@dataclass(frozen=True)
class Completion:
    source: EncodedPrompt
    text: str
    tokens: list[int]  # in the actor's vocabulary


@dataclass(frozen=True)
class Score:
    total: float
    parts: dict[str, float]  # where several rewards add up: each one by name, before its weight


class Reward(ABC):
    @abstractmethod
    def __call__(self, completions: Sequence[Completion]) -> Sequence[float | None]:
        """A raw reward for each of this rank's completions, or None for no opinion. All ranks call this together."""

    def start(self, completions: Sequence[Completion]) -> Pending[Sequence[float | None]]:
        """Only a model on other workers begins before its result is asked for."""
        return partial(self, completions)

    def start_scores(self, completions: Sequence[Completion]) -> Pending[list[Score]]:
        totals = self.start(completions)
        return lambda: [Score(math.nan if total is None else total, {}) for total in totals()]
