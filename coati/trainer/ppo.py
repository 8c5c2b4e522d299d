"""PPO: a critic turns rewards into an advantage for each token."""

import math
from collections.abc import Sequence
from statistics import fmean

import torch
from torch import Tensor

from coati.batch import Row
from coati.config import PPOConfig
from coati.objectives.advantages import gae, token_rewards, whiten
from coati.strategies import Engine, Handle, LossFunction, StepStats, TrainingEngine
from coati.trainer.base import trained_tokens
from coati.trainer.experience import Collector, Sample
from coati.trainer.on_policy import OnPolicyTrainer, PromptData, actor_metrics
from coati.trainer.rl_losses import CriticLoss, Experience, FirstCriticLoss, Rewarded, Valued
from coati.trainer.stages import Stopwatch


class PPOTrainer(OnPolicyTrainer):
    config: PPOConfig

    def __init__(
        self,
        config: PPOConfig,
        actor: TrainingEngine,
        critic: Handle,
        collector: Collector,
        data: PromptData,
        ranks: int,
    ) -> None:
        super().__init__(config, actor, collector, data, ranks)
        self.critic = self.engines["critic"] = critic

    def train_on(self, samples: list[Sample], scores: list[float], watch: Stopwatch) -> dict[str, float]:
        config, minibatches = self.config, self.minibatches(len(samples))
        rows = [self._rewarded(index, *pair) for index, pair in enumerate(zip(samples, scores, strict=True))]
        # The first minibatch needs no pass for its values: the critic's first step computes those very numbers.
        # A critic on other workers makes that pass all the same, so that the actor need not wait for its step.
        first = [rows[index] for index in minibatches[0]] if isinstance(self.critic, Engine) else []
        with watch("score"):
            others = sorted(set(rows) - set(first), key=lambda row: row.index)
            values = dict(zip(others, self.critic.submit(Engine.infer_together, others)(), strict=True))
        with watch("update"):
            critic = [self._first_step(first, values)] if first else []
            advantages = gae([row.rewards for row in rows], [values[r] for r in rows], config.gamma, config.gae_lambda)
            valued = [
                Valued(r.tokens, r.trained, values[r], values[r] + a) for r, a in zip(rows, advantages, strict=True)
            ]
            advantages = whiten(advantages) if config.whiten_advantages else advantages
            experience = [Experience.of(*pair, config.importance_cap) for pair in zip(samples, advantages, strict=True)]
            waiting = [[valued[index] for index in minibatch] for minibatch in minibatches[len(critic) :]]
            rest = self.critic.submit(_critic_steps, waiting, config.value_clip_range)
            actor = [self.update_actor([experience[index] for index in minibatch]) for minibatch in minibatches]
            critic += rest()
        for steps in zip(actor, critic, strict=True):
            self.count(*steps)
        return actor_metrics(actor) | _critic_metrics(critic, valued)

    def no_update(self) -> dict[str, float]:
        return super().no_update() | {"value_loss": math.nan}

    def _rewarded(self, index: int, sample: Sample, score: float) -> Rewarded:
        log_probs, reference = torch.tensor(sample.reply.log_probs), torch.tensor(sample.reference_log_probs)
        rewards = token_rewards(score, log_probs, reference, self.kl.coef)
        return Rewarded(sample.row.tokens, sample.row.trained, index, rewards)

    def _first_step(self, rows: list[Rewarded], values: dict[Rewarded, Tensor]) -> StepStats:
        """It adds these rows' `values`."""
        loss = FirstCriticLoss(trained_tokens(rows), self.config.gamma, self.config.gae_lambda, seen={})
        stats = self.critic.submit(_critic_step, rows, loss)()
        seen = {index: row for part in self.world.gather(loss.seen) for index, row in part.items()}
        values.update({row: torch.tensor(seen[row.index]) for row in rows})
        return stats


def _critic_steps(critic: TrainingEngine, minibatches: list[list[Valued]], clip: float) -> list[StepStats]:
    return [_critic_step(critic, rows, CriticLoss(trained_tokens(rows), clip)) for rows in minibatches]


def _critic_step(critic: TrainingEngine, rows: Sequence[Row], loss: LossFunction) -> StepStats:
    return critic.step(critic.micro_batches(critic.share([[row] for row in rows])), loss)


def _critic_metrics(steps: list[StepStats], rows: list[Valued]) -> dict[str, float]:
    metrics = {
        "value_loss": fmean(stats.metrics["loss"] for stats in steps),
        "critic_grad_norm": fmean(stats.grad_norm for stats in steps),
    }
    values, returns = torch.cat([row.values for row in rows]), torch.cat([row.returns for row in rows])
    if (variance := returns.var(correction=0)) > 1e-8:
        metrics["explained_variance"] = 1 - ((returns - values).var(correction=0) / variance).item()
    return metrics
