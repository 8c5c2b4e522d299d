import math
from collections.abc import Mapping, Sequence

from coati.distributed.workers import Pending
from coati.rewards.base import Reward, Score
from coati.trajectory import Trajectory


class WeightedSum(Reward):
    """As in TRL, a reward that gives `None` adds nothing. A sample that none of them judges has no reward."""

    def __init__(self, rewards: Mapping[str, Reward], weights: Sequence[float]) -> None:
        self.rewards = rewards
        self.weights = weights

    def __call__(self, completions: Sequence[Trajectory]) -> list[float]:
        return [score.total for score in self.start_scores(completions)()]

    def start_scores(self, completions: Sequence[Trajectory]) -> Pending[list[Score]]:
        columns = [reward.start(completions) for reward in self.rewards.values()]
        return lambda: [self._score(values) for values in zip(*(column() for column in columns), strict=True)]

    def _score(self, values: Sequence[float | None]) -> Score:
        terms = [w * value for w, value in zip(self.weights, values, strict=True) if w and value is not None]
        parts = {name: math.nan if value is None else value for name, value in zip(self.rewards, values, strict=True)}
        return Score(sum(terms) if terms else math.nan, parts)
