"""Generate trajectories and score them. Each rank does its part, and then every rank knows the whole."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from statistics import StatisticsError, correlation, fmean
from typing import Any

import torch
from torch import Tensor

from coati.agents import Player
from coati.batch import Row
from coati.config.lengths import Lengths
from coati.data import Codec, EncodedPrompt
from coati.distributed.workers import Pending
from coati.distributed.world import World
from coati.rewards import Reward, RewardContext, Score
from coati.rollout import Reply, Rollout, Sampling
from coati.seeding import derive
from coati.trainer.batches import by_trajectory
from coati.trajectory import Trajectory

log = logging.getLogger(__name__)

# Rows and a temperature -> for each row, a number for each trained token.
TokenScorer = Callable[[Sequence[Row], float], Pending[list[Tensor]]]


@dataclass(frozen=True)
class Collector:
    world: World
    codec: Codec
    rollout: Rollout
    sampling: Sampling
    reward: Reward | None  # None: the user's own loop brings the rewards
    context: RewardContext
    reference: TokenScorer | None
    policy: TokenScorer  # is asked only if the rollout has no exact log-probs
    player: Player | None = None  # with tools or an environment
    scores_again: bool = False  # the policy is asked even so

    def collect(self, prompts: Sequence[EncodedPrompt], seed: int, group_size: int = 1) -> list[Trajectory]:
        """A trajectory for each prompt, in their order, whatever the number of ranks."""
        return self.score(prompts, self.generate(prompts, seed, group_size))

    def generate(
        self, prompts: Sequence[EncodedPrompt], seed: int, group_size: int, started: Pending[list[Reply]] | None = None
    ) -> list[Trajectory]:
        """This rank's trajectories, to be scored before more are generated. `started` is what `start` gave."""
        mine = {index: prompts[index] for index in self._mine(prompts, group_size)}
        if self.player:
            return self.player.play(self.rollout, self.sampling, mine, seed, group_size)
        replies = (started or self.start(prompts, seed, group_size))()
        return [self.trajectory(index, prompt, replies[index]) for index, prompt in mine.items()]

    def start(self, prompts: Sequence[EncodedPrompt], seed: int, group_size: int) -> Pending[list[Reply]]:
        """Every prompt's single reply, on every rank."""
        mine = self._mine(prompts, group_size)
        own = self.rollout.start([prompts[i].tokens for i in mine], [derive(seed, i) for i in mine], self.sampling)

        @cache
        def replies() -> list[Reply]:
            found = dict(pair for part in self.world.gather(list(zip(mine, own(), strict=True))) for pair in part)
            return [found[index] for index in range(len(prompts))]

        return replies

    def score(self, prompts: Sequence[EncodedPrompt], own: list[Trajectory]) -> list[Trajectory]:
        """What `generate` gave -> the scored trajectories of all ranks."""
        assert self.reward is not None
        trajectories = self.complete(own, self.reward.start_scores(_intact(own)))
        for trajectory in trajectories:
            trajectory.source = _with_columns(trajectory.source, prompts[trajectory.index].prompt.columns)
        return trajectories

    def trajectory(self, index: int, prompt: EncodedPrompt, reply: Reply) -> Trajectory:
        reading = self.codec.reader.read(prompt.tokens, reply.tokens)
        return Trajectory(
            prompt,
            [Row.reply(prompt.tokens, reply.tokens)],
            text=reading.text,
            answer=reading.content,
            messages=[reading.unsplit_message],
            index=index,
            ended=reply.ended,
            turn_lengths=[len(reply.tokens)],
            log_probs=torch.tensor(reply.log_probs),
            entropies=torch.tensor(reply.entropies),
        )

    def complete(self, played: list[Trajectory], scores: Pending[list[Score]]) -> list[Trajectory]:
        """Add rewards and the models' log-probs, and give all ranks' trajectories. Remote models work side by side."""
        own = _intact(played)
        rows, temperature = [row for trajectory in own for row in trajectory.rows], self.sampling.temperature
        reference = self.reference and self.reference(rows, temperature)
        if self.scores_again or not self.rollout.has_exact_log_probs:
            for trajectory, exact in zip(own, by_trajectory(self.policy(rows, temperature)(), own), strict=True):
                trajectory.sampler_log_probs, trajectory.log_probs = trajectory.log_probs, exact
        for number, (trajectory, score) in enumerate(zip(own, scores(), strict=True)):
            trajectory.reward, trajectory.reward_parts = score.total, score.parts
            trajectory.extras |= {name: values[number] for name, values in self.context.extras.items()}
        self.context.extras.clear()
        if reference:
            for trajectory, log_probs in zip(own, by_trajectory(reference(), own), strict=True):
                trajectory.reference_log_probs = log_probs
        parts = self.world.gather(list(map(portable, played)))
        return sorted((trajectory for part in parts for trajectory in part), key=lambda trajectory: trajectory.index)

    def logged_metrics(self) -> dict[str, float]:
        """The means of what reward functions have passed to `log_metric` since the last call, on all ranks."""
        parts = self.world.gather(dict(self.context.metrics))
        self.context.metrics.clear()
        names = sorted({name for part in parts for name in part})
        return {name: fmean(value for part in parts for value in part.get(name, ())) for name in names}

    def _mine(self, prompts: Sequence[EncodedPrompt], group_size: int) -> list[int]:
        """A group stays on one rank, which then reads its prompt once, unless that would leave the ranks uneven."""
        size = math.gcd(group_size, len(prompts) // self.world.size)
        starts = self.world.share(range(0, len(prompts), size), lambda index: len(prompts[index].tokens))
        return [start + offset for start in starts for offset in range(size)]


def portable(trajectory: Trajectory) -> Trajectory:
    """For another process: without its environment and its row's columns, which may hold any object."""
    return replace(trajectory, source=_with_columns(trajectory.source, {}), environment=None)


def _with_columns(source: EncodedPrompt, columns: Mapping[str, Any]) -> EncodedPrompt:
    return replace(source, prompt=replace(source.prompt, columns=columns))


def _intact(trajectories: Sequence[Trajectory]) -> list[Trajectory]:
    return [trajectory for trajectory in trajectories if not trajectory.fault]


def shown(trajectory: Trajectory) -> dict[str, Any]:
    """A line of samples.jsonl."""
    own = {"prompt": trajectory.prompt, "completion": trajectory.text, "reward": trajectory.reward}
    if not trajectory.ended:
        own["ended"] = False  # so that `coati sft` does not take it for a whole answer
    if trajectory.is_multi_turn:
        own["messages"] = trajectory.messages
        own |= {name: value for name in ("turn_rewards", "cut_off", "fault") if (value := getattr(trajectory, name))}
    return own | {name: value for name, value in trajectory.extras.items() if name not in (*own, "step")}


def report_cut_off(share: float, lengths: Lengths) -> None:
    """Say what share of the replies met a limit before they ended."""
    if not share:
        log.info("No reply was cut off.")
        return
    limits = f"--max_new_tokens is {lengths.reply}, and a prompt with all that follows it may have {lengths.total}"
    log.warning("%.3g%% of the replies were cut off before they ended (%s).", 100 * share, limits)


def summarize(played: Sequence[Trajectory]) -> dict[str, float]:
    """Means over the samples, and counts of those that were left out."""
    trajectories = _intact(played)
    first, finite = (trajectories or played)[0], [trajectory for trajectory in trajectories if trajectory.is_finite]
    rewards = [trajectory.reward for trajectory in finite]
    columns: dict[str, Sequence[float]] = {"reward": rewards}
    if first.reference_log_probs is not None:
        columns["kl"] = [trajectory.kl for trajectory in finite]
    columns["entropy"] = [entropy for trajectory in finite for entropy in trajectory.entropies.tolist()]
    columns["response_length"] = [trajectory.length for trajectory in trajectories]
    columns["eos_rate"] = [trajectory.ended for trajectory in trajectories]
    if first.is_multi_turn:
        columns["turns"] = [len(trajectory.turn_lengths) for trajectory in trajectories]
        columns["tool_calls"] = [len(trajectory.calls) for trajectory in trajectories]
        columns["tool_errors"] = [sum(bool(call.error) for call in trajectory.calls) for trajectory in trajectories]
    if first.sampler_log_probs is not None:
        columns["rollout_gap"] = [gap for trajectory in finite for gap in trajectory.sampler_gaps.abs().tolist()]
    for name in first.reward_parts:
        parts = (trajectory.reward_parts[name] for trajectory in finite)
        columns[f"reward/{name}"] = list(filter(math.isfinite, parts))
    metrics = {key: fmean(values) if values else math.nan for key, values in columns.items()}
    metrics |= {"reward_min": min(rewards, default=math.nan), "reward_max": max(rewards, default=math.nan)}
    with suppress(StatisticsError):  # it is undefined where either is constant
        metrics["reward_length_correlation"] = correlation(rewards, [trajectory.length for trajectory in finite])
    if first.is_multi_turn:
        metrics["dropped_samples"] = len(played) - len(trajectories)
    return {**metrics, "non_finite_samples": len(trajectories) - len(finite)}
