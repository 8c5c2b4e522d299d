"""On-policy distillation: the student writes, and a teacher says what it would have written at each token."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from torch import Tensor

from coati.assembly.arguments import require_model, with_settings
from coati.assembly.builders import spec_of
from coati.assembly.resolve import Rates
from coati.config import DistillConfig, RLConfig
from coati.errors import UserError
from coati.models import Actor
from coati.models.lengths import within_context
from coati.objectives.losses import kl_loss
from coati.sampling import Draw
from coati.sampling.sampler import TokenScorer
from coati.strategies import Loss, Strategy
from coati.trainer.actor_step import ActorOutputs
from coati.trainer.base import Report
from coati.trainer.batches import TrajectoryBatch
from coati.trainer.callbacks import Callback
from coati.trainer.grpo import relative_advantages
from coati.trainer.rl import RLTrainer
from coati.trainer.stages import Stopwatch
from coati.trainer.teacher import SampledTeacher, Teacher
from coati.trajectory import Trajectory


class DistillTrainer(RLTrainer):
    """Lowers the reverse KL from a `teacher` on the student's own samples (Agarwal et al., 2024).

    A `reward` adds GRPO's advantage. Without one, a trajectory's reward is minus its KL from the teacher.
    """

    command, config_class, default_rates = "distill", DistillConfig, Rates(1e-5, 1e-4, 1e-3)
    needs_reward = False

    def __init__(
        self,
        strategy: Strategy,
        actor: Actor,
        teacher: Actor,
        reward: Any = None,
        config: DistillConfig | None = None,
        callbacks: Sequence[Callback] = (),
    ) -> None:
        require_model(teacher, Actor, "teacher")
        self.teacher = teacher
        super().__init__(strategy, actor, reward, config, callbacks)
        if teacher.tokenizer.get_vocab() != actor.tokenizer.get_vocab():
            problem = f"{teacher.source.label} has another vocabulary than the student, whose tokens it must score"
            raise UserError(f"{problem}. Take a teacher of the same family, or run `coati sft` on its replies.")
        self.models["teacher"] = teacher

    def train_step(self) -> Report:
        """One episode: the student samples, the teacher reads the samples, and the student is updated."""
        watch = Stopwatch()
        return self.learn(self.sample(self.order.draw(self.step + 1), watch), watch)

    def score(self, draw: Draw, written: list[Trajectory]) -> list[Trajectory]:
        trajectories = super().score(draw, written)
        for trajectory in (trajectory for trajectory in trajectories if not trajectory.fault):
            kl = _teacher_kl(trajectory)
            if not (self._is_rewarded(trajectory) and math.isfinite(kl)):
                trajectory.reward = -kl  # a reward that is not finite leaves the sample out
        return trajectories

    def update(self, trajectories: list[Trajectory], watch: Stopwatch) -> dict[str, float]:
        with watch("update"):
            self.set_advantages(trajectories)
            return self.train_actor(trajectories, self._full_teacher)

    def advantages(self, trajectories: Sequence[Trajectory]) -> list[Tensor]:
        """GRPO's advantages, if there is a reward.

        `--distill_loss sampled` adds the teacher's log-prob minus the student's, in place of a term of the loss.
        """
        coef = 0.0 if self._full_teacher else self.config.teacher_coef
        from_teacher = [coef * -_log_ratios(trajectory) for trajectory in trajectories]
        if not (rewarded := list(filter(self._is_rewarded, trajectories))):
            return from_teacher
        from_reward = dict(zip(rewarded, relative_advantages(self.groups(rewarded), self.config), strict=True))
        return [
            part + from_reward.get(trajectory, 0) for trajectory, part in zip(trajectories, from_teacher, strict=True)
        ]

    def actor_loss(self, actor: ActorOutputs, batch: TrajectoryBatch) -> Loss:
        """The policy loss + kl_coef * KL(student, reference) + teacher_coef * KL(student, teacher), over the tokens."""
        terms = {}
        if self._has_policy_loss:
            terms["policy_loss"] = self.policy_loss(actor, batch)
        if self.kl.coef:
            terms["kl_loss"] = actor.total(kl_loss(actor.log_probs, batch.reference_log_probs))
        if actor.teacher_kl is not None:
            terms["teacher_loss"] = actor.total(actor.teacher_kl)
        coefs = {"policy_loss": 1.0, "kl_loss": self.kl.coef, "teacher_loss": self.config.teacher_coef}
        first, *others = (coefs[name] * term for name, term in terms.items())
        return Loss(sum(others, first), terms)

    def actor_loss_names(self) -> list[str]:
        applies = {"policy_loss": self._has_policy_loss, "clip_fraction": self._has_policy_loss}
        applies |= {"kl_loss": self.kl.coef > 0, "teacher_loss": self._full_teacher is not None}
        return [name for name in [*super().actor_loss_names(), "kl_loss", "teacher_loss"] if applies.get(name, True)]

    @property
    def learns_without_advantage(self) -> bool:
        return super().learns_without_advantage or self.kl.coef > 0 or self._full_teacher is not None

    def _is_rewarded(self, trajectory: Trajectory) -> bool:
        return self.tasks[trajectory.task].rewards(trajectory)

    @property
    def _has_policy_loss(self) -> bool:
        """The full KL alone needs none, because every advantage is then 0."""
        has_custom_advantages = type(self).advantages is not DistillTrainer.advantages
        has_reward = any(task.reward for task in self.tasks.values())
        return bool(has_reward or not self._full_teacher or self.has_custom_loss or has_custom_advantages)

    def summarize(self, trajectories: Sequence[Trajectory]) -> dict[str, float]:
        divergences = [_teacher_kl(trajectory) for trajectory in trajectories if trajectory.is_finite]
        return super().summarize(trajectories) | {"teacher_kl": fmean(divergences or [math.nan])}

    def with_arguments(self, config: Any) -> RLConfig:
        named = {"teacher": self.teacher.settings.get("pretrain")}
        return with_settings(super().with_arguments(config), named, "the teacher")

    def load_data(self) -> Sequence[Sequence[Any]]:
        length = self.settings.lengths.total
        within_context(length, "A prompt with its reply (--max_seq_len)", self.assembly.sources["teacher"])
        return super().load_data()

    def load_teacher(self) -> TokenScorer:
        config, assembly = self.config, self.assembly
        strategy = assembly.frozen_strategy_for("teacher", config.teacher_quantize or config.quantize)
        kind, source = Teacher if config.distill_loss == "full" else SampledTeacher, assembly.sources["teacher"]
        engine = strategy.prepare(spec_of(kind.network, source))
        assembly.attach("teacher", engine)
        teacher = kind(engine, source, assembly.source, assembly.strategy.compute, config.temperature)
        self._full_teacher = teacher if isinstance(teacher, Teacher) else None
        return lambda rows, _: lambda: teacher.log_probs(rows)


def _log_ratios(trajectory: Trajectory) -> Tensor:
    """The student's log-probs minus the teacher's [length]."""
    assert trajectory.teacher_log_probs is not None
    return trajectory.log_probs - trajectory.teacher_log_probs


def _teacher_kl(trajectory: Trajectory) -> float:
    return _log_ratios(trajectory).double().sum().item()
