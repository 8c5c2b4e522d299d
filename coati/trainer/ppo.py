"""PPO: a critic learns the value of each state, and so turns a reply's reward into an advantage for each token."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from torch import Tensor

from coati.assembly.arguments import require_model
from coati.config import PPOConfig
from coati.errors import UserError
from coati.models import Actor, Critic, CriticNetwork
from coati.models.model import default_critic
from coati.objectives.advantages import gae, token_rewards, whiten
from coati.strategies import Handle, Loss, Strategy
from coati.trainer.actor_step import ActorOutputs, actor_metrics
from coati.trainer.base import Report
from coati.trainer.batches import TrajectoryBatch
from coati.trainer.callbacks import Callback
from coati.trainer.critic_step import CriticUpdate, critic_metrics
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

    def train_step(self) -> Report:
        """One episode: sample a reply to each prompt, shape the rewards, and `update`."""
        watch = Stopwatch()
        return self.learn(self.sample(self.order.draw(self.step + 1), watch), watch)

    def update(self, trajectories: list[Trajectory], watch: Stopwatch) -> dict[str, float]:
        minibatches = self.minibatches(trajectories)
        critic = CriticUpdate(self.critic_engine, minibatches, self.returns, self.config.value_clip_range)

        # 1. The critic's value of each state, and the returns that it should have predicted.
        #    To save a forward pass, a critic on these ranks also makes its first step here.
        values = critic.values(trajectories, watch)
        with watch("update"):
            for trajectory, value, returns in zip(
                trajectories, values, self.returns(trajectories, values), strict=True
            ):
                trajectory.values, trajectory.returns = value, returns

            # 2. The advantages.
            self.set_advantages(trajectories)

            # 3. A step of the actor on each minibatch, and the critic's remaining steps.
            finish_critic_steps = critic.start_steps()
            actor_steps = [self.update_actor(minibatch) for minibatch in minibatches]
            critic_steps = finish_critic_steps()

        for steps in zip(actor_steps, critic_steps, strict=True):
            self.count_update(*steps)
        return actor_metrics(actor_steps) | critic_metrics(critic_steps, trajectories)

    def token_rewards(self, trajectory: Trajectory) -> Tensor:
        """The reward of each token [length]: the KL penalty, plus a turn's reward on the token that ends the turn.

        The last token gets what is left of the trajectory's score.
        """
        log_probs, reference = trajectory.log_probs, trajectory.reference_log_probs
        turn_rewards = [] if self.config.normalize_each_reward else trajectory.turn_rewards  # then only sums count
        earlier_turns = [self.shapers[trajectory.task].factor * reward for reward in turn_rewards[:-1]]
        last = trajectory.score - sum(earlier_turns)
        rewards = token_rewards(last, log_probs, log_probs if reference is None else reference, self.kl.coef)
        for end, reward in zip(accumulate(trajectory.turn_lengths), earlier_turns, strict=False):
            rewards[end - 1] += reward
        return rewards

    def returns(self, trajectories: Sequence[Trajectory], values: Sequence[Tensor]) -> list[Tensor]:
        """The return from each token on [length], by generalized advantage estimation from its value [length]."""
        rewards = [self.token_rewards(trajectory) for trajectory in trajectories]
        estimates = gae(rewards, values, self.config.gamma, self.config.gae_lambda)
        return [value + estimate for value, estimate in zip(values, estimates, strict=True)]

    def advantages(self, trajectories: Sequence[Trajectory]) -> list[Tensor]:
        """How much better each token turned out than the critic expected."""
        advantages = [trajectory.returns - trajectory.values for trajectory in trajectories]
        return whiten(advantages) if self.config.whiten_advantages else advantages

    def actor_loss(self, actor: ActorOutputs, batch: TrajectoryBatch) -> Loss:
        """-min(ratio * advantage, clip(ratio) * advantage), over the tokens. The KL penalty is in the advantages."""
        policy_loss = self.policy_loss(actor, batch)
        return Loss(policy_loss, {"policy_loss": policy_loss})

    def loss_names(self) -> list[str]:
        return [*super().loss_names(), "value_loss"]

    def load_models(self) -> dict[str, Handle]:
        engines = super().load_models()
        self.critic_engine: Handle = self.load_trained("critic", CriticNetwork)
        return engines | {"critic": self.critic_engine}
