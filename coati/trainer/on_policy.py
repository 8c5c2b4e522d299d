"""The loop that PPO and GRPO share. An episode collects samples, and trains on them in minibatches."""

import logging
import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from statistics import fmean
from typing import Any

import torch

from coati.batch import Row
from coati.config import RLConfig
from coati.data import EncodedPrompt
from coati.data.splits import PromptData
from coati.distributed.workers import Pending
from coati.objectives.shaping import KLController, RewardShaper
from coati.rollout import Reply
from coati.seeding import cycled, derive, permutation
from coati.strategies import StepStats, TrainingEngine
from coati.trainer.base import Report, Stop, Trainer, trained_tokens
from coati.trainer.experience import Collector, Sample, summarize
from coati.trainer.rl_losses import ActorLoss, Experience
from coati.trainer.stages import Stopwatch

log = logging.getLogger(__name__)

SMOOTHING = 0.9  # of the logged reward
MOST_ROLLOUT_GAP = 1.0  # far more than rounding explains


def optimizer_steps(config: RLConfig) -> int:
    samples = config.num_collect_steps * config.experience_batch_size
    return config.num_episodes * config.num_update_steps * math.ceil(samples / config.train_batch_size)


class OnPolicyTrainer(Trainer):
    def __init__(
        self, config: RLConfig, actor: TrainingEngine, collector: Collector, data: PromptData, ranks: int
    ) -> None:
        """The batch flags count for each of `ranks`."""
        super().__init__({"actor": actor}, config.num_episodes, config.eval_every)
        self.config, self.actor, self.collector, self.data, self.ranks = config, actor, collector, data, ranks
        self.kl = KLController(config.kl_coef, config.kl_target, config.kl_horizon)
        self.shape = RewardShaper(
            config.normalize_rewards, config.reward_scale, config.reward_clip, config.missing_eos_penalty
        )
        self.smoothed: float | None = None
        self.ahead: Pending[list[Reply]] | None = None  # with --overlap: the next episode's replies

    @property
    def group_size(self) -> int:
        """Samples for each prompt."""
        return 1

    @abstractmethod
    def train_on(self, samples: list[Sample], scores: list[float], watch: Stopwatch) -> dict[str, float]:
        """Make an episode's optimizer steps on these finite samples, whose rewards have been shaped into `scores`."""

    def train_step(self, step: int) -> Report:
        watch, prompts = Stopwatch(), self.prompts_of(step)
        with watch("generate"):
            replies = (self.ahead or self.collector.start(prompts, self.seed_of(step), self.group_size))()
            self.ahead = None
            if self.config.overlap and step < self.total_steps:
                self.ahead = self.collector.start(self.prompts_of(step + 1), self.seed_of(step + 1), self.group_size)
        with watch("score"):
            samples = self.collector.judge(prompts, replies, self.group_size)
        return self.learn(samples, watch)

    def prompts_of(self, episode: int) -> list[EncodedPrompt]:
        count = self.config.num_collect_steps * self.config.experience_batch_size * self.ranks // self.group_size
        order = cycled(len(self.data.prompts), (episode - 1) * count, count, self.config.seed, "prompts")
        return [prompt for index in order for prompt in [self.data.prompts[index]] * self.group_size]

    def seed_of(self, episode: int) -> int:
        return derive(self.config.seed, "episode", episode)

    def learn(self, samples: list[Sample], watch: Stopwatch) -> Report:
        config, sound = self.config, [sample for sample in samples if sample.is_finite]
        metrics = {**summarize(samples), "kl_coef": self.kl.coef, **self.no_update()}
        if lost := len(samples) - len(sound):
            log.warning("Episode %d: left out %d samples with a non-finite reward or log-prob.", self.step + 1, lost)
        is_same_policy = not (config.overlap or config.top_k or config.top_p < 1)
        if is_same_policy and (gap := metrics.get("rollout_gap", 0)) > MOST_ROLLOUT_GAP:
            problem = f"The rollout engine is {gap:.1f} nats a token from the actor, so it does not run the same model"
            self.stop = Stop(f"{problem}. Use --rollout native.", failed=True)
        elif config.kl_coef > 0 and (kl := metrics["kl"]) > config.max_kl:
            cure = "Raise --kl_coef or lower --lr; or raise --max_kl if this much is meant"
            self.stop = Stop(f"KL ran away: {kl:.1f} nats a sequence is above --max_kl {config.max_kl:g}. {cure}.")
        elif not sound:
            self.count()
        else:
            raw = torch.tensor([sample.score.total for sample in sound], dtype=torch.float64)
            scores = self.shape(raw, torch.tensor([sample.reply.ended for sample in sound])).tolist()
            metrics |= self.train_on(sound, scores, watch)
            self.kl.update(metrics["kl"], len(sound))
        metrics["reward_smoothed"] = self._smooth(metrics["reward"])
        times = {"time/update": 0.0} | watch.metrics(len(samples), trained_tokens([s.row for s in samples]))
        return Report(metrics | times, [sample.shown() for sample in samples])

    def evaluate(self) -> Report:
        if not self.data.held_out:
            return Report()
        samples = self.collector.collect(self.data.held_out, derive(self.config.seed, "evaluation"))
        return Report(summarize(samples), [sample.shown() for sample in samples])

    def minibatches(self, samples: int) -> list[Sequence[int]]:
        size, passes = self.config.train_batch_size * self.ranks, range(self.config.num_update_steps)
        orders = (permutation(samples, self.config.seed, "minibatches", self.step + 1, epoch) for epoch in passes)
        return [order[start : start + size] for order in orders for start in range(0, samples, size)]

    def update_actor(self, minibatch: list[Experience], kl_coef: float = 0.0) -> StepStats:
        config, ptx = self.config, self._ptx_rows()
        mine, my_ptx = (self.actor.share([[row] for row in rows]) for rows in (minibatch, ptx))
        batches = self.actor.micro_batches(mine, config.temperature) + self.actor.micro_batches(my_ptx)
        ptx_coef = config.ptx_coef if ptx else 0.0
        loss = ActorLoss(trained_tokens(minibatch), config.clip_range, kl_coef, trained_tokens(ptx), ptx_coef)
        stats = self.actor.step(batches, loss)
        for callback in self.callbacks:
            callback.on_step(self.actor.steps, stats.summary())
        return stats

    def no_update(self) -> dict[str, float]:
        """The metrics of an episode without optimizer steps."""
        unknown = ("lr", "grad_norm", "policy_loss", "clip_fraction", "first_ratio_error")
        return {**dict.fromkeys(unknown, math.nan), "optimizer_steps": 0}

    @property
    def training_data(self) -> Sequence[Sequence[Any]]:
        return [self.data.prompts, self.data.ptx]

    def state(self) -> dict[str, Any]:
        own = {"kl_coef": self.kl.coef, "rewards": asdict(self.shape), "smoothed": self.smoothed}
        # The weights that wrote these replies are in no checkpoint.
        return super().state() | own | ({"ahead": list(map(asdict, self.ahead()))} if self.ahead else {})

    def restore(self, state: Mapping[str, Any]) -> None:
        super().restore(state)
        self.kl.coef, self.smoothed = state["kl_coef"], state["smoothed"]
        self.shape = replace(self.shape, **state["rewards"])
        if self.config.overlap and (replies := [Reply(**reply) for reply in state.get("ahead", ())]):
            self.ahead = lambda: replies

    def _ptx_rows(self) -> list[Row]:
        size = self.config.ptx_batch_size * self.ranks if self.data.ptx and self.config.ptx_coef else 0
        order = cycled(len(self.data.ptx), self.actor.steps * size, size, self.config.seed, "ptx")
        return [row for index in order for row in self.data.ptx[index]]

    def _smooth(self, reward: float) -> float:
        if math.isfinite(reward):
            self.smoothed = reward if self.smoothed is None else SMOOTHING * self.smoothed + (1 - SMOOTHING) * reward
        return math.nan if self.smoothed is None else self.smoothed


def actor_metrics(steps: Sequence[StepStats]) -> dict[str, float]:
    """Means over an episode's optimizer steps."""
    keys = [key for key in ("policy_loss", "clip_fraction", "kl_loss", "ptx_loss") if key in steps[0].metrics]
    return {
        "lr": steps[0].lr,
        "grad_norm": fmean(stats.grad_norm for stats in steps),
        **{key: fmean(stats.metrics[key] for stats in steps) for key in keys},
        "first_ratio_error": steps[0].metrics["ratio_error"],
        "optimizer_steps": sum(not stats.skipped for stats in steps),
    }
