"""Turn prompts into scored trajectories. Each rank does its share, and then every rank knows the whole."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from statistics import fmean
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor

from coati.batch import Row
from coati.data import Codec, EncodedPrompt
from coati.distributed.workers import Pending
from coati.distributed.world import World
from coati.endpoint.player import AgentPlayer
from coati.rewards import RewardContext
from coati.rewards.waiting import finished, in_thread
from coati.rollout import Reply, Rollout, Sampling
from coati.sampling.ahead import Playing, Started
from coati.sampling.task import Draw, Task
from coati.sampling.turns import Turns, intact, record_reply, sampling_for, starts_early
from coati.seeding import derive
from coati.trajectory import Trajectory, by_trajectory

if TYPE_CHECKING:
    from coati.endpoint.server import Endpoint

# It starts to score rows at a temperature. Its result has, for each row, the log-probs of the trained tokens.
TokenScorer = Callable[[Sequence[Row], float], Pending[list[Tensor]]]


class ScoringModels(NamedTuple):
    """The models that give their log-probs of the sampled tokens."""

    policy: TokenScorer | None = None  # given only where the rollout's own log-probs are not exact enough to train on
    reference: TokenScorer | None = None
    teacher: TokenScorer | None = None


@dataclass(frozen=True)
class Sampler:
    """Plays prompts with the policy, and scores the results. All ranks call each method together."""

    world: World
    codec: Codec
    rollout: Rollout
    sampling: Sampling
    context: RewardContext
    models: ScoringModels
    policy_version: Callable[[], int]  # how many episodes the policy has been trained on by now
    endpoint: "Endpoint | None" = None  # if a task has an agent

    def play(self, draw: Draw) -> list[Trajectory]:
        """A scored trajectory for each prompt, in their order, whatever the number of ranks."""
        return self.score(draw, self.write(draw))

    def write(self, draw: Draw, started: Started | Playing | None = None) -> list[Trajectory]:
        """This rank's trajectories, not yet scored. Score them before writing more, which resets the environments."""
        tasks, share = draw.tasks, _share(draw, self.world)
        self.context.seed, self.context.group_size = draw.seed, draw.group_size
        if started is None and len(tasks) == 1 and tasks[0].player is None and not starts_early(tasks[0]):
            started = self.start(draw)
        if isinstance(started, Started):
            trajectories, replies = self._new_trajectories(draw, share, started.policy_version), started.replies()
            for trajectory in trajectories:
                record_reply(self.codec, trajectory, replies[trajectory.index])
        elif isinstance(started, Playing):
            played = started.trajectories()
            trajectories = [_with_row(played[index], draw) for index in share]
        else:
            trajectories = self._new_trajectories(draw, share, self.policy_version())
            Turns(self.codec, self.rollout, self.sampling, self.endpoint).play(draw, trajectories)
        self._count_faults(draw, trajectories)
        for task in draw.tasks:
            if isinstance(task.player, AgentPlayer):
                self._give_failures_the_lowest_reward(intact(trajectories, task))
        return trajectories

    def start(self, draw: Draw) -> Started | Playing:
        """Begin a draw. A rollout in other processes writes it while the caller goes on."""
        if any(task.player for task in draw.tasks):
            return self._start_turns(draw)
        share = _share(draw, self.world)
        prompts, seeds = [draw.prompts[i].prompt.tokens for i in share], [derive(draw.seed, i) for i in share]
        local_replies = self.rollout.start(prompts, seeds, sampling_for(self.sampling, *draw.tasks))

        @cache
        def replies() -> list[Reply]:
            parts = self.world.gather(list(zip(share, local_replies(), strict=True)))
            by_index = dict(pair for part in parts for pair in part)
            limits = (sampling_for(self.sampling, task).limit(prompt.tokens) for task, prompt in draw.prompts)
            return [by_index[index].cut(limit) for index, limit in enumerate(limits)]

        return Started(replies, self.policy_version())

    def score(self, draw: Draw, written: list[Trajectory]) -> list[Trajectory]:
        """Add rewards and log-probs to what `write` gave, and return the trajectories of all ranks.

        Rewards and the reference are started first and waited for last, because they may run on other workers.
        """
        self.context.seed, self.context.group_size = draw.seed, draw.group_size
        waits = [self._start_reward(task, intact(written, task)) for task in draw.tasks]
        waits.append(self.start_log_probs(written))
        for wait in waits:
            wait()
        return [_with_row(trajectory, draw) for trajectory in self.gather(written)]

    def start_log_probs(self, written: list[Trajectory]) -> Pending[None]:
        """Add the scoring models' log-probs to this rank's trajectories. The reference's come with the result."""
        kept = [trajectory for trajectory in written if not trajectory.fault]
        rows, temperature = [row for trajectory in kept for row in trajectory.rows], self.sampling.temperature
        policy, reference, teacher = (scorer and scorer(rows, temperature) for scorer in self.models)

        def results(outputs: Pending[list[Tensor]] | None) -> Iterable[tuple[Trajectory, Tensor]]:
            return zip(kept, by_trajectory(outputs(), kept), strict=True) if outputs else ()

        for trajectory, log_probs in results(policy):
            trajectory.sampler_log_probs, trajectory.log_probs = trajectory.log_probs, log_probs
        for trajectory, log_probs in results(teacher):
            trajectory.teacher_log_probs = log_probs

        def store_reference() -> None:
            for trajectory, log_probs in results(reference):
                trajectory.reference_log_probs = log_probs

        return store_reference

    def gather(self, written: list[Trajectory]) -> list[Trajectory]:
        """The trajectories of all ranks, in the order of their prompts."""
        parts = self.world.gather(list(map(portable, written)))
        return sorted((trajectory for part in parts for trajectory in part), key=lambda trajectory: trajectory.index)

    def logged_metrics(self) -> dict[str, float]:
        """What rewards have logged on all ranks since the last call: the means of `log_metric`, and judges' counts."""
        parts, counts = self.world.gather(dict(self.context.metrics)), dict(self.context.counts)
        self.context.metrics.clear()
        self.context.counts.clear()
        names = sorted({name for part in parts for name in part})
        return {name: fmean(value for part in parts for value in part.get(name, ())) for name in names} | counts

    def _start_turns(self, draw: Draw) -> Playing:
        """The ranks that have rollout workers play the draw on another thread, each with its own workers alone."""
        rollout = self.rollout.detached()
        players = self.world.gather(rollout is not None)
        place = World(sum(players[: self.world.rank]), sum(players))
        trajectories = self._new_trajectories(draw, _share(draw, place) if rollout else [], self.policy_version())
        turns = Turns(self.codec, rollout, self.sampling, self.endpoint) if rollout else None
        playing = in_thread(lambda: turns.play(draw, trajectories, starts_rewards=False) if turns else None)

        @cache
        def played() -> list[Trajectory]:
            with self.world.sync_errors():
                finished(playing)
            return self.gather(trajectories)

        return Playing(played)

    def _new_trajectories(self, draw: Draw, share: list[int], version: int) -> list[Trajectory]:
        prompts = ((index, *draw.prompts[index]) for index in share)
        return [
            Trajectory(prompt, task=task.name, policy_version=version, index=index) for index, task, prompt in prompts
        ]

    def _count_faults(self, draw: Draw, trajectories: list[Trajectory]) -> None:
        for task in (task for task in draw.tasks if task.player):
            own = [(trajectory.index, trajectory.fault) for trajectory in trajectories if trajectory.task == task.name]
            task.faults.count([fault for _, fault in sorted(self.world.pooled(own)[0])], draw.group_size)

    def _give_failures_the_lowest_reward(self, trajectories: list[Trajectory]) -> None:
        """Where agents give negative rewards, a 0 for failing at a limit would teach the policy to run into it."""
        given = [reward for trajectory in trajectories for reward in trajectory.turn_rewards if math.isfinite(reward)]
        lowest = min(self.world.gather(min([0.0, *given])))
        for trajectory in trajectories:
            if trajectory.failed_at_limit:
                trajectory.turn_rewards[-1] = lowest

    def _start_reward(self, task: Task, trajectories: list[Trajectory]) -> Pending[None]:
        if task.reward is None:
            return lambda: None
        scores, extras = task.reward.start_scores(trajectories), self.context.extras

        def store() -> None:
            for number, (trajectory, score) in enumerate(zip(trajectories, scores(), strict=True)):
                trajectory.reward, trajectory.reward_parts = score.total, score.parts
                trajectory.extras |= {name: values[number] for name, values in extras.items()}
            extras.clear()

        return store


def _share(draw: Draw, world: World) -> list[int]:
    """This rank's places in the draw. If the shares allow, a group stays on one rank, to share its prompt."""
    size = math.gcd(draw.group_size, len(draw.prompts) // world.size)
    starts = world.share(range(0, len(draw.prompts), size), lambda i: len(draw.prompts[i].prompt.tokens))
    return [start + offset for start in starts for offset in range(size)]


def portable(trajectory: Trajectory) -> Trajectory:
    """A copy to send to another process. It lacks the environment and the row's columns, which may hold any object."""
    return replace(trajectory, source=_with_columns(trajectory.source, {}), environment=None)


def _with_row(trajectory: Trajectory, draw: Draw) -> Trajectory:
    """A copy of a `portable` trajectory that has its row's columns again."""
    return replace(
        trajectory, source=_with_columns(trajectory.source, draw.prompts[trajectory.index].prompt.prompt.columns)
    )


def _with_columns(source: EncodedPrompt, columns: Mapping[str, Any]) -> EncodedPrompt:
    return replace(source, prompt=replace(source.prompt, columns=columns))
