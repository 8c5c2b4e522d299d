"""PPO. An episode collects samples, turns them into advantages, and trains on them in minibatches."""

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

import torch

from coati.batch import Row
from coati.config import PPOConfig
from coati.data import EncodedPrompt
from coati.objectives.advantages import gae, token_rewards, whiten
from coati.objectives.shaping import KLController, RewardShaper
from coati.seeding import cycled, derive, permutation
from coati.strategies import StepStats, TrainingEngine
from coati.tracking import Tracker
from coati.trainer.base import Stop, Trainer
from coati.trainer.experience import Collector, Sample, Stopwatch, summarize
from coati.trainer.ppo_losses import ActorLoss, CriticLoss, Experience

log = logging.getLogger(__name__)

LOGGED_SAMPLES = 8


@dataclass(frozen=True)
class PPOData:
    prompts: Sequence[EncodedPrompt]
    held_out: Sequence[EncodedPrompt] = ()
    ptx: Sequence[Row] = ()


def optimizer_steps(config: PPOConfig) -> int:
    samples = config.num_collect_steps * config.experience_batch_size
    return config.num_episodes * config.num_update_steps * math.ceil(samples / config.train_batch_size)


class PPOTrainer(Trainer):
    def __init__(
        self, config: PPOConfig, actor: TrainingEngine, critic: TrainingEngine, collector: Collector, data: PPOData
    ) -> None:
        super().__init__(config.num_episodes, config.eval_every)
        self.config, self.actor, self.critic, self.collector, self.data = config, actor, critic, collector, data
        self.world = actor.world
        self.kl = KLController(config.kl_coef, config.kl_target, config.kl_horizon)
        self.shape = RewardShaper(
            config.normalize_rewards, config.reward_scale, config.reward_clip, config.missing_eos_penalty
        )

    def train_step(self, step: int, tracker: Tracker) -> dict[str, float]:
        config, watch = self.config, Stopwatch()
        with watch("total"):
            size = config.num_collect_steps * config.experience_batch_size * self.world.size
            order = cycled(len(self.data.prompts), (step - 1) * size, size, config.seed, "prompts")
            prompts = [self.data.prompts[index] for index in order]
            samples = self.collector.collect(prompts, derive(config.seed, "episode", step), self.critic.infer, watch)
            metrics = {**summarize(samples), "kl_coef": self.kl.coef}
            with watch("update"):
                metrics |= self._learn(step, prompts, samples, metrics["kl"])
        shown = zip(prompts, samples[:LOGGED_SAMPLES], strict=False)
        tracker.log_samples(
            step, ({"prompt": p.prompt.original, "completion": s.text, "reward": s.reward} for p, s in shown)
        )
        return metrics | watch.seconds

    def evaluate(self) -> dict[str, float]:
        if not self.data.held_out:
            return {}
        return summarize(self.collector.collect(self.data.held_out, derive(self.config.seed, "evaluation")))

    def _learn(self, step: int, prompts: list[EncodedPrompt], samples: list[Sample], kl: float) -> dict[str, float]:
        sound = [sample for sample in samples if sample.is_finite]
        if len(sound) < len(samples):
            lost = len(samples) - len(sound)
            log.warning("Episode %d: left out %d samples with a non-finite reward, log-prob or value.", step, lost)
        rounds = []
        if self.config.kl_coef > 0 and kl > self.config.max_kl:
            cure = "Raise --kl_coef or lower --lr; or raise --max_kl if this much is meant"
            self.stop = Stop(f"KL ran away: {kl:.1f} nats a sequence is above --max_kl {self.config.max_kl:g}. {cure}.")
        elif not sound:
            self.count()
        else:
            rounds = [self._update(batch) for batch in self._minibatches(step, self._experience(prompts, sound))]
            self.kl.update(kl, len(sound))
        return _update_metrics(rounds)

    def _experience(self, prompts: list[EncodedPrompt], samples: list[Sample]) -> list[Experience]:
        config = self.config
        raw = torch.tensor([sample.reward for sample in samples], dtype=torch.float64)
        scores = self.shape(raw, torch.tensor([sample.reply.ended for sample in samples])).tolist()
        log_probs = [torch.tensor(sample.reply.log_probs) for sample in samples]
        values = [torch.tensor(sample.values) for sample in samples]
        rewards = [
            token_rewards(score, own, torch.tensor(sample.reference_log_probs), self.kl.coef)
            for score, own, sample in zip(scores, log_probs, samples, strict=True)
        ]
        advantages = gae(rewards, values, config.gamma, config.gae_lambda)
        returns = [advantage + value for advantage, value in zip(advantages, values, strict=True)]
        if config.whiten_advantages:
            advantages = whiten(advantages)
        rows = [Row.reply(prompts[sample.index].tokens, sample.reply.tokens) for sample in samples]
        columns = zip(rows, log_probs, values, advantages, returns, strict=True)
        return [Experience(row.tokens, row.trained, *tensors) for row, *tensors in columns]

    def _minibatches(self, step: int, experience: list[Experience]) -> Iterator[list[Experience]]:
        size = self.config.train_batch_size * self.world.size
        for epoch in range(self.config.num_update_steps):
            order = permutation(len(experience), self.config.seed, "minibatches", step, epoch)
            for start in range(0, len(order), size):
                yield [experience[index] for index in order[start : start + size]]

    def _update(self, minibatch: list[Experience]) -> tuple[StepStats, StepStats]:
        config, ptx = self.config, self._ptx_rows()
        mine, my_ptx = ([[row] for row in self.world.share(rows, _length)] for rows in (minibatch, ptx))
        batches = self.actor.micro_batches(mine, config.temperature) + self.actor.micro_batches(my_ptx)
        loss = ActorLoss(_trained(minibatch), config.clip_range, _trained(ptx), config.ptx_coef if ptx else 0.0)
        actor = self.actor.step(batches, loss)
        critic = self.critic.step(self.critic.micro_batches(mine), CriticLoss(loss.tokens, config.value_clip_range))
        self.count(actor, critic)
        return actor, critic

    def _ptx_rows(self) -> list[Row]:
        size = self.config.ptx_batch_size * self.world.size if self.data.ptx and self.config.ptx_coef else 0
        order = cycled(len(self.data.ptx), self.actor.steps * size, size, self.config.seed, "ptx")
        return [self.data.ptx[index] for index in order]


def _update_metrics(rounds: list[tuple[StepStats, StepStats]]) -> dict[str, float]:
    """Means over an episode's optimizer steps."""
    if not rounds:
        unknown = ("lr", "grad_norm", "policy_loss", "value_loss", "clip_fraction", "first_ratio_error")
        return {**dict.fromkeys(unknown, math.nan), "optimizer_steps": 0}
    actor, critic = zip(*rounds, strict=True)
    keys = [key for key in ("policy_loss", "clip_fraction", "ptx_loss") if key in actor[0].metrics]
    return {
        "lr": actor[0].lr,
        "grad_norm": fmean(stats.grad_norm for stats in actor),
        **{key: fmean(stats.metrics[key] for stats in actor) for key in keys},
        "value_loss": fmean(stats.metrics["loss"] for stats in critic),
        "critic_grad_norm": fmean(stats.grad_norm for stats in critic),
        "first_ratio_error": actor[0].metrics["ratio_error"],
        "optimizer_steps": sum(not stats.skipped for stats in actor),
    }


def _length(row: Row) -> int:
    return len(row.tokens)


def _trained(rows: Sequence[Row]) -> int:
    return sum(len(row.trained) for row in rows)
