from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from coati.batch import Row
from coati.strategies import Handle, StepStats
from coati.trainer.callbacks import Callback
from coati.trainer.stages import stage

MOST_SKIPS_IN_A_ROW = 10


@dataclass(frozen=True)
class Stop:
    reason: str
    failed: bool = False


@dataclass
class Report:
    """What a step (in RL, an episode) or an evaluation gives."""

    metrics: dict[str, float] = field(default_factory=dict)
    samples: list[dict[str, Any]] = field(default_factory=list)
    held_out_samples: list[dict[str, Any]] = field(default_factory=list)


class Trainer(ABC):
    """Every rank runs the same steps and sees the same metrics, so all stop together."""

    def __init__(self, engines: dict[str, Handle], total_steps: int, eval_every: int | None) -> None:
        self.engines = engines  # the first is the model that the run is for
        self.world = next(iter(engines.values())).world
        self.total_steps = total_steps
        self.eval_every = eval_every or total_steps
        self.callbacks: Sequence[Callback] = ()
        self.step = 0  # finished ones
        self.stop: Stop | None = None
        self._updates = self._skips_in_a_row = 0

    @property
    def done(self) -> bool:
        return self.stop is not None or self.step >= self.total_steps

    def begin(self) -> None:  # noqa: B027
        """Work that needs the starting weights. A resumed run does it after `restore`, and before it loads its own."""

    def advance(self) -> Report:
        return self.conclude(self.train_step(self.step + 1))

    def conclude(self, report: Report) -> Report:
        """Count a step, decide whether to stop, and evaluate if that is due."""
        self.step += 1
        if self._skips_in_a_row >= (MOST_SKIPS_IN_A_ROW if self._updates or not self.done else 1):
            reason = f"{self._skips_in_a_row} steps in a row had a non-finite reward, loss or gradient"
            self.stop = Stop(f"{reason}. Check the reward, lower --lr or try --precision fp32.", failed=True)
        if self.done or self.step % self.eval_every == 0:
            with stage("evaluate"):
                held_out = self.evaluate()
            report.metrics |= {f"eval/{key}": value for key, value in held_out.metrics.items()}
            report.held_out_samples = held_out.samples
        return report

    def count(self, *steps: StepStats) -> None:
        """Note one round of optimizer steps. A round with none in it counts as skipped."""
        skipped = not steps or any(step.skipped for step in steps)
        self._updates += not skipped
        self._skips_in_a_row = self._skips_in_a_row + 1 if skipped else 0

    def state(self) -> dict[str, Any]:
        """All that a checkpoint needs besides the engines, as JSON. The position in the data follows from the step."""
        return {"step": self.step, "updates": self._updates, "skips_in_a_row": self._skips_in_a_row}

    def restore(self, state: Mapping[str, Any]) -> None:
        self.step, self._updates, self._skips_in_a_row = state["step"], state["updates"], state["skips_in_a_row"]

    @property
    @abstractmethod
    def training_data(self) -> Sequence[Sequence[Any]]:
        """The encoded rows, which a resumed run must find unchanged."""

    @abstractmethod
    def train_step(self, step: int) -> Report:
        """`step` counts from 1."""

    @abstractmethod
    def evaluate(self) -> Report:
        """On the held-out rows, if there are any."""


def trained_tokens(rows: Sequence[Row]) -> int:
    return sum(len(row.trained) for row in rows)
