"""The loop that all RL trainers share. An episode collects trajectories, and trains on them in minibatches."""

import logging
import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from itertools import groupby, repeat
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from coati.batch import Row
from coati.config import Dataset
from coati.config.left_out import is_left_out
from coati.config.options import each
from coati.config.rl import usual_max_kl
from coati.data import EncodedPrompt
from coati.distributed.workers import Pending
from coati.errors import UserError
from coati.objectives.losses import loss_weights, sampler_weights
from coati.objectives.shaping import KLController, RewardShaper, length_penalty, standardized_sum
from coati.rollout import Reply
from coati.runs.run import Result, Stop
from coati.seeding import cycled, derive, permutation
from coati.strategies import Handle, StepStats
from coati.trainer.actor_step import ActorStep, actor_metrics, policy_loss
from coati.trainer.arguments import require_shape
from coati.trainer.base import Report
from coati.trainer.batches import TrajectoryBatch
from coati.trainer.collector import report_cut_off, shown, summarize
from coati.trainer.rl_setup import RLSetup
from coati.trainer.stages import Stopwatch
from coati.trainer.teacher import Teacher
from coati.trajectory import Trajectory

log = logging.getLogger(__name__)

SMOOTHING = 0.9  # of the logged reward
MOST_ROLLOUT_GAP = 1.0  # far more than rounding explains


