"""PPO: a critic turns rewards into an advantage for each token."""

import math
from collections.abc import Sequence
from itertools import accumulate
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from coati.batch import Row, TokenBatch
from coati.config import PPOConfig
from coati.errors import UserError
from coati.models import Actor, Critic, CriticNetwork
from coati.models.model import default_critic
from coati.objectives.advantages import gae, token_rewards, whiten
from coati.objectives.losses import value_loss
from coati.strategies import Engine, Handle, Loss, StepStats, Strategy, TrainingEngine
from coati.trainer.actor_step import actor_metrics
from coati.trainer.base import require_model
from coati.trainer.batches import TrajectoryBatch, by_trajectory, owners_of
from coati.trainer.callbacks import Callback
from coati.trainer.collector import portable
from coati.trainer.rl import RLTrainer
from coati.trainer.stages import Stopwatch
from coati.trajectory import Trajectory


class PPOTrainer(RLTrainer):
    """Proximal policy optimization (Schulman et al., 2017), with the KL penalty in the reward (Ziegler et al., 2019).

    Without a `critic`, one starts from the first reward model if that reads the actor's tokens, else from the actor.
    """

    command, config_class = "ppo", PPOConfig

    def __init__(
        self,
        strategy: Strategy,
        actor: Actor,
        critic: Critic | None = None,
        reward: Any = None,
        config: PPOConfig | None = None,
        callbacks: Sequence[Callback] = (),
    ) -> None:
        super().__init__(strategy, actor, reward, config, callbacks)
        critic = default_critic(actor, self.rewards) if critic is None else critic
        require_model(critic, Critic, "critic")
        if critic.tokenizer.get_vocab() != actor.tokenizer.get_vocab():
            raise UserError(f"{critic.source.label} has another vocabulary than the actor, whose tokens it must read.")
        self.critic = self.models["critic"] = critic

    def update(self, trajectories: list[Trajectory], watch: Stopwatch) -> dict[str, float]:
        config, critic = self.config, self.critic_engine

        # 1. The critic's value of each state.
        with watch("score"):
            rows = [row for trajectory in trajectories for row in trajectory.rows]
            values = by_trajectory(critic.submit(Engine.infer_together, rows)(), trajectories)

        with watch("update"):
            # 2. Returns, by generalized advantage estimation, and from them the advantages.
            rewards = [self.token_rewards(trajectory) for trajectory in trajectories]
            estimates = gae(rewards, values, config.gamma, config.gae_lambda)
            for trajectory, value, estimate in zip(trajectories, values, estimates, strict=True):
                trajectory.values, trajectory.returns = value, value + estimate
            self.set_advantages(trajectories)

            # 3. Several passes in minibatches. A critic on other workers makes its steps beside the actor's.
            minibatches = self.minibatches(trajectories)
            for_critic = [list(map(portable, minibatch)) for minibatch in minibatches]
            critic_steps = critic.submit(_update_critic, for_critic, config.value_clip_range)
            actor_steps = [self.update_actor(minibatch) for minibatch in minibatches]
            both = list(zip(actor_steps, critic_steps(), strict=True))

        for steps in both:
            self.count(*steps)
        return actor_metrics(actor_steps) | _critic_metrics([steps[1] for steps in both], trajectories)

    def token_rewards(self, trajectory: Trajectory) -> Tensor:
        """[length]: the KL penalty on each token, a turn's reward on its last, and the rest of the score last."""
        log_probs, reference = trajectory.log_probs, trajectory.reference_log_probs
        turn_rewards = [] if self.config.normalize_each_reward else trajectory.turn_rewards  # then only sums count
        earlier = [self.shape.factor * reward for reward in turn_rewards[:-1]]
        rest = trajectory.score - sum(earlier)
        rewards = token_rewards(rest, log_probs, log_probs if reference is None else reference, self.kl.coef)
        for end, reward in zip(accumulate(trajectory.turn_lengths), earlier, strict=False):
            rewards[end - 1] += reward
        return rewards

    def advantages(self, trajectories: Sequence[Trajectory]) -> list[Tensor]:
        """Each trajectory has its `values` and `returns` by now."""
        advantages = [trajectory.returns - trajectory.values for trajectory in trajectories]
        return whiten(advantages) if self.config.whiten_advantages else advantages

    def metrics_without_update(self) -> dict[str, float]:
        return super().metrics_without_update() | {"value_loss": math.nan}

    def load_models(self) -> dict[str, Handle]:
        engines, rate = super().load_models(), self.config.critic_lr
        self.critic_engine: Handle = self.assembly.prepare(
            "critic", CriticNetwork, rate, self.optimizer_steps, "critic"
        )
        return engines | {"critic": self.critic_engine}


def _update_critic(critic: TrainingEngine, minibatches: list[list[Trajectory]], clip: float) -> list[StepStats]:
    return [_critic_step(critic, minibatch, clip) for minibatch in minibatches]


def _critic_step(critic: TrainingEngine, minibatch: list[Trajectory], clip: float) -> StepStats:
    owners, tokens = owners_of(minibatch), sum(trajectory.length for trajectory in minibatch)

    def loss(values: Tensor, rows: TokenBatch[Row]) -> Loss:
        batch = TrajectoryBatch.of(rows, owners)
        old_values = batch.join([trajectory.values for trajectory in batch.trajectories])
        returns = batch.join([trajectory.returns for trajectory in batch.trajectories])
        return Loss(value_loss(values, old_values, returns, clip).sum() / tokens)

    return critic.step(critic.micro_batches(critic.share([trajectory.rows for trajectory in minibatch])), loss)


def _critic_metrics(steps: list[StepStats], trajectories: list[Trajectory]) -> dict[str, float]:
    metrics = {
        "value_loss": fmean(stats.metrics["loss"] for stats in steps),
        "critic_grad_norm": fmean(stats.grad_norm for stats in steps),
    }
    values = torch.cat([trajectory.values for trajectory in trajectories])
    returns = torch.cat([trajectory.returns for trajectory in trajectories])
    if (variance := returns.var(correction=0)) > 1e-8:
        metrics["explained_variance"] = 1 - ((returns - values).var(correction=0) / variance).item()
    return metrics
