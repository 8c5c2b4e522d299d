"""On-policy distillation: the student writes, and a teacher says what it would have written at each token."""

import copy
import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

from torch import Tensor

from coati.config import DistillConfig
from coati.data import EncodedPrompt
from coati.errors import UserError
from coati.models import Actor
from coati.models.lengths import within_context
from coati.rewards import Reward
from coati.strategies import Handle, StepStats, Strategy
from coati.trainer.arguments import with_settings
from coati.trainer.assembly import Rates
from coati.trainer.base import require_model
from coati.trainer.batches import by_trajectory
from coati.trainer.builders import spec_of
from coati.trainer.callbacks import Callback
from coati.trainer.grpo import standings
from coati.trainer.rl import RLTrainer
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
        super().__init__(strategy, actor, reward, config, callbacks)
        require_model(teacher, Actor, "teacher")
        if teacher.tokenizer.get_vocab() != actor.tokenizer.get_vocab():
            problem = f"{teacher.source.label} has another vocabulary than the student, whose tokens it must score"
            raise UserError(f"{problem}. Take a teacher of the same family, or run `coati sft` on its replies.")
        named = {"teacher": teacher.settings.get("pretrain")}
        self.config = self._given_config = with_settings(self.config, named, "the teacher")
        self.teacher = self.models["teacher"] = teacher

    def advantages(self, trajectories: Sequence[Trajectory]) -> list[Tensor]:
        """The reward's, if there is one. The full KL is a term of the loss, and needs no advantage.

        The sampled loss adds how much likelier the teacher finds each token, which has that gradient in expectation.
        """
        coef = self.config.teacher_coef * (self.config.distill_loss == "sampled")
        taught = [coef * -_log_ratios(trajectory) for trajectory in trajectories]
        if not self.has_reward:
            return taught
        earned = standings(self.groups(trajectories), self.config)
        return [first + second for first, second in zip(taught, earned, strict=True)]

    def update_actor(
        self, minibatch: list[Trajectory], kl_coef: float = 0.0, teacher: Teacher | None = None
    ) -> StepStats:
        return super().update_actor(minibatch, kl_coef, self._teacher if isinstance(self._teacher, Teacher) else None)

    def score(self, prompts: Sequence[EncodedPrompt], own: list[Trajectory]) -> list[Trajectory]:
        intact = [trajectory for trajectory in own if not trajectory.fault]
        rows = [row for trajectory in intact for row in trajectory.rows]
        outputs = self._teacher.log_probs(rows)
        for trajectory, log_probs in zip(intact, by_trajectory(outputs, intact), strict=True):
            trajectory.teacher_log_probs = log_probs
        trajectories = super().score(prompts, own)
        for trajectory in (trajectory for trajectory in trajectories if not trajectory.fault):
            kl = _teacher_kl(trajectory)
            if not (self.has_reward and math.isfinite(kl)):  # a reward that is not finite leaves the sample out
                trajectory.reward = -kl
        return trajectories

    def summarize(self, trajectories: Sequence[Trajectory]) -> dict[str, float]:
        divergences = [_teacher_kl(trajectory) for trajectory in trajectories if trajectory.is_finite]
        return super().summarize(trajectories) | {"teacher_kl": fmean(divergences or [math.nan])}

    @property
    def group_size(self) -> int:
        return self.config.group_size

    def load_data(self) -> Sequence[Sequence[Any]]:
        if self.config.distill_loss is None:  # a run from before the full loss resumes with the sampled one
            self.config = replace(self.config, distill_loss="full" if self.config.data_version > 2 else "sampled")
        length = self.assembly.lengths.total
        within_context(length, "A prompt with its reply (--max_seq_len)", self.assembly.sources["teacher"])
        return super().load_data()

    def load_reward(self) -> Reward:
        reward = super().load_reward()
        self.has_reward = reward is not None
        return _NoReward() if reward is None else reward

    def load_models(self) -> dict[str, Handle]:
        engines, config, assembly = super().load_models(), self.config, self.assembly
        strategy = copy.copy(assembly.strategy_for("teacher"))
        strategy.options = replace(strategy.options, quantize=config.teacher_quantize or config.quantize)
        kind, source = Teacher if config.distill_loss == "full" else SampledTeacher, assembly.sources["teacher"]
        engine = strategy.prepare(spec_of(kind.network, source))
        self._teacher = kind(engine, source, assembly.strategy.compute, config)
        assembly.attach("teacher", engine)
        return engines


class _NoReward(Reward):
    def __call__(self, completions: Sequence[Trajectory]) -> list[float]:
        return [0.0] * len(completions)


def _log_ratios(trajectory: Trajectory) -> Tensor:
    """The student's log-probs less the teacher's."""
    assert trajectory.teacher_log_probs is not None
    return trajectory.log_probs - trajectory.teacher_log_probs


def _teacher_kl(trajectory: Trajectory) -> float:
    return _log_ratios(trajectory).double().sum().item()
