"""An engine runs one model under one strategy."""

import logging
import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from coati.batch import Row, RowT, TokenBatch, cut_by_budget
from coati.distributed import World
from coati.spec import OptimizerConfig
from coati.strategies.precision import LossScale

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Compute:
    world: World
    dtype: torch.dtype
    micro_batch_tokens: int

    def autocast(self) -> AbstractContextManager[Any]:
        return nullcontext() if self.dtype == torch.float32 else torch.autocast(self.world.device.type, self.dtype)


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


@dataclass(frozen=True)
class StepStats:
    """The same on every rank. `metrics` holds `loss` and whatever else the loss function reported."""

    metrics: dict[str, float]
    grad_norm: float
    lr: float
    skipped: bool


class Engine:
    """A whole copy of a model on each rank. As it stands, a frozen one."""

    def __init__(self, module: nn.Module, compute: Compute) -> None:
        self.module = module
        self.compute = compute
        self.world = compute.world

    def __call__(self, batch: TokenBatch[Row]) -> Tensor:
        with self.compute.autocast():
            return self.module(batch)

    def micro_batches(self, groups: Sequence[Sequence[RowT]], temperature: float = 1.0) -> list[TokenBatch[RowT]]:
        """Cut by the token budget. The rows of a group stay side by side."""
        lengths = [[len(row.tokens) for row in group] for group in groups]
        parts = cut_by_budget(lengths, self.compute.micro_batch_tokens, getattr(self.module, "pads", False))
        return [TokenBatch([row for i in part for row in groups[i]], self.world.device, temperature) for part in parts]

    @torch.no_grad()
    def infer(self, rows: Sequence[Row], temperature: float = 1.0) -> list[Tensor]:
        """Each row's outputs [trained tokens], on the CPU."""
        outputs: dict[Row, Tensor] = {}
        for batch in self.micro_batches([[row] for row in rows], temperature):
            outputs.update(zip(batch.rows, batch.split(self(batch).cpu()), strict=True))
        return [outputs[row] for row in rows]

    @torch.no_grad()
    def evaluate(self, micro_batches: Sequence[TokenBatch[Row]], loss_fn: LossFunction) -> dict[str, float]:
        """The metrics of a step, without the step."""
        return self._combine([loss_fn(self(batch), batch) for batch in micro_batches])

    @contextmanager
    def for_generation(self) -> Iterator[nn.Module]:
        """The module with whole weights, ready to decode in the run's precision without any collective."""
        was_training = self.module.training
        try:
            with torch.no_grad(), self.compute.autocast():
                yield self.module.eval()
        finally:
            self.module.train(was_training)

    def _combine(self, losses: list[Loss]) -> dict[str, float]:
        """Over all micro-batches of all ranks."""
        parts = [({"loss": loss.value, **loss.sums}, loss.peaks) for loss in losses]
        local = [[{key: value.item() for key, value in kind.items()} for kind in part] for part in parts]
        metrics: dict[str, float] = defaultdict(float)
        for sums, peaks in (part for rank in self.world.gather(local) for part in rank):
            metrics.update({key: metrics[key] + value for key, value in sums.items()})
            metrics.update({key: max(value, metrics.get(key, value)) for key, value in peaks.items()})
        return dict(metrics)


class TrainingEngine(Engine, ABC):
    """The optimizer step, written once. A subclass says how its gradients are reduced and applied."""

    def __init__(self, module: nn.Module, compute: Compute, config: OptimizerConfig) -> None:
        super().__init__(module, compute)
        self.config = config
        self.steps = 0
        self.loss_scale = LossScale(compute.dtype)
        self.trainable = {name: weight for name, weight in module.named_parameters() if weight.requires_grad}

    def step(self, micro_batches: Sequence[TokenBatch[Row]], loss_fn: LossFunction) -> StepStats:
        """Accumulate, clip and step. All ranks call this together, each with any number of micro-batches."""
        lr = self.config.lr_at(self.steps)
        self.steps += 1
        while True:
            metrics = self._accumulate(micro_batches, loss_fn)
            norm = self.gradient_norm() / self.loss_scale.value
            # An fp16 overflow costs a second try at a lower scale, not the batch.
            if math.isfinite(norm) or not math.isfinite(metrics["loss"]) or not self.loss_scale.shrink():
                break
            self.zero_grad()
        skipped = not (math.isfinite(norm) and math.isfinite(metrics["loss"]))
        if skipped:
            log.warning("Skipped optimizer step %d: non-finite loss (%g) or gradient.", self.steps, metrics["loss"])
        else:
            excess = (norm + 1e-6) / self.config.max_grad_norm if self.config.max_grad_norm else 1.0
            self.update(lr, divisor=self.loss_scale.value * max(1.0, excess))
            self.loss_scale.count_clean_step()
        self.zero_grad()
        return StepStats(metrics, norm, lr, skipped)

    def _accumulate(self, micro_batches: Sequence[TokenBatch[Row]], loss_fn: LossFunction) -> dict[str, float]:
        work = [(batch, loss_fn) for batch in micro_batches]
        filler = (TokenBatch([Row.reply([0], [0])], self.world.device), _no_loss)
        work += [filler] * (self.passes_needed(len(work)) - len(work))
        losses = []
        for index, (batch, function) in enumerate(work):
            with self.accumulating(last=index == len(work) - 1) as forward:
                with self.compute.autocast():
                    output = forward(batch)
                loss = function(output, batch)
                # Engines average over ranks, but these losses are parts of a sum.
                self.backward(loss.value * (self.world.size * self.loss_scale.value))
            losses.append(loss.detached())
        return self._combine(losses)

    def adamw(self) -> torch.optim.AdamW:
        matrices = [weight for weight in self.trainable.values() if weight.ndim > 1]
        vectors = [weight for weight in self.trainable.values() if weight.ndim <= 1]
        groups = [(matrices, self.config.weight_decay), (vectors, 0.0)]
        return torch.optim.AdamW(
            [{"params": group, "weight_decay": decay} for group, decay in groups if group],
            eps=self.config.eps,
            fused=True,
        )

    def passes_needed(self, micro_batches: int) -> int:
        """How many passes this rank must run. Those beyond its own micro-batches have weight zero."""
        return max(1, micro_batches)

    def accumulating(self, last: bool) -> AbstractContextManager[nn.Module]:
        """Surrounds one forward and backward pass, and gives the module to call."""
        return nullcontext(self.module)

    @abstractmethod
    def backward(self, loss: Tensor) -> None:
        """By the end of the last pass, gradients are averaged over the ranks."""

    @abstractmethod
    def gradient_norm(self) -> float:
        """Of the whole model, the same on every rank."""

    @abstractmethod
    def update(self, lr: float, divisor: float) -> None:
        """Divide the gradients, and step the optimizer."""

    @abstractmethod
    def zero_grad(self) -> None: ...

    @abstractmethod
    def named_weights(self) -> Iterator[tuple[str, Tensor]]:
        """The trained weights, whole and in fp32, one at a time. All ranks must run through it."""


def _no_loss(output: Tensor, batch: TokenBatch[Row]) -> Loss:
    return Loss(output.sum() * 0)