class RLTrainer(RLSetup):
    """The base of the RL trainers. An algorithm is three choices: `advantages`, `policy_losses` and `token_weights`."""

    smoothed: float | None  # the reward, for the log
    ahead: Pending[list[Reply]] | None  # with --overlap: the next episode's replies

    def fit(self, prompt_dataset: Dataset | None = None, eval_dataset: Dataset | None = None) -> Result:
        """Train, and export to `config.save_path`. Data that is left out comes from the config."""
        return self._fit(prompt_dataset=prompt_dataset, eval_dataset=eval_dataset)

    # The algorithm.

    @abstractmethod
    def advantages(self, trajectories: Sequence[Trajectory]) -> list[Tensor]:
        """An episode's trajectories, of all ranks -> for each, the advantage of each of its tokens [length]."""

    def policy_losses(self, log_probs: Tensor, batch: TrajectoryBatch) -> Tensor:
        """The policy's log-probability of each token [N] -> its loss [N]. By default, PPO's clipped surrogate."""
        return policy_loss(self.config, log_probs, batch)[0]

    def token_weights(self, minibatch: Sequence[Trajectory]) -> list[float]:
        """For each trajectory of an optimizer step, on all ranks, the weight of each of its tokens in the loss."""
        lengths = list(map(self._trained_tokens, minibatch))
        return loss_weights(lengths, self.config.loss_weighting, self.config.loss_divisor or 1)

    # An episode.

    def train_step(self) -> Report:
        watch, context = Stopwatch(), self.collector.context
        context.step, context.total_steps, context.epoch = (
            self.step,
            self.total_steps,
            self.order.passes_after(self.step),
        )
        sampled, kept = self.collect(self.step + 1, watch)
        return self.learn(sampled, watch, kept)

    def collect(self, episode: int, watch: Stopwatch) -> tuple[list[Trajectory], list[Trajectory]]:
        """All that is sampled, and those of them that are to be trained on."""
        prompts = self.prompts_of(episode)
        with watch("generate"):
            own = self.collector.generate(prompts, self.seed_of(episode), self.group_size, self.ahead)
            self.start_next(episode)
        with watch("score"):
            trajectories = self.score(prompts, own)
        return trajectories, trajectories

    def score(self, prompts: Sequence[EncodedPrompt], own: list[Trajectory]) -> list[Trajectory]:
        """This rank's new trajectories -> those of all ranks, with their rewards and the frozen models' log-probs."""
        return self.collector.score(prompts, own)

    def learn(self, sampled: list[Trajectory], watch: Stopwatch, kept: list[Trajectory] | None = None) -> Report:
        finite = [trajectory for trajectory in (sampled if kept is None else kept) if trajectory.is_finite]
        metrics = self.summarize(sampled)
        metrics |= {"kl_coef": self.kl.coef} if self.config.reference else {}
        metrics |= self.metrics_without_update()
        if lost := metrics["non_finite_samples"]:
            log.warning("Episode %d: left out %d samples with a non-finite reward or log-prob.", self.step + 1, lost)
        self.stop = self._reason_to_stop(metrics)
        if self.stop is None and finite:
            self.set_scores(finite)
            metrics |= self.update(finite, watch)
            self.kl.update(metrics.get("kl", 0.0), len(finite))
        elif self.stop is None:
            self.count()
        metrics["reward_smoothed"] = self._smooth(metrics["reward"])
        times = watch.metrics(len(sampled), sum(trajectory.length for trajectory in sampled))
        return Report(metrics | {"time/update": 0.0} | times, list(map(shown, sampled)))

    def set_scores(self, trajectories: Sequence[Trajectory]) -> None:
        """Shape the rewards."""
        config = self.config
        rewards = torch.tensor([trajectory.reward for trajectory in trajectories], dtype=torch.float64)
        if config.normalize_each_reward:
            groups = self.groups(trajectories)
            parts = [[list(own.reward_parts.values()) or [own.reward] for own in group] for group in groups]
            rewards = torch.cat(
                [standardized_sum(rewards.new_tensor(rows), each(config.reward_weights)) for rows in parts]
            )
        scores = self.shape(rewards, torch.tensor([trajectory.ended for trajectory in trajectories]))
        for trajectory, score in zip(trajectories, scores.tolist(), strict=True):
            trajectory.score = score - self._length_penalty(trajectory)

    def update(self, trajectories: list[Trajectory], watch: Stopwatch) -> dict[str, float]:
        """Make an episode's optimizer steps, and give their metrics."""
        steps = []
        with watch("update"):
            self.set_advantages(trajectories)
            for minibatch in self.minibatches(trajectories):
                steps.append(self.update_actor(minibatch, self.kl.coef))
                self.count(steps[-1])
        return actor_metrics(steps)

    def set_advantages(self, trajectories: Sequence[Trajectory]) -> None:
        """An importance weight on each makes up for a sampler that was not quite this policy."""
        advantages = list(self.advantages(trajectories))
        if len(advantages) != len(trajectories):
            raise UserError(f"advantages must return one tensor for each of the {len(trajectories)} trajectories.")
        for trajectory, own in zip(trajectories, advantages, strict=True):
            weights = sampler_weights(
                trajectory.sampler_gaps, self.config.importance_correction, self.config.importance_cap
            )
            trajectory.advantages = require_shape(own, weights, "For each trajectory, advantages").float() * weights

    def minibatches(self, trajectories: Sequence[Trajectory]) -> list[list[Trajectory]]:
        """Those of all passes over the episode."""
        config, count = self.config, len(trajectories)
        size, minibatches = config.train_batch_size * self.run.ranks, []
        for epoch in range(config.num_update_steps):
            order = [trajectories[i] for i in permutation(count, config.seed, "minibatches", self.step + 1, epoch)]
            minibatches += [order[start : start + size] for start in range(0, count, size)]
        return minibatches

    def update_actor(
        self, minibatch: list[Trajectory], kl_coef: float = 0.0, teacher: Teacher | None = None
    ) -> StepStats:
        """A trajectory that adds nothing to the gradient gets no pass, but counts in the others' weights."""
        is_own_loss = getattr(self.policy_losses, "__func__", None) is not RLTrainer.policy_losses
        learns_without_advantage = kl_coef or self.config.entropy_coef or is_own_loss or teacher
        weights = {
            trajectory: weight
            for trajectory, weight in zip(minibatch, self.token_weights(minibatch), strict=True)
            if self._trained_tokens(trajectory) and (learns_without_advantage or trajectory.advantages.any())
        }
        tokens, ptx = sum(map(self._trained_tokens, minibatch)), self._ptx_examples()
        stats = ActorStep(self.config, self.policy_losses, weights, tokens, kl_coef, ptx, teacher).run(self.engine)
        self.callbacks.call("on_step", self.engine.steps, stats.summary())
        return stats

    def evaluate(self) -> Report:
        if not (prompts := self.data.held_out):
            return Report()
        trajectories = self.score(prompts, self.collector.generate(prompts, derive(self.config.seed, "evaluation"), 1))
        return Report(self.summarize(trajectories), list(map(shown, trajectories)))

    def finish(self) -> Result:
        result = super().finish()
        if rates := [rate for line in result.metrics if (rate := line.get("eos_rate")) is not None and rate >= 0]:
            report_cut_off(1 - fmean(rates), self.assembly.lengths)
        return result

    # Its parts.

    def prompts_of(self, episode: int) -> list[EncodedPrompt]:
        return self.order.of_episode(episode)

    def seed_of(self, episode: int) -> int:
        return derive(self.config.seed, "episode", episode)

    def start_next(self, episode: int) -> None:
        """With --overlap, the rollout goes on to the episode after this one."""
        self.ahead = None
        if self.config.overlap and episode < self.total_steps and not self.order.is_used_up_after(episode):
            self.ahead = self.collector.start(self.prompts_of(episode + 1), self.seed_of(episode + 1), self.group_size)

    def groups(self, trajectories: Sequence[Trajectory]) -> list[list[Trajectory]]:
        """The trajectories of each prompt, in order; with one sample a prompt, all as one group.

        In training, a group lacks those whose reward was not finite.
        """
        if self.group_size == 1:
            return [list(trajectories)]
        return [list(group) for _, group in groupby(trajectories, lambda own: own.index // self.group_size)]

    def summarize(self, trajectories: Sequence[Trajectory]) -> dict[str, float]:
        return self.collector.logged_metrics() | summarize(trajectories)

    def metrics_without_update(self) -> dict[str, float]:
        unknown = ("lr", "grad_norm", "policy_loss", "clip_fraction", "first_ratio_error")
        return {**dict.fromkeys(unknown, math.nan), "optimizer_steps": 0}

    @property
    def done(self) -> bool:
        return super().done or self.order.is_used_up_after(self.step)

    def _trained_tokens(self, trajectory: Trajectory) -> int:
        return 0 if self.config.mask_truncated_completions and not trajectory.ended else trajectory.length

    def _length_penalty(self, trajectory: Trajectory) -> float:
        """That of the turn which comes nearest to its own limit. After a long prompt, that limit is lower."""
        config, lengths = self.config, self.assembly.lengths
        if not config.soft_length_penalty:
            return 0.0
        starts = trajectory.turn_starts if config.data_version > 2 else [0] * len(trajectory.turn_lengths)
        limits = [max(1, min(lengths.reply, lengths.total - start)) for start in starts]
        return max(map(length_penalty, trajectory.turn_lengths, limits, repeat(config.soft_length_penalty)))

    def _reason_to_stop(self, metrics: Mapping[str, float]) -> Stop | None:
        config = self.config
        is_same_policy = not (config.overlap or config.top_k or config.top_p < 1)
        if is_same_policy and (gap := metrics.get("rollout_gap", 0)) > MOST_ROLLOUT_GAP:
            problem = f"The rollout engine is {gap:.1f} nats a token from the actor, so it does not run the same model"
            return Stop(f"{problem}. Use --rollout native.", failed=True)
        most = usual_max_kl(metrics["response_length"]) if is_left_out(config.max_kl) else config.max_kl
        if config.kl_coef > 0 and (kl := metrics.get("kl", 0.0)) > most:
            cure = "Raise --kl_coef or lower --lr; or raise --max_kl if this much is meant"
            return Stop(f"KL ran away: {kl:.1f} nats a sequence is above --max_kl {most:g}. {cure}.")
        return None

    def _ptx_examples(self) -> list[Sequence[Row]]:
        size = self.config.ptx_batch_size * self.run.ranks if self.data.ptx and self.config.ptx_coef else 0
        order = cycled(len(self.data.ptx), self.engine.steps * size, size, self.config.seed, "ptx")
        return [self.data.ptx[index] for index in order]

    def _smooth(self, reward: float) -> float:
        if math.isfinite(reward):
            self.smoothed = reward if self.smoothed is None else SMOOTHING * self.smoothed + (1 - SMOOTHING) * reward
        return math.nan if self.smoothed is None else self.smoothed

    # What is carried from one episode to the next.

    def load_models(self) -> dict[str, Handle]:
        config = self.config
        self.kl = KLController(float(config.kl_coef), config.kl_target, config.kl_horizon)
        self.shape = RewardShaper(
            config.normalize_rewards, config.reward_scale, config.reward_clip, config.missing_eos_penalty
        )
        self.smoothed = self.ahead = None
        return super().load_models()

    def state(self) -> dict[str, Any]:
        own = {"kl_coef": self.kl.coef, "rewards": asdict(self.shape), "smoothed": self.smoothed}
        own["replaced_prompts"] = self.order.replaced
        if ahead := self.ahead:  # the weights that wrote these replies are in no checkpoint
            own["ahead"] = lambda: list(map(asdict, ahead()))
        return super().state() | own

    def restore(self, state: Mapping[str, Any]) -> None:
        super().restore(state)
        self.kl.coef, self.smoothed = state["kl_coef"], state["smoothed"]
        self.order.replaced = state.get("replaced_prompts", 0)
        self.shape = replace(self.shape, **state["rewards"])
        if self.config.overlap and (replies := [Reply(**reply) for reply in state.get("ahead", ())]):
            self.ahead = lambda: replies
