"""The loop that SFT, the reward model and DPO share."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from coati.batch import Row
from coati.config import SupervisedConfig
from coati.seeding import permutation
from coati.strategies import LossFunction, TrainingEngine
from coati.trainer.base import Report, Trainer
from coati.trainer.stages import Stopwatch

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
        super().__init__({"model": engine}, batching.total_steps, batching.config.eval_every)
        self.engine = engine
        self.batching = batching
        self.examples = examples
        self.held_out = held_out

    @abstractmethod
    def loss_over(self, examples: Sequence[Example]) -> LossFunction:
        """The loss of any part of `examples`, as its share of their mean."""

    def example(self, index: int) -> Example:
        return self.examples[index]

    def train_step(self, step: int) -> Report:
        watch, examples = Stopwatch(), [self.example(index) for index in self.batching.indices(step)]
        mine, size = self.engine.share(examples), self.batching.config.batch_size
        batches = [part for i in range(0, len(mine), size) for part in self.engine.micro_batches(mine[i : i + size])]
        with watch("update"):
            stats = self.engine.step(batches, self.loss_over(examples))
        self.count(stats)
        times = watch.metrics(len(examples), sum(len(row.tokens) for rows in examples for row in rows))
        metrics = stats.summary() | {"epoch": step / self.batching.steps_per_epoch} | times
        for callback in self.callbacks:
            callback.on_step(step, metrics)
        return Report(metrics)

    def evaluate(self) -> Report:
        if not (examples := list(self.held_out)):
            return Report()
        batches = self.engine.micro_batches(self.engine.share(examples))
        return Report(self.engine.evaluate(batches, self.loss_over(examples)))

    @property
    def training_data(self) -> Sequence[Sequence[Any]]:
        return [self.examples]
