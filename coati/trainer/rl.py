"""What PPO, GRPO and distillation share. Read `grpo.py` first: it shows these parts in the order of their use.

An *episode* samples a batch of trajectories, and then trains on them in minibatches.
"""

import logging
import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import groupby

import torch
from torch import Tensor

from coati.assembly.arguments import require_shape
from coati.batch import Row
from coati.config import Dataset
from coati.config.options import each
from coati.config.rl import usual_max_kl
from coati.errors import UserError
from coati.migration import rules_of
from coati.objectives.losses import RATIOS, cispo_loss, clipped_loss, loss_weights, sampler_weights
from coati.objectives.shaping import length_penalty, standardized_sum
from coati.runs.run import Result, Stop
from coati.sampling import Draw
from coati.sampling.ahead import Playing
from coati.sampling.metrics import logged_samples, summarize_tasks
from coati.sampling.task import TaskPrompt
from coati.seeding import cycled, derive, permutation
from coati.strategies import Loss, StepStats
from coati.trainer.actor_step import ActorOutputs, ActorStep, actor_metrics
from coati.trainer.base import Report
from coati.trainer.batches import TrajectoryBatch
from coati.trainer.rl_setup import RLSetup
from coati.trainer.stages import Stopwatch
from coati.trainer.teacher import Teacher
from coati.trajectory import Trajectory

log = logging.getLogger(__name__)

SMOOTHING = 0.9  # of the logged reward
MOST_ROLLOUT_GAP = 1.0  # far more than rounding explains


