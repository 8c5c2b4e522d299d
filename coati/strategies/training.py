"""The optimizer step, written once for all strategies."""

import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from coati.batch import Row, TokenBatch
from coati.errors import OutOfMemory
from coati.strategies.compute import Compute
from coati.strategies.engine import Engine, Loss, LossFunction
from coati.strategies.precision import LossScale
from coati.strategies.shortage import Shortage, among_collectives, free_memory, noting
from coati.strategies.spec import OptimizerConfig

log = logging.getLogger(__name__)

MOMENTS = ("exp_avg", "exp_avg_sq")


@dataclass(frozen=True)
class StepStats:
    """The same on every rank. `metrics` holds `loss` and whatever else the loss function reported."""

    metrics: dict[str, float]
    grad_norm: float
    lr: float

    @property
    def skipped(self) -> bool:
        return not math.isfinite(self.grad_norm)

    def summary(self) -> dict[str, float]:
        return {**self.metrics, "lr": self.lr, "grad_norm": self.grad_norm}


class TrainingEngine(Engine, ABC):
    """A subclass says how its gradients are reduced and applied."""

    reduces_every_pass = False  # whether each backward pass communicates, and not only a step's last
    reduces_last_pass = False  # that one is then on a dummy row, so that every real pass can be made again

    def __init__(self, module: nn.Module, compute: Compute, config: OptimizerConfig) -> None:
        Engine.__init__(self, module, compute)
        self.config = config
        self.steps = 0
        self.updates_begun = 0  # while this stays, so do the weights and Adam's state
        self.loss_scale = LossScale(compute.dtype)
        self.trainable = {name: weight for name, weight in module.named_parameters() if weight.requires_grad}
        self.adam: torch.optim.AdamW | None = None
        self._stand_ins: dict[str, Tensor] = {}  # what that steps in place of each weight

    def step(self, micro_batches: Sequence[TokenBatch[Row]], loss_fn: LossFunction) -> StepStats:
        """Accumulate, clip and step. Each rank may bring any number of micro-batches.

        If any rank runs out of memory, all make the step again with less.
        """
        lr = self.config.lr_at(self.steps)
        self.steps += 1
        while True:
            losses, own_shortages = self._accumulate(micro_batches, loss_fn)
            if shortages := [shortage for part in self.world.gather(own_shortages) for shortage in part]:
                self.update(0.0)  # the gradients are not finite, so this only clears them
                self._need_less(shortages)
                micro_batches = [part for batch in micro_batches for part in self.cut_again(batch)]
                continue
            metrics = self.combine(losses)
            self.updates_begun += 1
            stats = StepStats(metrics, self.update(lr) / self.loss_scale.value, lr)
            if not stats.skipped:
                self.loss_scale.count_clean_step()
                return stats
            # An fp16 overflow costs another try at a lower scale, not the batch.
            if not (math.isfinite(metrics["loss"]) and self.loss_scale.shrink()):
                log.warning("Skipped optimizer step %d: non-finite loss (%g) or gradient.", self.steps, metrics["loss"])
                return stats

    def take_up_weights(self) -> None:
        """Round the masters that `set_weight` was given into the working weights, and build Adam's state.

        Every engine does both in its own way during a step, so by default this is a step with no rows and a rate of 0.
        """
        self._accumulate([], lambda output, batch: Loss(output.sum() * 0))
        self.update(0.0)

    def _accumulate(
        self, micro_batches: Sequence[TokenBatch[Row]], loss_fn: LossFunction
    ) -> tuple[list[Loss], list[Shortage]]:
        """Run the passes of a step, and give their losses.

        A rank that runs out of memory makes the passes that are left on a dummy row, so that no other waits for it.
        Their loss is NaN, which makes every engine drop the step's gradients.
        """
        own = len(micro_batches)
        passes = max(self.world.gather(own)) if self.reduces_every_pass or self.sharded else own
        batches = self.pad_with_dummy_batches(micro_batches, max(1, passes + self.reduces_last_pass))
        [dummy], losses, shortages = self.pad_with_dummy_batches([], 1), list[Loss](), list[Shortage]()
        add_balancing = self._balancing(batches, own, shortages)

        def loss_of(batch: TokenBatch[Row], output: Tensor) -> Loss:
            loss = None
            if batch is not dummy:
                with noting(shortages, batch) if self.sharded else nullcontext():  # its backward pass must follow
                    loss = loss_fn(output, batch)
            return add_balancing(loss or Loss(output.sum() * (math.nan if shortages else 0)), loss is not None)

        for index, batch in enumerate(batches):
            last = index == len(batches) - 1
            if index < own and not shortages:
                with noting(shortages, batch):
                    losses.append(self._pass(batch, partial(loss_of, batch), last))
                    continue
            if shortages:
                free_memory()
            with among_collectives():
                losses.append(self._pass(dummy, partial(loss_of, dummy), last))
        return losses, shortages

    def _pass(self, batch: TokenBatch[Row], loss_of: Callable[[Tensor], Loss], last: bool) -> Loss:
        with self.accumulating(last) as forward:
            loss = loss_of(forward(batch))
            # Engines average over ranks, but these losses are parts of a sum. Adding 0 * loss makes a non-finite
            # loss show in the gradient, which is what every engine checks.
            with among_collectives(self.reduces_every_pass or self.sharded):
                self.backward(loss.value * (self.world.size * self.loss_scale.value + 0 * loss.value.detach()))
        return loss.detached()

    def _need_less(self, shortages: list[Shortage]) -> None:
        """Halve the passes. Where a pass had only rows that must stay together, recompute activations instead."""
        if whole := [shortage for shortage in shortages if not shortage.can_be_split]:
            if not getattr(self.module, "recompute_activations", lambda: False)():
                raise OutOfMemory.on_every_rank(whole[0].cause)
            log.warning("A pass of %d tokens ran out of memory, so --grad_checkpoint is on from now.", whole[0].tokens)
        if sizes := [shortage.tokens for shortage in shortages if shortage.can_be_split]:
            self.halve_passes(min(sizes))
        free_memory()

    def _balancing(
        self, batches: list[TokenBatch[Row]], own: int, shortages: list[Shortage]
    ) -> Callable[[Loss, bool], Loss]:
        """What adds the routers' balancing loss to that of each pass that counts, if the model has a `BalancingLoss`.

        It needs the whole step's counts before the first backward pass, so all passes but the first run twice.
        """
        balancing = getattr(self.module, "balancing", None)
        if balancing is None:
            return lambda loss, _: loss
        later = []
        for batch in batches[1:]:
            with torch.no_grad(), noting(shortages, batch):
                self(batch)
                later.append(balancing.take().counts)
        counts: Tensor | None = None

        def add(loss: Loss, is_real: bool) -> Loss:
            nonlocal counts
            routing = balancing.take()
            if counts is None:
                here = torch.stack([routing.counts, *later])[:own].sum(0)  # the rest are dummies
                counts = here.new_tensor(self.world.gather(here.tolist())).sum(0)
            if not is_real:
                return loss
            part = balancing.part(routing, counts)
            return Loss(loss.value + balancing.coefficient * part, loss.sums | {"balancing_loss": part}, loss.peaks)

        return add

    def adamw(self, weights: Iterable[Tensor] | None = None, kind: type = torch.optim.AdamW) -> torch.optim.AdamW:
        """The run's optimizer over the trainable weights, or over `weights` that stand for them one by one."""
        groups: dict[float, list[Tensor]] = {}
        self._stand_ins = dict(zip(self.trainable, weights or self.trainable.values(), strict=True))
        for own, weight in zip(self.trainable.values(), self._stand_ins.values(), strict=True):
            is_matrix = len(getattr(own, "ds_shape", own.shape)) > 1  # ZeRO-3 leaves a parameter itself empty
            groups.setdefault(self.config.weight_decay * is_matrix, []).append(weight)
        settings = [{"params": group, "weight_decay": decay} for decay, group in groups.items()]
        self.adam = optimizer = kind(settings, eps=self.config.eps, fused=True)
        return optimizer

    def divisor(self, norm: float) -> float:
        """What gradients of this norm are divided by, to undo the loss scale and to clip them."""
        limit = self.config.max_grad_norm
        return max(self.loss_scale.value, (norm + 1e-6 * self.loss_scale.value) / limit if limit else 0)

    def accumulating(self, last: bool) -> AbstractContextManager[Callable[[TokenBatch[Row]], Tensor]]:
        """Surrounds one forward and backward pass, and gives the forward function."""
        return nullcontext(self)

    @abstractmethod
    def backward(self, loss: Tensor) -> None:
        """Add to the gradients."""

    @abstractmethod
    def update(self, lr: float) -> float:
        """Take the norm of the gradients, averaged over ranks. If it is finite, divide them by `divisor` and step.

        Clear them in either case, and return the norm.
        """

    @abstractmethod
    def named_weights(self) -> Iterator[tuple[str, Tensor]]:
        """The trained weights, whole and in fp32, one at a time. All ranks must run through it."""

    # For checkpoints, which hold whole tensors. An engine that shards its optimizer says how, in these three.

    def master(self, name: str) -> Tensor:
        """What Adam steps for this weight, on this rank."""
        return self._stand_ins[name]

    def whole(self, name: str, part: Tensor) -> Tensor:
        """Each rank's tensor of its master's shape -> one of the weight's shape."""
        return part

    def part(self, name: str, whole: Tensor) -> Tensor:
        """A tensor of the weight's shape -> this rank's part of it, in its master's shape."""
        return whole

    def set_weight(self, name: str, whole: Tensor) -> None:
        self.master(name).copy_(self.part(name, whole))

    def moments(self, name: str) -> dict[str, Tensor]:
        """Adam's state for one weight: `MOMENTS` and `step`."""
        assert self.adam is not None
        state = self.adam.state.get(self.master(name)) or fresh_moments(self.master(name))
        return {key: self.whole(name, state[key]) for key in MOMENTS} | {"step": state["step"]}

    def set_moment(self, name: str, key: str, whole: Tensor) -> None:
        """Set one of the tensors that `moments` gives."""
        assert self.adam is not None
        master = self.master(name)
        state = self.adam.state[master] = self.adam.state[master] or fresh_moments(master)
        state[key].copy_(self.part(name, whole) if key in MOMENTS else whole)


def fresh_moments(weight: Tensor) -> dict[str, Tensor]:
    return {key: torch.zeros_like(weight) for key in MOMENTS} | {"step": torch.zeros((), device=weight.device)}


def set_lr(optimizer: torch.optim.Optimizer, lr: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = lr
