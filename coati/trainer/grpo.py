"""GRPO: sample several replies to each prompt, and move the policy toward those that beat the others."""

import logging
from collections.abc import Sequence
from statistics import fmean

import torch
from torch import Tensor

from coati.config import GRPOConfig
from coati.config.objectives import GroupOptions
from coati.config.tasks import DEFAULT_TASK
from coati.objectives.advantages import group_advantages, whiten
from coati.objectives.losses import kl_loss
from coati.sampling.metrics import is_tied
from coati.seeding import derive
from coati.strategies import Loss
from coati.trainer.actor_step import ActorOutputs
from coati.trainer.base import Report
from coati.trainer.batches import TrajectoryBatch
from coati.trainer.rl import RLTrainer
from coati.trainer.stages import Stopwatch
from coati.trajectory import Trajectory

log = logging.getLogger(__name__)


class GRPOTrainer(RLTrainer):
    """Group relative policy optimization (Shao et al., 2024), and its variants. It needs no critic.

    All tokens weigh alike, as in DAPO and TRL. `--loss_weighting reply` gives the paper's mean of each reply's mean.
    """

    command, config_class = "grpo", GRPOConfig
    notes_ties = True

    def train_step(self) -> Report:
        """One episode of `fit`'s loop. It samples the groups, and `learn` shapes their rewards and calls `update`."""
        watch = Stopwatch()
        if self.config.dynamic_sampling:
            sampled, kept = self.sample_until_untied(watch)
        else:
            draw = self.order.draw(self.step + 1)
            sampled = kept = self.sample(draw, watch)
            self.order.note(draw, list(map(is_tied, self.groups(sampled))))
        report = self.learn(sampled, watch, kept)
        groups = self.groups(kept)
        report.metrics["tied_groups"] = fmean(map(is_tied, groups))
        for name in {group[0].task: None for group in groups if group[0].task != DEFAULT_TASK}:
            report.metrics[f"task/{name}/tied_groups"] = fmean(is_tied(one) for one in groups if one[0].task == name)
        if self.config.dynamic_sampling:
            report.metrics["replaced_groups"] = (len(sampled) - len(kept)) // self.settings.episodes.group_size
        return report

    def update(self, trajectories: list[Trajectory], watch: Stopwatch) -> dict[str, float]:
        """Set the `advantages`, and make an optimizer step on `actor_loss` for each minibatch."""
        with watch("update"):
            self.set_advantages(trajectories)
            return self.train_actor(trajectories)

    def advantages(self, trajectories: Sequence[Trajectory]) -> list[Tensor]:
        """Every token of a reply gets (the reply's score - its group's mean) / the group's deviation."""
        return relative_advantages(self.groups(trajectories), self.config)

    def actor_loss(self, actor: ActorOutputs, batch: TrajectoryBatch) -> Loss:
        """-min(ratio * advantage, clip(ratio) * advantage) + kl_coef * KL(policy, reference), over the tokens."""
        policy_loss = self.policy_loss(actor, batch)
        if not self.kl.coef:
            return Loss(policy_loss, {"policy_loss": policy_loss})
        kl = actor.total(kl_loss(actor.log_probs, batch.reference_log_probs))
        return Loss(policy_loss + self.kl.coef * kl, {"policy_loss": policy_loss, "kl_loss": kl})

    def actor_loss_names(self) -> list[str]:
        return [*super().actor_loss_names(), *(["kl_loss"] if self.kl.coef else [])]

    @property
    def learns_without_advantage(self) -> bool:
        return super().learns_without_advantage or self.kl.coef > 0

    @property
    def needs_no_old_log_probs(self) -> bool:
        episodes = self.settings.episodes
        return episodes.passes == 1 and episodes.minibatch_size >= episodes.samples and not self.config.reference

    def sample_until_untied(self, watch: Stopwatch) -> tuple[list[Trajectory], list[Trajectory]]:
        """Dynamic sampling (Yu et al., 2025): a tied group teaches nothing, so a new prompt's group takes its place.

        Gives all that was sampled, and the groups that hold a place at the end.
        """
        episode = self.step + 1
        draw = self.order.draw(episode)
        open_places = list(range(len(draw.prompts) // draw.group_size))
        sampled, groups = list[Trajectory](), dict[int, list[Trajectory]]()
        for resamples in range(self.config.max_resamples + 1):
            if resamples:
                tasks = [self.tasks[groups[place][0].task] for place in open_places]  # so that the shares stay
                draw, self.started = self.order.replacements(episode, tasks, derive(draw.seed, "again")), None
            with watch("generate"):
                written = self.sampler.write(draw, self.started)
            with watch("score"):
                trajectories = self.score(draw, written)
            sampled += trajectories
            groups.update(zip(open_places, self.groups(trajectories), strict=True))
            self.order.note(draw, [is_tied(groups[place]) for place in open_places])
            if not (open_places := [place for place in open_places if is_tied(groups[place])]):
                break
        with watch("generate"):
            self.start_next_episode()  # only now is it known which prompts are next
        kept = [trajectory for group in groups.values() for trajectory in group]
        for index, trajectory in enumerate(kept):
            trajectory.index = index
        return sampled, kept

    def before_training(self) -> None:
        config = self.config
        names = [name for name in config.defaults() if name not in ("max_kl", "num_episodes", "normalize_rewards")]
        choices = ", ".join(f"--{name} {getattr(config, name)}" for name in names)
        log.info("--algorithm %s: %s.", config.algorithm, choices)


def relative_advantages(groups: Sequence[Sequence[Trajectory]], config: GroupOptions) -> list[Tensor]:
    """How each trajectory's score compares with those of its group, repeated for each of its tokens [length]."""
    scores = [torch.tensor([trajectory.score for trajectory in group], dtype=torch.float64) for group in groups]
    by_reply = torch.cat(group_advantages(scores, config.advantage == "leave_one_out", str(config.advantage_scale)))
    lengths = [trajectory.length for group in groups for trajectory in group]
    advantages = [advantage.repeat(length) for advantage, length in zip(by_reply, lengths, strict=True)]
    return whiten(advantages) if config.whiten_advantages else advantages
