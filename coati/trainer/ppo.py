"""PPO: a critic turns rewards into an advantage for each token."""

import math
from collections.abc import Sequence
from statistics import fmean

import torch
from torch import Tensor

from coati.config import PPOConfig
from coati.objectives.advantages import gae, token_rewards, whiten
from coati.strategies import LossFunction, StepStats, TrainingEngine
from coati.trainer.base import my_share, trained_tokens
from coati.trainer.experience import Collector, Sample
from coati.trainer.on_policy import OnPolicyTrainer, PPOData, actor_metrics
from coati.trainer.rl_losses import CriticLoss, Experience, FirstCriticLoss, Rewarded, Valued
from coati.trainer.stages import Stopwatch


class PPOTrainer(OnPolicyTrainer):
    config: PPOConfig

    def __init__(
        self,
        config: PPOConfig,
        actor: TrainingEngine,
        critic: TrainingEngine,
        collector: Collector,
        data: PPOData,
        ranks: int,
    ) -> None:
        super().__init__(config, actor, collector, data, ranks)
        self.critic = self.engines["critic"] = critic

    def train_on(self, samples: list[Sample], scores: list[float], watch: Stopwatch) -> dict[str, float]:
        config, minibatches = self.config, self.minibatches(len(samples))
        rows = [self._rewarded(index, *pair) for index, pair in enumerate(zip(samples, scores, strict=True))]
        values, first = self._values_and_first_step(rows, minibatches[0], watch)
        with watch("update"):
            advantages = gae([row.rewards for row in rows], values, config.gamma, config.gae_lambda)
            valued = [Valued(r.tokens, r.trained, v, v + a) for r, v, a in zip(rows, values, advantages, strict=True)]
            experience = list(
                map(Experience.of, samples, whiten(advantages) if config.whiten_advantages else advantages)
            )
            actor, critic = [], [first]
            for number, minibatch in enumerate(minibatches):
                actor.append(self.update_actor([experience[index] for index in minibatch]))
                if number > 0:
                    chosen = [valued[index] for index in minibatch]
                    critic.append(
                        self._update_critic(chosen, CriticLoss(trained_tokens(chosen), config.value_clip_range))
                    )
                self.count(actor[-1], critic[-1])
        return actor_metrics(actor) | _critic_metrics(critic, valued)

    def no_update(self) -> dict[str, float]:
        return super().no_update() | {"value_loss": math.nan}

    def _rewarded(self, index: int, sample: Sample, score: float) -> Rewarded:
        log_probs, reference = torch.tensor(sample.reply.log_probs), torch.tensor(sample.reference_log_probs)
        rewards = token_rewards(score, log_probs, reference, self.kl.coef)
        return Rewarded(sample.row.tokens, sample.row.trained, index, rewards)

    def _values_and_first_step(
        self, rows: list[Rewarded], first: Sequence[int], watch: Stopwatch
    ) -> tuple[list[Tensor], StepStats]:
        """The first minibatch needs no pass for its values: the critic's first step computes those very numbers."""
        chosen, others = [rows[index] for index in first], sorted(set(range(len(rows))) - set(first))
        with watch("score"):
            mine = self.world.share(others, lambda index: len(rows[index].tokens))
            own = dict(zip(mine, (row.tolist() for row in self.critic.infer([rows[i] for i in mine])), strict=True))
        with watch("update"):
            loss = FirstCriticLoss(trained_tokens(chosen), self.config.gamma, self.config.gae_lambda, own)
            stats = self._update_critic(chosen, loss)
            values = {index: row for part in self.world.gather(own) for index, row in part.items()}
        return [torch.tensor(values[index]) for index in range(len(rows))], stats

    def _update_critic(self, rows: Sequence[Rewarded | Valued], loss: LossFunction) -> StepStats:
        return self.critic.step(self.critic.micro_batches(my_share(self.critic, [[row] for row in rows])), loss)


def _critic_metrics(steps: list[StepStats], rows: list[Valued]) -> dict[str, float]:
    metrics = {
        "value_loss": fmean(stats.metrics["loss"] for stats in steps),
        "critic_grad_norm": fmean(stats.grad_norm for stats in steps),
    }
    values, returns = torch.cat([row.values for row in rows]), torch.cat([row.returns for row in rows])
    if (variance := returns.var(correction=0)) > 1e-8:
        metrics["explained_variance"] = 1 - ((returns - values).var(correction=0) / variance).item()
    return metrics
