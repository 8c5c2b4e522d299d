"""Build the tasks and their sampler from the flags, in the same way for every command that samples."""

import socket
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import TYPE_CHECKING

from coati.agents import Player
from coati.assembly import Assembly
from coati.assembly.builders import codec_of
from coati.assembly.rewards import RewardBuilder, RewardModels, RewardsByTask
from coati.assembly.settings import TaskSettings, widest
from coati.config import RLConfig
from coati.config.lengths import Lengths
from coati.config.tasks import naming_task
from coati.data import Codec
from coati.data.splits import PromptData, column_names, read_prompts
from coati.distributed.workers import Pending
from coati.endpoint.player import AgentPlayer
from coati.errors import UserError
from coati.rewards import RewardContext
from coati.rollout import Rollout, Sampling
from coati.sampling.sampler import Sampler, ScoringModels
from coati.sampling.task import Task

if TYPE_CHECKING:  # it needs aiohttp
    from coati.endpoint.server import Endpoint

MAX_REQUEST_MB = 32

# It reads a task's rows, which may decide the chat template, and returns the function that encodes them.
PromptReader = Callable[[RLConfig, Codec, Lengths], Pending[PromptData]]


class SamplerSetup:
    """A sampler in two steps, so that a mistake in the flags or the data is found before any weights load.

    The constructor reads the prompts and imports the user's code. It does not talk to other ranks.
    """

    def __init__(
        self,
        tasks: Mapping[str, TaskSettings],
        assembly: Assembly,
        rewards: RewardsByTask,
        resources: ExitStack,
        read: PromptReader = read_prompts,
    ) -> None:
        """Environments and judges close with `resources`. A task with tools or an environment does not use `read`."""
        configs, lengths = [task.config for task in tasks.values()], widest(task.lengths for task in tasks.values())
        self.codec = codec = codec_of(assembly.source, configs[0])
        # With --overlap, an environment plays the next episode while the last one is scored.
        has_environments = any(config.has_environment and not config.overlap for config in configs)
        self.context = RewardContext(assembly.world, has_environments, resources=resources)
        self.sampling = Sampling.of(configs[0], codec, lengths.reply, lengths.total)

        # Any task may give the tokenizer a chat template, so all are read before the first is encoded.
        players, encoders = dict[str, Player | AgentPlayer](), dict[str, Pending[PromptData]]()
        for number, (name, (config, lengths, _)) in enumerate(tasks.items()):
            config = replace(config, pretrain_dataset=None) if number else config  # the first task holds these rows
            with naming_task(name):
                if config.has_agent:
                    players[name] = AgentPlayer(config, codec, self.context.imported, assembly.strategy.compute)
                elif config.is_multi_turn:
                    players[name] = Player(config, codec, lengths.total, resources, self.context.imported)
                player = players.get(name)
                encoders[name] = player.read_prompts(config, lengths) if player else read(config, codec, lengths)
        self.endpoint = _open_endpoint(resources) if any(config.has_agent for config in configs) else None

        self.tasks, self._rewards, models = list[Task](), dict[Task, RewardBuilder](), RewardModels(assembly)
        for name, (config, lengths, weight) in tasks.items():
            with naming_task(name):
                task = Task(encoders[name](), lengths, players.get(name), name=name, weight=weight)
                of_environment = task.player.reward if task.player else None
                if rewards[name] or of_environment:
                    columns = column_names(task.data)
                    builder = RewardBuilder(config, rewards[name], of_environment, models, columns, self.context, name)
                    self._rewards[task] = builder
            self.tasks.append(task)

    def has_reward(self, task: Task) -> bool:
        return task in self._rewards

    def require_rewards(self) -> None:
        """Refuse a task whose only hope of a reward was its environment. Other flags have been checked by now."""
        for task in self.tasks:
            with naming_task(task.name):
                if not self.has_reward(task):
                    raise UserError("--environment_factory has no get_reward method. Add one, or give --reward_fn.")
            if isinstance(task.player, AgentPlayer):
                task.player.must_give_reward = not self._rewards[task].rewards

    def load_rewards(self) -> None:
        """Load the reward models, on all ranks together."""
        for task, builder in self._rewards.items():
            with naming_task(task.name):
                task.reward = builder.build()

    def sampler(self, rollout: Rollout, models: ScoringModels, version: Callable[[], int] = lambda: 0) -> Sampler:
        world = self.context.world
        return Sampler(world, self.codec, rollout, self.sampling, self.context, models, version, self.endpoint)

    @property
    def longest_trajectory(self) -> int:
        """The most tokens that a trajectory can reach. vLLM sets memory aside for so many."""
        return max(task.lengths.reach(None if task.player else task.longest_prompt) for task in self.tasks)


def _open_endpoint(resources: ExitStack) -> "Endpoint":
    """Listen on loopback for this rank's agents."""
    from coati.endpoint.server import Endpoint

    listener = resources.enter_context(socket.create_server(("127.0.0.1", 0)))
    return resources.enter_context(closing(Endpoint(listener, "policy", MAX_REQUEST_MB)))
