"""One optimizer step of the actor, on (1 - c) * (policy loss + kl_coef * KL - entropy_coef * entropy) + c * ptx.

In distillation, the policy loss is joined by teacher_coef * (KL from the teacher).
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean

import torch
from torch import Tensor

from coati.batch import Row, TokenBatch
from coati.config import RLConfig
from coati.objectives.losses import RATIOS, cispo_loss, clipped_loss, kl_loss
from coati.strategies import Loss, StepStats, TrainingEngine
from coati.trainer.arguments import require_shape
from coati.trainer.batches import TrajectoryBatch, owners_of
from coati.trainer.teacher import Teacher
from coati.trajectory import Trajectory


def policy_loss(config: RLConfig, log_probs: Tensor, batch: TrajectoryBatch) -> tuple[Tensor, Tensor]:
    """The one that the config chooses. [N] -> the loss [N], and where it is clipped [N]."""
    ratios = RATIOS[str(config.ratio)](log_probs, batch.old_log_probs, [own.length for own in batch.trajectories])
    if config.policy_loss == "cispo":
        return cispo_loss(ratios, batch.advantages, log_probs, config.ratio_cap)
    return clipped_loss(ratios, batch.advantages, config.clip_range, config.clip_range_high or config.clip_range)


@dataclass(frozen=True)
class ActorStep:
    """All ranks make the same one. Each micro-batch gives its part of the sums over all ranks."""

    config: RLConfig
    policy_losses: Callable[[Tensor, TrajectoryBatch], Tensor]
    weights: Mapping[Trajectory, float]  # of each token, for the trajectories that need a pass
    tokens: int  # that count, also in trajectories that need none
    kl_coef: float
    ptx: Sequence[Sequence[Row]]
    teacher: Teacher | None = None

    def run(self, engine: TrainingEngine) -> StepStats:
        config = self.config
        groups = engine.share([own.rows for own in self.weights])
        taught = self.teacher.distributions([row for rows in groups for row in rows]) if self.teacher else None
        batches = [
            replace(batch, with_entropy=config.entropy_coef > 0 or bool(taught), teacher=taught)
            for batch in engine.micro_batches(groups, config.temperature)
        ]
        stats = engine.step(batches + engine.micro_batches(engine.share(self.ptx)), self._loss)
        keys = ["policy_loss", "clip_fraction", "ratio_error"]
        keys += ["kl_loss"] * bool(self.kl_coef) + ["entropy_bonus"] * bool(config.entropy_coef)
        keys += ["teacher_loss"] * bool(taught)
        return replace(stats, metrics=dict.fromkeys(keys, 0.0) | stats.metrics)  # a step may have had no pass

    @cached_property
    def _owners(self) -> dict[Row, Trajectory]:
        return owners_of(list(self.weights))

    def _loss(self, outputs: Tensor, rows: TokenBatch[Row]) -> Loss:
        config = self.config
        if rows.rows[0] not in self._owners:
            ptx_loss = -outputs.sum() / sum(len(row.trained) for example in self.ptx for row in example)
            return Loss(config.ptx_coef * ptx_loss, {"ptx_loss": ptx_loss})
        log_probs = outputs[:, 0] if rows.with_entropy else outputs
        batch = TrajectoryBatch.of(rows, self._owners)
        weights = batch.join([torch.full((own.length,), self.weights[own]) for own in batch.trajectories])

        losses = require_shape(self.policy_losses(log_probs, batch), log_probs, "policy_losses")
        sums = {"policy_loss": (weights * losses).sum()}
        total = sums["policy_loss"]
        if self.kl_coef:
            sums["kl_loss"] = (weights * kl_loss(log_probs, batch.reference_log_probs)).sum()
            total = total + self.kl_coef * sums["kl_loss"]
        if self.teacher:
            sums["teacher_loss"] = (weights * outputs[:, 2]).sum()
            total = total + self.teacher.coef * sums["teacher_loss"]
        if config.entropy_coef:
            sums["entropy_bonus"] = outputs[:, 1].sum() / self.tokens
            total = total - config.entropy_coef * sums["entropy_bonus"]

        sums["clip_fraction"] = policy_loss(config, log_probs.detach(), batch)[1].sum() / self.tokens
        ratio_error = (log_probs - batch.old_log_probs).expm1().abs().max()
        return Loss((1 - config.ptx_coef if self.ptx else 1) * total, sums, peaks={"ratio_error": ratio_error})


def actor_metrics(steps: Sequence[StepStats]) -> dict[str, float]:
    """Means over an episode's optimizer steps."""
    keys = [key for key in steps[0].metrics if key not in ("loss", "ratio_error")]
    return {
        "lr": steps[0].lr,
        "grad_norm": fmean(stats.grad_norm for stats in steps),
        **{key: fmean(stats.metrics.get(key, 0.0) for stats in steps) for key in sorted(keys)},
        "first_ratio_error": steps[0].metrics["ratio_error"],
        "optimizer_steps": sum(not stats.skipped for stats in steps),
    }