class RLTrainer(RLSetup):
    """The base of the trainers that learn from the policy's own samples.

    To change the algorithm, override `set_scores`, `advantages`, `policy_losses` or `token_weights`.
    """

    def fit(self, prompt_dataset: Dataset | None = None, eval_dataset: Dataset | None = None) -> Result:
        """Train, and export to `config.save_path`. Data that is left out comes from the config."""
        return self._fit(prompt_dataset=prompt_dataset, eval_dataset=eval_dataset)

    # What each algorithm defines.

    @abstractmethod
    def update(self, trajectories: list[Trajectory], watch: Stopwatch) -> dict[str, float]:
        """Make an episode's optimizer steps, and give their metrics. Each trajectory has its `score`."""

    @abstractmethod
    def advantages(self, trajectories: Sequence[Trajectory]) -> list[Tensor]:
        """The advantage of each token [length], for each of the episode's trajectories on all ranks."""

    @abstractmethod
    def actor_loss(self, actor: ActorOutputs, batch: TrajectoryBatch) -> Loss:
        """A micro-batch's part of the actor's loss, with its terms for the log."""

    # Sampling.

    def sample(self, draw: Draw, watch: Stopwatch) -> list[Trajectory]:
        """The trajectories of all ranks for this episode's prompts, with their rewards."""
        with watch("generate"):
            written = self.sampler.write(draw, self.started)
            self.start_next_episode()
        with watch("score"):
            return self.score(draw, written)

    def score(self, draw: Draw, written: list[Trajectory]) -> list[Trajectory]:
        """Add rewards and log-probs to this rank's new trajectories, and give those of all ranks."""
        return self.sampler.score(draw, written)

    def start_next_episode(self) -> None:
        """With --overlap, the rollout writes the next episode while this one is trained on."""
        episode, self.started = self.step + 1, None
        if self.config.overlap and episode < self.total_steps and not self.order.is_used_up_after(episode):
            self.started = self.sampler.start(self.order.draw(episode + 1))

    def evaluate(self) -> Report:
        if not (prompts := [TaskPrompt(task, prompt) for task in self.tasks.values() for prompt in task.data.held_out]):
            return Report()
        if isinstance(self.started, Playing):  # it needs the workers' older weights, and the environments, to its end
            self.started.trajectories()
        draw = Draw(prompts, derive(self.config.seed, "evaluation"))
        trajectories = self.score(draw, self.sampler.write(draw))
        return Report(self.summarize(trajectories), logged_samples(trajectories, draw.group_size))

    def summarize(self, trajectories: Sequence[Trajectory]) -> dict[str, float]:
        return self.sampler.logged_metrics() | summarize_tasks(trajectories, list(self.tasks))

    # From rewards to advantages.

    def learn(self, sampled: list[Trajectory], watch: Stopwatch, kept: list[Trajectory] | None = None) -> Report:
        """Shape the rewards and `update`, unless the run must stop. `sampled` is logged, and `kept` is trained on."""
        finite = [trajectory for trajectory in (sampled if kept is None else kept) if trajectory.is_finite]
        metrics = self.summarize(sampled)
        if self.config.kl_coef:
            metrics["kl_coef"] = self.kl.coef
        metrics |= dict.fromkeys(["lr", "grad_norm", *self.loss_names(), "first_ratio_error"], math.nan)
        metrics["optimizer_steps"] = 0
        if lost := metrics["non_finite_samples"]:
            log.warning("Episode %d: left out %d samples with a non-finite reward or log-prob.", self.step + 1, lost)

        self.stop = self._reason_to_stop(metrics)
        if self.stop is None and finite:
            self.set_scores(finite)
            metrics |= self.update(finite, watch)
            self.kl.update(metrics.get("kl", 0.0), len(finite))
        elif self.stop is None:
            self.count_update()

        if self.ignores_sampler:  # the last digits of these depend on the agents' timing
            noisy = (key for key in metrics if key.endswith(("entropy", "rollout_gap", "first_ratio_error")))
            metrics |= {key: round(metrics[key], 4) for key in noisy}
        metrics["reward_smoothed"] = self._smooth(metrics["reward"])
        times = watch.metrics(len(sampled), sum(trajectory.length for trajectory in sampled))
        samples = logged_samples(sampled, self.settings.episodes.group_size)
        return Report(metrics | {"time/update": 0.0} | times, samples)

    def set_scores(self, trajectories: Sequence[Trajectory]) -> None:
        """Set each trajectory's `score`: its reward after normalizing, scaling, clipping and penalties."""
        for task, shaper in self.shapers.items():
            if not (members := [trajectory for trajectory in trajectories if trajectory.task == task]):
                continue
            rewards = torch.tensor([trajectory.reward for trajectory in members], dtype=torch.float64)
            if self.config.normalize_each_reward:
                rewards = torch.cat([self._standardized_rewards(group) for group in self.groups(members)])
            scores = shaper(rewards, torch.tensor([trajectory.ended for trajectory in members]))
            for trajectory, score in zip(members, scores.tolist(), strict=True):
                trajectory.score = score - self._length_penalty(trajectory)

    def groups(self, trajectories: Sequence[Trajectory]) -> list[list[Trajectory]]:
        """The trajectories of each prompt, in order. With one sample for each prompt, each task forms one group.

        In training, a group lacks the trajectories whose reward was not finite.
        """
        size = self.settings.episodes.group_size
        if size == 1:
            return [list(group) for _, group in groupby(trajectories, lambda trajectory: trajectory.task)]
        return [list(group) for _, group in groupby(trajectories, lambda trajectory: trajectory.index // size)]

    def set_advantages(self, trajectories: Sequence[Trajectory]) -> None:
        """Store `advantages`, times importance weights where another engine or older weights drew the tokens."""
        objective, advantages = self.settings.objective, list(self.advantages(trajectories))
        if len(advantages) != len(trajectories):
            raise UserError(f"advantages must return one tensor for each of the {len(trajectories)} trajectories.")
        for trajectory, values in zip(trajectories, advantages, strict=True):
            gaps = torch.zeros(trajectory.length) if self.ignores_sampler else trajectory.sampler_gaps
            weights = sampler_weights(gaps, objective.importance_correction, objective.importance_cap)
            trajectory.advantages = require_shape(values, weights, "For each trajectory, advantages").float() * weights

    # The actor's loss and its optimizer steps.

    def policy_losses(self, log_probs: Tensor, batch: TrajectoryBatch) -> Tensor:
        """The loss of each token [N], from the policy's log-probs [N]: PPO's clipped surrogate, or CISPO's loss."""
        objective, lengths = self.settings.objective, [trajectory.length for trajectory in batch.trajectories]
        ratios = RATIOS[objective.ratio](log_probs, batch.old_log_probs, lengths)
        if objective.policy_loss == "cispo":
            losses, is_clipped = cispo_loss(ratios, batch.advantages, log_probs, objective.ratio_cap)
        else:
            losses, is_clipped = clipped_loss(ratios, batch.advantages, objective.clip_range, objective.clip_range_high)
        batch.metrics["clip_fraction"] = is_clipped.sum()
        return losses

    def policy_loss(self, actor: ActorOutputs, batch: TrajectoryBatch) -> Tensor:
        """The weighted sum of `policy_losses`."""
        return actor.total(require_shape(self.policy_losses(actor.log_probs, batch), actor.log_probs, "policy_losses"))

    def token_weights(self, minibatch: Sequence[Trajectory]) -> list[float]:
        """The weight of each token in the loss, as one number for each trajectory of an optimizer step on all ranks."""
        objective = self.settings.objective
        return loss_weights(
            list(map(self._trained_tokens, minibatch)), objective.loss_weighting, objective.loss_divisor
        )

    def minibatches(self, trajectories: Sequence[Trajectory]) -> list[list[Trajectory]]:
        """Shuffle the trajectories into minibatches, once for each pass."""
        count, size, minibatches = len(trajectories), self.settings.episodes.minibatch_size, []
        for number in range(self.settings.episodes.passes):
            order = permutation(count, self.config.seed, "minibatches", self.step + 1, number)
            minibatches += [[trajectories[i] for i in order[start : start + size]] for start in range(0, count, size)]
        return minibatches

    def train_actor(self, trajectories: Sequence[Trajectory], teacher: Teacher | None = None) -> dict[str, float]:
        """Make an optimizer step on each minibatch, and give the mean metrics."""
        steps = []
        for minibatch in self.minibatches(trajectories):
            steps.append(self.update_actor(minibatch, teacher))
            self.count_update(steps[-1])
        return actor_metrics(steps)

    def update_actor(self, minibatch: list[Trajectory], teacher: Teacher | None = None) -> StepStats:
        """Make one optimizer step on `actor_loss`."""
        weighted = zip(minibatch, self.token_weights(minibatch), strict=True)
        weights = {trajectory: weight for trajectory, weight in weighted if self._needs_pass(trajectory, weight)}
        tokens = sum(map(self._trained_tokens, minibatch))
        step = ActorStep(self.settings.objective, self.actor_loss, weights, tokens, self._ptx_examples(), teacher)
        step = replace(step, starts_from_itself=self.ignores_sampler and self.needs_no_old_log_probs)
        stats = step.run(self.engine, self.sampler.sampling.temperature)
        without_passes = dict.fromkeys([*self.actor_loss_names(), "ratio_error"], 0.0)
        stats = replace(stats, metrics=without_passes | stats.metrics)
        self.callbacks.call("on_step", self.engine.steps, stats.summary())
        return stats

    def actor_loss_names(self) -> list[str]:
        """The metrics of `actor_loss`. They are logged as 0 for a step in which no trajectory needed a pass."""
        names = ["policy_loss"] if self.has_custom_loss else ["policy_loss", "clip_fraction"]
        return [*names, "entropy_bonus"] if self.settings.objective.entropy_coef else names

    def loss_names(self) -> list[str]:
        """The metrics of all trained models' losses. They are logged as NaN for an episode that made no step."""
        return self.actor_loss_names()

    @property
    def has_custom_loss(self) -> bool:
        return getattr(self.policy_losses, "__func__", None) is not RLTrainer.policy_losses

    @property
    def learns_without_advantage(self) -> bool:
        """Whether `actor_loss` may have a gradient on a trajectory whose advantages are all 0."""
        return self.has_custom_loss

    def _needs_pass(self, trajectory: Trajectory, weight: float) -> bool:
        """A trajectory that adds nothing to the gradient is left out of the forward pass."""
        if not self._trained_tokens(trajectory):
            return False
        if self.settings.objective.entropy_coef:  # the bonus counts every token alike, whatever its weight
            return True
        return weight != 0 and (self.learns_without_advantage or bool(trajectory.advantages.any()))

    def _trained_tokens(self, trajectory: Trajectory) -> int:
        return 0 if self.settings.objective.mask_truncated_completions and not trajectory.ended else trajectory.length

    def _ptx_examples(self) -> list[Sequence[Row]]:
        examples = self.ptx
        size = self.settings.episodes.ptx_size if examples else 0
        return [examples[i] for i in cycled(len(examples), self.engine.steps * size, size, self.config.seed, "ptx")]

    def _standardized_rewards(self, group: Sequence[Trajectory]) -> Tensor:
        parts = [list(trajectory.reward_parts.values()) or [trajectory.reward] for trajectory in group]
        weights = each(self.settings.tasks[group[0].task].config.reward_weights)
        return standardized_sum(torch.tensor(parts, dtype=torch.float64), weights)

    def _length_penalty(self, trajectory: Trajectory) -> float:
        """DAPO's penalty for the turn that comes nearest to its limit. After a long prompt, the limit is lower."""
        config, lengths = self.config, self.tasks[trajectory.task].lengths
        if not (share := config.soft_length_penalty):
            return 0.0
        starts = trajectory.turn_starts if rules_of(config).fills_context else [0] * len(trajectory.turn_lengths)
        limits = [max(1, min(lengths.reply, lengths.total - start)) for start in starts]
        return max(length_penalty(*turn, share) for turn in zip(trajectory.turn_lengths, limits, strict=True))

    def _reason_to_stop(self, metrics: Mapping[str, float]) -> Stop | None:
        config = self.config
        is_same_policy = not (config.overlap or config.top_k or config.top_p < 1)
        if is_same_policy and (gap := metrics.get("rollout_gap", 0)) > MOST_ROLLOUT_GAP:
            problem = f"The rollout engine is {gap:.1f} nats a token from the actor, so it does not run the same model"
            return Stop(f"{problem}. Use --rollout native.", failed=True)
        max_kl = usual_max_kl(metrics["response_length"]) if self.settings.max_kl_grows else config.max_kl
        if config.kl_coef > 0 and (kl := metrics.get("kl", 0.0)) > max_kl:
            cure = "Raise --kl_coef or lower --lr; or raise --max_kl if this much is meant"
            return Stop(f"KL ran away: {kl:.1f} nats a sequence is above --max_kl {max_kl:g}. {cure}.")
        return None

    def _smooth(self, reward: float) -> float:
        if math.isfinite(reward):
            self.smoothed = reward if self.smoothed is None else SMOOTHING * self.smoothed + (1 - SMOOTHING) * reward
        return math.nan if self.smoothed is None else self.smoothed
