from abc import ABC, abstractmethod
from dataclasses import dataclass

from coati.strategies import StepStats
from coati.tracking import Tracker

MOST_SKIPS_IN_A_ROW = 10


@dataclass(frozen=True)
class Stop:
    reason: str
    failed: bool = False


class Trainer(ABC):
    """Every rank runs the same loop and sees the same metrics, so all stop together."""

    def __init__(self, total_steps: int, eval_every: int | None) -> None:
        self.total_steps = total_steps
        self.eval_every = eval_every or total_steps
        self.stop: Stop | None = None
        self._updates = self._skips_in_a_row = 0

    def fit(self, tracker: Tracker) -> None:
        for step in range(1, self.total_steps + 1):
            metrics = self.train_step(step, tracker)
            if self._skips_in_a_row >= (MOST_SKIPS_IN_A_ROW if self._updates or step < self.total_steps else 1):
                reason = f"{self._skips_in_a_row} steps in a row had a non-finite reward, loss or gradient"
                self.stop = Stop(f"{reason}. Check the reward, lower --lr or try --precision fp32.", failed=True)
            if self.stop or step == self.total_steps or step % self.eval_every == 0:
                metrics |= {f"eval/{key}": value for key, value in self.evaluate().items()}
            tracker.log(step, metrics)
            if self.stop:
                break

    def count(self, *steps: StepStats) -> None:
        """Note one round of optimizer steps. A round with none in it counts as skipped."""
        skipped = not steps or any(step.skipped for step in steps)
        self._updates += not skipped
        self._skips_in_a_row = self._skips_in_a_row + 1 if skipped else 0

    @abstractmethod
    def train_step(self, step: int, tracker: Tracker) -> dict[str, float]:
        """`step` counts from 1."""

    @abstractmethod
    def evaluate(self) -> dict[str, float]:
        """Metrics on the held-out rows, if there are any."""
