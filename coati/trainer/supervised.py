"""The loop that SFT and the reward model share."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from coati.batch import Row
from coati.config import SupervisedConfig
from coati.seeding import permutation
from coati.strategies import LossFunction, TrainingEngine
from coati.tracking import Tracker
from coati.trainer.base import Trainer

Example = Sequence[Row]  # rows that must go through the model together


@dataclass(frozen=True)
class Batching:
    """Which examples each step trains on. An epoch's last step takes what is left, so none is dropped or repeated."""

    config: SupervisedConfig
    examples: int
    ranks: int

    @property
    def size(self) -> int:
        return self.config.batch_size * self.config.accumulation_steps * self.ranks

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.examples / self.size)

    @property
    def total_steps(self) -> int:
        epochs, steps = self.config.max_epochs, self.config.max_steps
        if epochs is None:
            return steps or self.steps_per_epoch
        return min(epochs * self.steps_per_epoch, steps or epochs * self.steps_per_epoch)

    def indices(self, step: int) -> Sequence[int]:
        epoch, index = divmod(step - 1, self.steps_per_epoch)
        return permutation(self.examples, self.config.seed, "data", epoch)[index * self.size : (index + 1) * self.size]


class SupervisedTrainer(Trainer):
    def __init__(
        self, engine: TrainingEngine, batching: Batching, examples: Sequence[Example], held_out: Sequence[Example]
    ) -> None:
        super().__init__(batching.total_steps, batching.config.eval_every)
        self.engine = engine
        self.batching = batching
        self.examples = examples
        self.held_out = held_out

    @abstractmethod
    def loss_over(self, examples: Sequence[Example]) -> LossFunction:
        """The loss of any part of `examples`, as its share of their mean."""

    def train_step(self, step: int, tracker: Tracker) -> dict[str, float]:
        examples = [self.examples[index] for index in self.batching.indices(step)]
        mine, size = self._mine(examples), self.batching.config.batch_size
        batches = [part for i in range(0, len(mine), size) for part in self.engine.micro_batches(mine[i : i + size])]
        stats = self.engine.step(batches, self.loss_over(examples))
        self.count(stats)
        epoch = step / self.batching.steps_per_epoch
        return {**stats.metrics, "lr": stats.lr, "grad_norm": stats.grad_norm, "epoch": epoch}

    def evaluate(self) -> dict[str, float]:
        if not self.held_out:
            return {}
        return self.engine.evaluate(self.engine.micro_batches(self._mine(self.held_out)), self.loss_over(self.held_out))

    def _mine(self, examples: Sequence[Example]) -> list[Example]:
        return self.engine.world.share(examples, lambda rows: sum(len(row.tokens) for row in rows))
