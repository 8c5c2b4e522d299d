"""PPO: a critic turns rewards into an advantage for each token."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from torch import Tensor

from coati.config import PPOConfig
from coati.errors import UserError
from coati.models import Actor, Critic, CriticNetwork
from coati.models.model import default_critic
from coati.objectives.advantages import gae, token_rewards, whiten
from coati.strategies import Engine, Handle, Strategy, TrainingEngine
from coati.trainer.actor_step import actor_metrics
from coati.trainer.base import require_model
from coati.trainer.batches import by_trajectory
from coati.trainer.callbacks import Callback
from coati.trainer.collector import portable
from coati.trainer.critic_step import critic_metrics, critic_steps, first_critic_step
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
        critic, clip = self.critic_engine, self.config.value_clip_range
        minibatches = self.minibatches(trajectories)

        # 1. The critic's value of each state, and the returns. A critic on these ranks values the first minibatch in
        #    its first step, which saves a forward pass. One on other workers would make the actor wait for that step.
        with watch("score"):
            first = minibatches[0] if isinstance(critic, TrainingEngine) else []
            others = [trajectory for trajectory in trajectories if trajectory not in first]
            values = critic.submit(Engine.infer_together, [row for other in others for row in other.rows])()
            self._set_values(others, by_trajectory(values, others))

        with watch("update"):
            steps = [critic.submit(first_critic_step, first, clip, self._set_values)()] if first else []

            # 2. The advantages.
            self.set_advantages(trajectories)

            # 3. Several passes in minibatches. A critic on other workers makes its steps beside the actor's.
            waiting = [list(map(portable, minibatch)) for minibatch in minibatches[len(steps) :]]
            later_steps = critic.submit(critic_steps, waiting, clip)
            actor_steps = [self.update_actor(minibatch) for minibatch in minibatches]
            steps += later_steps()

        for both in zip(actor_steps, steps, strict=True):
            self.count(*both)
        return actor_metrics(actor_steps) | critic_metrics(steps, trajectories)

    def _set_values(self, trajectories: Sequence[Trajectory], values: Sequence[Tensor]) -> None:
        """And the returns, by generalized advantage estimation."""
        rewards = [self.token_rewards(trajectory) for trajectory in trajectories]
        estimates = gae(rewards, values, self.config.gamma, self.config.gae_lambda) if trajectories else []
        for trajectory, value, estimate in zip(trajectories, values, estimates, strict=True):
            trajectory.values, trajectory.returns = value, value + estimate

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
