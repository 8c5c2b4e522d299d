"""Turn prompts into scored trajectories. Each rank does its share, and then every rank knows the whole."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from statistics import fmean
from typing import Any, NamedTuple

import torch
from torch import Tensor

from coati.assembly.settings import widest
from coati.batch import Row
from coati.data import Codec, EncodedPrompt
from coati.distributed.workers import Pending
from coati.distributed.world import World
from coati.rewards import RewardContext
from coati.rollout import Reply, Request, Rollout, Sampling
from coati.sampling.task import Draw, Task
from coati.seeding import derive
from coati.trajectory import Trajectory, by_trajectory

# It starts to score rows at a temperature. Its result has, for each row, the log-probs of the trained tokens.
TokenScorer = Callable[[Sequence[Row], float], Pending[list[Tensor]]]
# It takes the reply that ends a turn. If the trajectory may go on, it returns a wait for the next request.
Answer = Callable[[Reply], Pending[Request | None] | None]


class ScoringModels(NamedTuple):
    """The models that give their log-probs of the sampled tokens."""

    policy: TokenScorer | None = None  # given only where the rollout's own log-probs are not exact enough to train on
    reference: TokenScorer | None = None
    teacher: TokenScorer | None = None


class Started(NamedTuple):
    """Single replies that a rollout has begun to write. Every rank gets those of the whole draw."""

    replies: Pending[list[Reply]]
    policy_version: int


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

    def play(self, draw: Draw) -> list[Trajectory]:
        """A scored trajectory for each prompt, in their order, whatever the number of ranks."""
        return self.score(draw, self.write(draw))

    def write(self, draw: Draw, started: Started | None = None) -> list[Trajectory]:
        """This rank's trajectories, not yet scored. Score them before writing more, which resets the environments."""
        tasks = draw.tasks
        self.context.seed, self.context.group_size = draw.seed, draw.group_size
        if started is None and len(tasks) == 1 and tasks[0].player is None and not _starts_early(tasks[0]):
            started = self.start(draw)
        version = started.policy_version if started else self.policy_version()
        trajectories = []
        for index in self._share(draw):
            task, prompt = draw.prompts[index]
            trajectories.append(Trajectory(prompt, task=task.name, policy_version=version, index=index))
        if started is None:
            self._play_turns(draw, trajectories)
        else:
            replies = started.replies()
            for trajectory in trajectories:
                self.record_reply(trajectory, replies[trajectory.index])
        return trajectories

    def start(self, draw: Draw) -> Started:
        """Begin a draw of single replies. A rollout in other processes writes them while the caller goes on."""
        share = self._share(draw)
        prompts, seeds = [draw.prompts[i].prompt.tokens for i in share], [derive(draw.seed, i) for i in share]
        local_replies = self.rollout.start(prompts, seeds, self._sampling_for(*draw.tasks))

        @cache
        def replies() -> list[Reply]:
            parts = self.world.gather(list(zip(share, local_replies(), strict=True)))
            by_index = dict(pair for part in parts for pair in part)
            limits = (self._sampling_for(task).limit(prompt.tokens) for task, prompt in draw.prompts)
            return [by_index[index].cut(limit) for index, limit in enumerate(limits)]

        return Started(replies, self.policy_version())

    def score(self, draw: Draw, written: list[Trajectory]) -> list[Trajectory]:
        """Add rewards and log-probs to what `write` gave, and return the trajectories of all ranks.

        Rewards and the reference are started first and waited for last, because they may run on other workers.
        """
        self.context.seed, self.context.group_size = draw.seed, draw.group_size
        waits = [self._start_reward(task, _intact(written, task)) for task in draw.tasks]
        waits.append(self.start_log_probs(written))
        for wait in waits:
            wait()
        trajectories = self.gather(written)
        for trajectory in trajectories:
            trajectory.source = _with_columns(trajectory.source, draw.prompts[trajectory.index].prompt.prompt.columns)
        return trajectories

    def record_reply(self, trajectory: Trajectory, reply: Reply) -> None:
        """Fill in a trajectory that is a single reply."""
        prompt = trajectory.source.tokens
        reading = self.codec.reader.read(prompt, reply.tokens)
        trajectory.rows, trajectory.turn_lengths = [Row.reply(prompt, reply.tokens)], [len(reply.tokens)]
        trajectory.text, trajectory.answer = reading.text, reading.content
        trajectory.messages, trajectory.ended = [reading.unsplit_message], reply.ended
        trajectory.log_probs, trajectory.entropies = torch.tensor(reply.log_probs), torch.tensor(reply.entropies)

    def start_log_probs(self, written: list[Trajectory]) -> Pending[None]:
        """Add the scoring models' log-probs to this rank's trajectories. The reference's come with the result."""
        intact = [trajectory for trajectory in written if not trajectory.fault]
        rows, temperature = [row for trajectory in intact for row in trajectory.rows], self.sampling.temperature
        policy, reference, teacher = (scorer and scorer(rows, temperature) for scorer in self.models)

        def results(outputs: Pending[list[Tensor]] | None) -> Iterable[tuple[Trajectory, Tensor]]:
            return zip(intact, by_trajectory(outputs(), intact), strict=True) if outputs else ()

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

    def _play_turns(self, draw: Draw, trajectories: list[Trajectory]) -> None:
        """Decode the turns of all tasks in one batch. A single reply is a turn that nothing answers."""
        by_task = {task: _intact(trajectories, task) for task in draw.tasks}
        turns: dict[Trajectory, tuple[Request, Answer]] = {}
        with self.world.sync_errors():
            for task, members in by_task.items():
                sampling = self._sampling_for(task)
                if task.player:
                    begun = task.player.begin(members, draw.seed, sampling.max_new_tokens, draw.group_size)
                    turns |= {interaction.trajectory: (request, interaction.respond) for request, interaction in begun}
                    continue
                for trajectory in members:
                    prompt = trajectory.source.tokens
                    request = Request(prompt, derive(draw.seed, trajectory.index), sampling.limit(prompt))
                    turns[trajectory] = request, partial(self.record_reply, trajectory)
        answers = {trajectory: answer for trajectory, (_, answer) in turns.items()}
        for task in filter(_starts_early, by_task):
            answers = answers | _announcing_groups(task, by_task[task], answers, draw.group_size)
        requests, by_row = [request for request, _ in turns.values()], list(answers.values())
        self.rollout.interact(requests, self.sampling, lambda row, reply: by_row[row](reply))
        for task, members in by_task.items():
            if task.player:
                task.player.finish(members, self.world, draw.group_size)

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

    def _sampling_for(self, *tasks: Task) -> Sampling:
        lengths = widest(task.lengths for task in tasks)
        return replace(self.sampling, max_new_tokens=lengths.reply, max_seq_len=lengths.total)

    def _share(self, draw: Draw) -> list[int]:
        """This rank's places in the draw. If the shares allow, a group stays on one rank, to share its prompt."""
        size = math.gcd(draw.group_size, len(draw.prompts) // self.world.size)
        starts = self.world.share(range(0, len(draw.prompts), size), lambda i: len(draw.prompts[i].prompt.tokens))
        return [start + offset for start in starts for offset in range(size)]


def portable(trajectory: Trajectory) -> Trajectory:
    """A copy to send to another process. It lacks the environment and the row's columns, which may hold any object."""
    return replace(trajectory, source=_with_columns(trajectory.source, {}), environment=None)


def _starts_early(task: Task) -> bool:
    """An environment's `get_reward` may still drop a sample after its last turn, so its groups are complete late."""
    return bool(task.reward and task.reward.starts_early) and not (task.player and task.player.has_final_rewards)


def _announcing_groups(
    task: Task, trajectories: Sequence[Trajectory], answers: Mapping[Trajectory, Answer], group_size: int
) -> dict[Trajectory, Answer]:
    """New answers for the groups that lie wholly on this rank. The last turn of a group also starts its reward."""
    groups, playing = defaultdict[int, list[Trajectory]](list), set(answers)
    for trajectory in sorted(trajectories, key=lambda trajectory: trajectory.index):
        groups[trajectory.index // group_size].append(trajectory)

    def go_on(trajectory: Trajectory, request: Request | None) -> Request | None:
        if request is None:
            playing.remove(trajectory)
            group = groups[trajectory.index // group_size]
            if task.reward and playing.isdisjoint(group) and (intact := _intact(group, task)):
                task.reward.start_group(intact)
        return request

    def answer(trajectory: Trajectory, reply: Reply) -> Pending[Request | None] | None:
        if next_turn := answers[trajectory](reply):
            return lambda: go_on(trajectory, next_turn())
        go_on(trajectory, None)
        return None

    members = (trajectory for group in groups.values() if len(group) == group_size for trajectory in group)
    return {trajectory: partial(answer, trajectory) for trajectory in members if trajectory in playing}


def _with_columns(source: EncodedPrompt, columns: Mapping[str, Any]) -> EncodedPrompt:
    return replace(source, prompt=replace(source.prompt, columns=columns))


def _intact(trajectories: Sequence[Trajectory], task: Task) -> list[Trajectory]:
    """The task's trajectories, but for those whose environment broke."""
    return [trajectory for trajectory in trajectories if trajectory.task == task.name and not trajectory.fault]
