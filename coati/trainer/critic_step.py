"""The critic's optimizer steps, on whichever workers hold it."""

from collections.abc import Callable, Sequence
from statistics import fmean

import torch
from torch import Tensor

from coati.batch import Row, TokenBatch
from coati.objectives.losses import value_loss
from coati.strategies import Loss, StepStats, TrainingEngine
from coati.trainer.batches import TrajectoryBatch, owners_of
from coati.trajectory import Trajectory

SetValues = Callable[[Sequence[Trajectory], Sequence[Tensor]], None]


def critic_steps(critic: TrainingEngine, minibatches: list[list[Trajectory]], clip: float) -> list[StepStats]:
    return [_step(critic, minibatch, clip) for minibatch in minibatches]


def first_critic_step(
    critic: TrainingEngine, minibatch: list[Trajectory], clip: float, set_values: SetValues
) -> StepStats:
    """On trajectories that have no values yet. The critic has not moved, so this step's forward pass gives them."""
    stats = _step(critic, minibatch, clip, set_values)
    own = {place: trajectory.values.tolist() for place, trajectory in enumerate(minibatch) if len(trajectory.values)}
    values = {place: row for part in critic.world.gather(own) for place, row in part.items()}
    set_values(minibatch, [torch.tensor(values[place]) for place in range(len(minibatch))])
    return stats


def _step(
    critic: TrainingEngine, minibatch: list[Trajectory], clip: float, set_values: SetValues | None = None
) -> StepStats:
    owners, tokens = owners_of(minibatch), sum(trajectory.length for trajectory in minibatch)

    def loss(values: Tensor, rows: TokenBatch[Row]) -> Loss:
        batch = TrajectoryBatch.of(rows, owners)
        if set_values:
            set_values(batch.trajectories, batch.split(values.detach().cpu()))
        old_values = batch.join([trajectory.values for trajectory in batch.trajectories])
        returns = batch.join([trajectory.returns for trajectory in batch.trajectories])
        return Loss(value_loss(values, old_values, returns, clip).sum() / tokens)

    return critic.step(critic.micro_batches(critic.share([trajectory.rows for trajectory in minibatch])), loss)


def critic_metrics(steps: list[StepStats], trajectories: list[Trajectory]) -> dict[str, float]:
    metrics = {
        "value_loss": fmean(stats.metrics["loss"] for stats in steps),
        "critic_grad_norm": fmean(stats.grad_norm for stats in steps),
    }
    values = torch.cat([trajectory.values for trajectory in trajectories])
    returns = torch.cat([trajectory.returns for trajectory in trajectories])
    if (variance := returns.var(correction=0)) > 1e-8:
        metrics["explained_variance"] = 1 - ((returns - values).var(correction=0) / variance).item()
    return metrics
