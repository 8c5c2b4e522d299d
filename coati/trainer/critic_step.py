"""The critic's work in an episode of PPO, on whichever workers hold it."""

from collections.abc import Callable, Sequence
from statistics import fmean

import torch
from torch import Tensor

from coati.batch import Row, TokenBatch
from coati.distributed.workers import Pending
from coati.objectives.losses import value_loss
from coati.sampling.sampler import portable
from coati.strategies import Engine, Handle, Loss, StepStats, TrainingEngine
from coati.trainer.batches import TrajectoryBatch, owners_of
from coati.trainer.stages import Stopwatch
from coati.trajectory import Trajectory, by_trajectory

# From trajectories and the value of each of their tokens, it computes the return of each token.
Returns = Callable[[Sequence[Trajectory], Sequence[Tensor]], list[Tensor]]


class CriticUpdate:
    """First ask it for the `values`, and then have it make its steps toward the returns."""

    def __init__(self, critic: Handle, minibatches: list[list[Trajectory]], returns: Returns, clip: float) -> None:
        self.critic, self.minibatches, self.returns, self.clip = critic, minibatches, returns, clip
        self._steps_made: list[StepStats] = []

    def values(self, trajectories: Sequence[Trajectory], watch: Stopwatch) -> list[Tensor]:
        """The value of each token [length] before the episode's first step, on every rank.

        A critic on these ranks makes that step here, because its forward pass gives the first minibatch's values for
        free. A critic on other workers does not, or the actor would have to wait for it.
        """
        first = self.minibatches[0] if isinstance(self.critic, TrainingEngine) else []
        others = [trajectory for trajectory in trajectories if trajectory not in first]
        with watch("score"):
            outputs = self.critic.submit(Engine.infer_together, [row for other in others for row in other.rows])()
        values = dict(zip(others, by_trajectory(outputs, others), strict=True))
        if first:
            with watch("update"):
                stats, first_values = self.critic.submit(_first_step, first, self.returns, self.clip)()
            self._steps_made.append(stats)
            values.update(zip(first, first_values, strict=True))
        return [values[trajectory] for trajectory in trajectories]

    def start_steps(self) -> Pending[list[StepStats]]:
        """Start the steps that remain. A critic on other workers makes them while the actor makes its own."""
        remaining = [list(map(portable, minibatch)) for minibatch in self.minibatches[len(self._steps_made) :]]
        steps = self.critic.submit(_later_steps, remaining, self.clip)
        return lambda: self._steps_made + steps()


def _first_step(
    critic: TrainingEngine, minibatch: list[Trajectory], returns: Returns, clip: float
) -> tuple[StepStats, list[Tensor]]:
    """A step on trajectories that have no values yet. It also gives the values that its forward pass found."""
    found: dict[int, list[float]] = {}  # by place in the minibatch

    def targets(values: Tensor, batch: TrajectoryBatch) -> tuple[Tensor, Tensor]:
        parts = batch.split(values.detach().cpu())
        found.update(zip(map(minibatch.index, batch.trajectories), (part.tolist() for part in parts), strict=True))
        return values.detach(), batch.join(returns(batch.trajectories, parts))

    stats = _step(critic, minibatch, targets, clip)
    everyones = {place: values for part in critic.world.gather(found) for place, values in part.items()}
    return stats, [torch.tensor(everyones[place]) for place in range(len(minibatch))]


def _later_steps(critic: TrainingEngine, minibatches: list[list[Trajectory]], clip: float) -> list[StepStats]:
    def targets(_: Tensor, batch: TrajectoryBatch) -> tuple[Tensor, Tensor]:
        old_values = batch.join([trajectory.values for trajectory in batch.trajectories])
        return old_values, batch.join([trajectory.returns for trajectory in batch.trajectories])

    return [_step(critic, minibatch, targets, clip) for minibatch in minibatches]


def _step(
    critic: TrainingEngine,
    minibatch: list[Trajectory],
    targets: Callable[[Tensor, TrajectoryBatch], tuple[Tensor, Tensor]],
    clip: float,
) -> StepStats:
    """One step on the clipped value loss. `targets` gives a micro-batch's old values [N] and returns [N]."""
    owners, tokens = owners_of(minibatch), sum(trajectory.length for trajectory in minibatch)

    def loss(values: Tensor, rows: TokenBatch[Row]) -> Loss:
        old_values, returns = targets(values, TrajectoryBatch.of(rows, owners))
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
