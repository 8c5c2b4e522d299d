"""The loop that SFT, the reward model, DPO and KTO share."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise, starmap
from typing import Any, ClassVar

from torch import Tensor

from coati.assembly.arguments import require_model
from coati.assembly.builders import codec_of
from coati.assembly.settings import SupervisedSettings
from coati.batch import Row, TokenBatch
from coati.config import Dataset, SupervisedConfig
from coati.config.options import each
from coati.data import Codec, Mapped, longest
from coati.data.splits import Joined, require_rows
from coati.errors import UserError
from coati.models import Actor, ActorNetwork, Model, Network
from coati.runs.run import Result
from coati.sampling.order import Shares
from coati.seeding import cycled, permutation
from coati.strategies import Handle, Loss, Strategy, TrainingEngine
from coati.trainer.base import Report, Trainer
from coati.trainer.callbacks import Callback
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

    def all_indices(self) -> Iterable[int]:
        """Each example that the run trains on, once, in the order of their first use."""
        steps = range(1, min(self.total_steps, self.steps_per_epoch) + 1)
        return (index for step in steps for index in self.indices(step))


@dataclass(frozen=True)
class WeightedBatching(Batching):
    """Full batches with a share of each source. A source is shuffled anew whenever it has been used up."""

    sources: Sequence[range]  # the indices of each one's examples

    @cached_property
    def shares(self) -> Shares:
        return Shares(each(self.config.dataset_weights), self.size)

    def indices(self, step: int) -> Sequence[int]:
        return self._between(self.shares.after(step - 1), self.shares.after(step))

    def all_indices(self) -> Iterable[int]:
        drawn = zip(self.shares.after(self.total_steps), self.sources, strict=True)
        return self._between(self.shares.after(0), [min(count, len(source)) for count, source in drawn])

    def _between(self, starts: Sequence[int], ends: Sequence[int]) -> list[int]:
        indices = []
        for number, (source, start, end) in enumerate(zip(self.sources, starts, ends, strict=True)):
            indices += [source[i] for i in cycled(len(source), start, end - start, self.config.seed, "data", number)]
        return indices


class SupervisedTrainer(Trainer):
    """The base of the trainers that learn from fixed rows. A subclass gives their encoding and the loss."""

    settings: SupervisedSettings
    sources: list[range]  # with --dataset_weights, the indices of each source's examples
    model_class: ClassVar[type[Model]] = Actor
    network_class: ClassVar[Callable[..., Network]] = ActorNetwork

    def __init__(
        self,
        strategy: Strategy,
        model: Model,
        config: SupervisedConfig | None = None,
        callbacks: Sequence[Callback] = (),
    ) -> None:
        require_model(model, self.model_class, "model")
        super().__init__(strategy, {"model": model}, config, callbacks)
        self.model = model

    def fit(self, dataset: Dataset | None = None, eval_dataset: Dataset | None = None) -> Result:
        """Train, and export to `config.save_path`. Data that is left out comes from the config."""
        return self._fit(dataset=dataset, eval_dataset=eval_dataset)

    @abstractmethod
    def encode(self, codec: Codec) -> tuple[Sequence[Any], Sequence[Any]]:
        """The examples to train on, and those that are held out."""

    @abstractmethod
    def loss(self, total: int, outputs: Tensor, batch: TokenBatch[Any]) -> Loss:
        """A micro-batch's part of the mean over `total` items, on all ranks."""

    def count_items(self, examples: Sequence[Example]) -> int:
        """The number of items, such as pairs or tokens, that the loss is a mean over."""
        return len(examples)

    def examples_at(self, indices: Sequence[int]) -> list[Example]:
        """A step's examples, as the loss needs them. All ranks call this together."""
        return [self.examples[index] for index in indices]

    def held_out_examples(self) -> list[Example]:
        """The held-out examples, as the loss needs them."""
        return list(self.held_out)

    def encoded(self, encode: Callable[..., Any], codec: Codec, train: Sequence[Any], held_out: Sequence[Any]) -> Any:
        """Encode the training and the held-out rows with one of the `encode_` functions of `coati.data`."""
        max_len, cut = self.settings.row_limit
        examples = encode(train, codec, max_len, "--dataset", cut=cut)
        self.note_sources(train, examples)
        return examples, encode(held_out, codec, max_len, "--eval_dataset", cut=cut) if held_out else ()

    def note_sources(self, train: Sequence[Any], examples: Sequence[Any]) -> None:
        """Find out which of the encoded `examples` each weighted source has given. Encoding may have dropped rows."""
        if isinstance(train, Joined) and isinstance(examples, Mapped):
            self.sources = list(starmap(range, pairwise(examples.origins.searchsorted(train.starts).tolist())))

    def load_data(self) -> Sequence[Sequence[Any]]:
        self.sources = []
        codec = codec_of(self.assembly.source, self.config)
        require_rows(self.config, "dataset", codec)
        self.examples, self.held_out = self.encode(codec)
        self.longest = max(longest(self.examples), longest(self.held_out))
        self.assembly.use_template(codec)
        self.batching = self._batching()
        self.total_steps = self.batching.total_steps
        sizes = [Row(list(map(len, self.sources)), ())]  # a resumed run must find each row in the same source
        return [self.examples, sizes] if self.sources else [self.examples]

    def _batching(self) -> Batching:
        if not (weights := each(self.config.dataset_weights)):
            return Batching(self.config, len(self.examples), self.run.ranks)
        if not self.sources:
            raise UserError("This trainer reads its rows in its own way, so leave --dataset_weights out.")
        for number, (source, weight) in enumerate(zip(self.sources, weights, strict=True), 1):
            if weight and not source:
                raise UserError(f"Source {number} of --dataset has no usable rows. Fix them, or leave it out.")
        return WeightedBatching(self.config, len(self.examples), self.run.ranks, self.sources)

    def load_models(self) -> dict[str, Handle]:
        network, optimizer = type(self).network_class, self.settings.optimizers["model"]
        self.engine: TrainingEngine = self.assembly.prepare("model", network, optimizer, self.total_steps)
        return {"model": self.engine}

    def train_step(self) -> Report:
        watch, examples = Stopwatch(), self.examples_at(self.batching.indices(self.step + 1))
        share, size = self.engine.share(examples), self.config.batch_size
        batches = [part for i in range(0, len(share), size) for part in self.engine.micro_batches(share[i : i + size])]
        with watch("update"):
            stats = self.engine.step(batches, partial(self.loss, self.count_items(examples)))
        self.count_update(stats)
        times = watch.metrics(len(examples), sum(len(row.tokens) for rows in examples for row in rows))
        return Report(stats.summary() | {"epoch": (self.step + 1) / self.batching.steps_per_epoch} | times)

    def after_step(self, report: Report) -> None:
        self.callbacks.call("on_step", self.step, report.metrics)

    def evaluate(self) -> Report:
        if not (examples := self.held_out_examples()):
            return Report()
        batches = self.engine.micro_batches(self.engine.share(examples))
        return Report(self.engine.evaluate(batches, partial(self.loss, self.count_items(examples))))

    @property
    def has_held_out_rows(self) -> bool:
        return len(self.held_out) > 0
