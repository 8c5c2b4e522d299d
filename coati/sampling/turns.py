"""Play the turns of a draw's tasks in one batch: single replies, tools and environments, and the users' own agents."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

import torch

from coati.agents import Player
from coati.agents.interaction import Limits
from coati.assembly.settings import widest
from coati.batch import Row
from coati.data import Codec
from coati.distributed.workers import Pending
from coati.endpoint.player import AgentPlayer
from coati.endpoint.running import RunningAgents
from coati.rollout import Reply, Request, Rollout, Sampling
from coati.sampling.task import Draw, Task
from coati.seeding import derive
from coati.trajectory import Trajectory

if TYPE_CHECKING:
    from coati.endpoint.server import Endpoint

# It takes the reply that ends a turn. If the trajectory may go on, it returns a wait for the next request.
Answer = Callable[[Reply], Pending[Request | None] | None]


@dataclass(frozen=True)
class Turns:
    """It fills in a rank's new trajectories. All ranks of the rollout's `world` call `play` together."""

    codec: Codec
    rollout: Rollout
    sampling: Sampling
    endpoint: "Endpoint | None"  # if a task has an agent

    def play(self, draw: Draw, trajectories: list[Trajectory], starts_rewards: bool = True) -> None:
        """A single reply is a turn that nothing answers. With `starts_rewards`, a judge gets each group as it ends."""
        by_task = {task: intact(trajectories, task) for task in draw.tasks}
        turns: dict[Trajectory, tuple[Request, Answer]] = {}
        with self.rollout.world.sync_errors():
            for task, members in by_task.items():
                turns |= self._first_turns(draw, task, members)
        answers = {trajectory: answer for trajectory, (_, answer) in turns.items()}
        for task in filter(starts_early, by_task) if starts_rewards else ():
            answers = answers | _announcing_groups(task, by_task[task], answers, draw.group_size)
        requests, by_row = [request for request, _ in turns.values()], list(answers.values())
        agents = self._agents(draw, by_task)
        self.rollout.interact(requests, self.sampling, lambda row, reply: by_row[row](reply), guests=agents)
        with self.rollout.world.sync_errors():
            for task in by_task:
                if isinstance(task.player, Player):
                    task.player.finish()

    def _first_turns(
        self, draw: Draw, task: Task, members: list[Trajectory]
    ) -> dict[Trajectory, tuple[Request, Answer]]:
        sampling, turns = sampling_for(self.sampling, task), dict[Trajectory, tuple[Request, Answer]]()
        if isinstance(task.player, Player):
            for request, interaction in task.player.begin(members, draw.seed, sampling.max_new_tokens, draw.group_size):
                turns[interaction.trajectory] = request, interaction.respond
        elif task.player is None:
            for trajectory in members:
                prompt = trajectory.source.tokens
                request = Request(prompt, derive(draw.seed, trajectory.index), sampling.limit(prompt))
                turns[trajectory] = request, partial(record_reply, self.codec, trajectory)
        return turns

    def _agents(self, draw: Draw, by_task: Mapping[Task, list[Trajectory]]) -> RunningAgents | None:
        if self.endpoint is None:
            return None
        agents = RunningAgents(self.endpoint, draw.seed, draw.group_size)
        for task, members in by_task.items():
            if isinstance(player := task.player, AgentPlayer):
                for trajectory in members:
                    agents.add(
                        player, trajectory, Limits(task.lengths.reply, task.lengths.total, player.config.max_turns)
                    )
        return agents


def record_reply(codec: Codec, trajectory: Trajectory, reply: Reply) -> None:
    """Fill in a trajectory that is a single reply."""
    prompt = trajectory.source.tokens
    reading = codec.reader.read(prompt, reply.tokens)
    trajectory.rows, trajectory.turn_lengths = [Row.reply(prompt, reply.tokens)], [len(reply.tokens)]
    trajectory.text, trajectory.answer = reading.text, reading.content
    trajectory.messages, trajectory.ended = [reading.unsplit_message], reply.ended
    trajectory.log_probs, trajectory.entropies = torch.tensor(reply.log_probs), torch.tensor(reply.entropies)


def sampling_for(sampling: Sampling, *tasks: Task) -> Sampling:
    """`sampling` with the widest limits of these tasks."""
    lengths = widest(task.lengths for task in tasks)
    return replace(sampling, max_new_tokens=lengths.reply, max_seq_len=lengths.total)


def intact(trajectories: Sequence[Trajectory], task: Task) -> list[Trajectory]:
    """The task's trajectories, but for those whose environment or agent has failed."""
    return [trajectory for trajectory in trajectories if trajectory.task == task.name and not trajectory.fault]


def starts_early(task: Task) -> bool:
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
            if task.reward and playing.isdisjoint(group) and (members := intact(group, task)):
                task.reward.start_group(members)
        return request

    def answer(trajectory: Trajectory, reply: Reply) -> Pending[Request | None] | None:
        if next_turn := answers[trajectory](reply):
            return lambda: go_on(trajectory, next_turn())
        go_on(trajectory, None)
        return None

    members = (trajectory for group in groups.values() if len(group) == group_size for trajectory in group)
    return {trajectory: partial(answer, trajectory) for trajectory in members if trajectory in playing}
