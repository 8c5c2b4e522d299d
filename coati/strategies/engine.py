"""An engine runs one model under one strategy."""

import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor, nn

from coati.batch import Row, RowT, TokenBatch, cut_by_budget, trial_batch
from coati.distributed.workers import Pending
from coati.distributed.world import World
from coati.errors import OutOfMemory
from coati.strategies import compiling
from coati.strategies.compute import Compute
from coati.strategies.cutting import Lineup
from coati.strategies.shortage import Shortage, free_memory, noting

log = logging.getLogger(__name__)

T = TypeVar("T")


@dataclass(frozen=True)
class Loss:
    """`value` is a micro-batch's sum over the *global* count, so that the parts of a batch simply add up."""

    value: Tensor
    sums: dict[str, Tensor] = field(default_factory=dict)  # metrics that add up in the same way
    peaks: dict[str, Tensor] = field(default_factory=dict)  # metrics of which the largest counts

    def detached(self) -> "Loss":
        sums, peaks = ({key: value.detach() for key, value in part.items()} for part in (self.sums, self.peaks))
        return Loss(self.value.detach(), sums, peaks)


LossFunction = Callable[[Tensor, TokenBatch[Any]], Loss]


class Handle(Protocol):
    """What a trainer needs of a model that may live on other workers: an `Engine`, or a `RemoteEngine`."""

    @property
    def world(self) -> World:
        """The trainer's ranks, which call each method, and each pending result, together."""

    def submit(self, work: Callable[..., T], *arguments: Any) -> Pending[T]:
        """`work(engine, *arguments)` on each of the engine's ranks. The arguments must be the same on all."""

    def start_infer(self, rows: Sequence[Row], temperature: float | None = None) -> Pending[list[Tensor]]:
        """`infer` on this rank's own rows."""


