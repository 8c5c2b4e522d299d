"""One optimizer step of the actor. It takes an algorithm's loss, and adds the entropy bonus and the ptx loss.

The whole is (1 - ptx_coef) * (the algorithm's loss - entropy_coef * entropy) + ptx_coef * (cross-entropy on ptx rows).
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor

from coati.assembly.settings import Objective
from coati.batch import Row, TokenBatch
from coati.strategies import Loss, StepStats, TrainingEngine
from coati.trainer.batches import TrajectoryBatch, owners_of
from coati.trainer.teacher import Teacher
from coati.trajectory import Trajectory


class ActorOutputs(NamedTuple):
    """What the actor's forward pass gives for the N sampled tokens of a micro-batch."""

    log_probs: Tensor  # [N]
    weights: Tensor  # [N], by which the tokens' losses add up to the mean over all micro-batches and ranks
    teacher_kl: Tensor | None = None  # [N], over the whole vocabulary

    def total(self, losses: Tensor) -> Tensor:
        """The weighted sum of the tokens' losses [N], which is this micro-batch's part of the step's loss."""
        return (self.weights * losses).sum()


@dataclass(frozen=True)
class ActorStep:
    """A step on one minibatch. Every rank builds the same one, and runs its share of the trajectories."""

    objective: Objective
    actor_loss: Callable[[ActorOutputs, TrajectoryBatch], Loss]
    weights: Mapping[Trajectory, float]  # the trajectories that need a pass, each with the weight of its tokens
    tokens: int  # the trained tokens of the minibatch, also those that need no pass
    ptx: Sequence[Sequence[Row]]
    teacher: Teacher | None
    starts_from_itself: bool = False  # the old log-probs are those of this step's own pass

    def run(self, engine: TrainingEngine, temperature: float) -> StepStats:
        share = engine.share([trajectory.rows for trajectory in self.weights])
        teacher = self.teacher.distributions([row for rows in share for row in rows]) if self.teacher else None
        batches = [
            replace(batch, with_entropy=self.objective.entropy_coef > 0 or bool(teacher), teacher=teacher)
            for batch in engine.micro_batches(share, temperature)
        ]
        return engine.step(batches + engine.micro_batches(engine.share(self.ptx)), self._loss)

    @cached_property
    def _owners(self) -> dict[Row, Trajectory]:
        return owners_of(list(self.weights))

    def _loss(self, outputs: Tensor, rows: TokenBatch[Row]) -> Loss:
        """`outputs` are the log-probs [N], or with them the entropies and the teacher's KL in columns [N, 2 or 3]."""
        objective = self.objective
        if rows.rows[0] not in self._owners:  # rows of --pretrain_dataset belong to no trajectory
            ptx_loss = -outputs.sum() / sum(len(row.trained) for example in self.ptx for row in example)
            return Loss(objective.ptx_coef * ptx_loss, {"ptx_loss": ptx_loss})

        batch = TrajectoryBatch.of(rows, self._owners)
        log_probs = outputs[:, 0] if rows.with_entropy else outputs
        ratio_error = (log_probs - batch.old_log_probs).expm1().abs().max()
        if self.starts_from_itself:
            batch = replace(batch, own_log_probs=log_probs.detach())
        weights = [torch.full((trajectory.length,), self.weights[trajectory]) for trajectory in batch.trajectories]
        teacher_kl = outputs[:, 2] if self.teacher else None
        loss = self.actor_loss(ActorOutputs(log_probs, batch.join(weights), teacher_kl), batch)

        total, sums = loss.value, {**loss.sums, **{key: value / self.tokens for key, value in batch.metrics.items()}}
        if objective.entropy_coef:
            sums["entropy_bonus"] = outputs[:, 1].sum() / self.tokens
            total = total - objective.entropy_coef * sums["entropy_bonus"]
        return Loss((1 - objective.ptx_coef if self.ptx else 1) * total, sums, peaks={"ratio_error": ratio_error})


def actor_metrics(steps: Sequence[StepStats]) -> dict[str, float]:
    """Means over an episode's optimizer steps."""
    keys = {key for stats in steps for key in stats.metrics} - {"loss", "ratio_error"}
    return {
        "lr": steps[0].lr,
        "grad_norm": fmean(stats.grad_norm for stats in steps),
        **{key: fmean(stats.metrics.get(key, 0.0) for stats in steps) for key in sorted(keys)},
        "first_ratio_error": steps[0].metrics["ratio_error"],
        "optimizer_steps": sum(not stats.skipped for stats in steps),
    }