class Engine:
    """As it stands, a whole and frozen copy of a model. All ranks call each of its methods together."""

    sharded = False  # whether a forward pass communicates

    def __init__(self, module: nn.Module, compute: Compute) -> None:
        self.module = module
        self.compute = compute
        self.world = compute.world

    def __call__(self, batch: TokenBatch[Row]) -> Tensor:
        return self.run(lambda module: module(batch))

    def run(self, work: Callable[[nn.Module], T]) -> T:
        """`work(module)`, in the run's precision and inside whatever the strategy wraps around the module."""
        with self.compute.autocast():
            return work(self.module)

    def share(self, groups: Sequence[Sequence[RowT]]) -> list[Sequence[RowT]]:
        """This rank's part of the groups of rows that all ranks hold. All get about as many tokens to compute."""
        return [groups[index] for index in self._local_indices(groups)]

    def _local_indices(self, groups: Sequence[Sequence[Row]]) -> list[int]:
        if getattr(self.module, "shares_prefixes", False):
            return Lineup(groups).share(self.world)
        return self.world.share(range(len(groups)), lambda index: sum(len(row.tokens) for row in groups[index]))

    def micro_batches(
        self, groups: Sequence[Sequence[RowT]], temperature: float | None = None
    ) -> list[TokenBatch[RowT]]:
        """Cut by the token budget, in which a shared prefix counts about once. A group's rows stay side by side."""
        budget = self.compute.micro_batch_tokens
        if getattr(self.module, "shares_prefixes", False):
            parts = Lineup(groups).micro_batches(budget)
        else:
            lengths = [[len(row.tokens) for row in group] for group in groups]
            parts = cut_by_budget(lengths, budget, getattr(self.module, "pads", False))
        empty = TokenBatch[RowT]([], self.world.device, temperature)
        return [empty.of_groups([groups[index] for index in part]) for part in parts]

    def cut_again(self, batch: TokenBatch[RowT]) -> list[TokenBatch[RowT]]:
        """The micro-batches that `batch` makes under the present budget."""
        return [batch.of_groups(part.groups) for part in self.micro_batches(batch.groups)] or [batch]

    def halve_passes(self, tokens: int) -> None:
        """A pass of so many tokens has run out of memory. All later ones have at most half as many."""
        budget = max(1, min(tokens, self.compute.micro_batch_tokens) // 2)
        self.compute = replace(self.compute, micro_batch_tokens=budget)
        log.warning("A pass ran out of memory. From now on, this model has --micro_batch_tokens %d.", budget)

    def infer(self, rows: Sequence[Row], temperature: float | None = None) -> list[Tensor]:
        """Each row's outputs [trained tokens], on the CPU."""
        batches, outputs = self.micro_batches([[row] for row in rows], temperature), dict[Row, Tensor]()
        for batch, output in zip(batches, self.outputs(batches), strict=True):
            outputs.update(zip(batch.rows, batch.split(output.cpu()), strict=True))
        return [outputs[row] for row in rows]

    def infer_together(self, rows: Sequence[Row], temperature: float | None = None) -> list[Tensor]:
        """The same for rows that all ranks hold. They share the work, and all get the whole result."""
        indices = self._local_indices([[row] for row in rows])
        results = self.infer([rows[index] for index in indices], temperature)
        local = {index: result.clone() for index, result in zip(indices, results, strict=True)}
        outputs = {index: row for part in self.world.gather(local) for index, row in part.items()}
        return [outputs[index] for index in range(len(rows))]

    def start_infer(self, rows: Sequence[Row], temperature: float | None = None) -> Pending[list[Tensor]]:
        return partial(self.infer, rows, temperature)  # late, so that work elsewhere is started first

    def submit(self, work: Callable[..., T], *arguments: Any) -> Pending[T]:
        result = work(self, *arguments)
        return lambda: result

    def evaluate(self, micro_batches: Sequence[TokenBatch[Row]], loss_fn: LossFunction) -> dict[str, float]:
        """The metrics of a step, without the step."""
        return self.combine(list(map(loss_fn, self.outputs(micro_batches), micro_batches)))

    @torch.no_grad()
    def outputs(self, batches: Sequence[TokenBatch[Row]]) -> list[Tensor]:
        passes = max(self.world.gather(len(batches))) if self.sharded else len(batches)
        with self.world.sync_errors():
            return [self._output(batch) for batch in self.pad_with_dummy_batches(batches, passes)][: len(batches)]

    def _output(self, batch: TokenBatch[Row]) -> Tensor:
        """`self(batch)`, in smaller passes if it runs out of memory."""
        shortages = list[Shortage]()
        with noting(shortages, batch):
            return self(batch)
        if not shortages[0].can_be_split:
            raise OutOfMemory(shortages[0].cause)
        if shortages[0].tokens // 2 < self.compute.micro_batch_tokens:
            self.halve_passes(shortages[0].tokens)
        free_memory()
        middle = len(batch.groups) // 2
        halves = batch.groups[:middle], batch.groups[middle:]
        return torch.cat([self._output(batch.of_groups(half)) for half in halves])

    def generate(self, decode: Callable[[nn.Module, bool], T]) -> T:
        """`decode(module, in_step)`. With `in_step`, it must make equally many forward passes on every rank."""
        was_training = self.module.training
        self.module.eval()
        try:
            with torch.no_grad(), self.holding_features():
                return self.run(lambda module: decode(module, self.sharded))
        finally:
            self.module.train(was_training)

    def holding_features(self) -> AbstractContextManager[None]:
        """While the model decodes, a tower that is being trained need not encode an image twice."""
        vision = getattr(self.module, "vision", None)
        return vision.decoding(self.world.device) if vision else nullcontext()

    def compile(self) -> bool:
        batch = trial_batch(self.world.device)
        kept = compiling.compile_checked(self.module, lambda: self.outputs([batch])[0], self.world, lambda: self(batch))
        if kept and (fuse_head := getattr(self.module, "fuse_head", None)):
            fuse_head(compiling.BACKEND)
        return kept

    def pad_with_dummy_batches(self, batches: Sequence[TokenBatch[Row]], passes: int) -> list[TokenBatch[Row]]:
        """A rank with less work than others must still take part in their collectives."""
        return [*batches, *[TokenBatch([Row.reply([0], [0])], self.world.device)] * (passes - len(batches))]

    def combine(self, losses: list[Loss]) -> dict[str, float]:
        """The metrics of all micro-batches of all ranks."""
        parts = [({"loss": loss.value, **loss.sums}, loss.peaks) for loss in losses]
        local = [[{key: value.item() for key, value in kind.items()} for kind in part] for part in parts]
        metrics: dict[str, float] = defaultdict(float)
        for sums, peaks in (part for rank in self.world.gather(local) for part in rank):
            metrics.update({key: metrics[key] + value for key, value in sums.items()})
            metrics.update({key: max(value, metrics.get(key, value)) for key, value in peaks.items()})
        return dict(metrics)
