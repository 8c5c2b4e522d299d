"""Build a task and its sampler from the flags, in the same way for every command that samples."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

from coati.agents import Player
from coati.assembly import Assembly
from coati.assembly.builders import codec_of
from coati.assembly.rewards import RewardBuilder
from coati.config import RLConfig
from coati.config.lengths import Lengths
from coati.data import Codec
from coati.data.splits import PromptData, column_names, encoded_prompts
from coati.errors import UserError
from coati.rewards import RewardContext
from coati.rollout import Rollout, Sampling
from coati.sampling.sampler import Sampler, ScoringModels
from coati.sampling.task import Task

PromptReader = Callable[[RLConfig, Codec, Lengths], PromptData]


class SamplerSetup:
    """A sampler in two steps, so that a mistake in the flags or the data is found before any weights load.

    The constructor reads the prompts and imports the user's code. It does not talk to other ranks.
    """

    def __init__(
        self,
        config: RLConfig,
        assembly: Assembly,
        rewards: Sequence[Any],
        lengths: Lengths,
        resources: ExitStack,
        read_prompts: PromptReader = encoded_prompts,
    ) -> None:
        """Environments are closed with `resources`. With tools or an environment, `read_prompts` is not used."""
        self.codec = codec = codec_of(assembly.source, config)
        self.context = RewardContext(assembly.world, config.has_environment)
        if config.is_multi_turn:
            player = Player(config, codec, lengths.total, resources, self.context.imported)
            self.task = Task(player.prompts(config, lengths), lengths, player)
        else:
            self.task = Task(read_prompts(config, codec, lengths), lengths)
        self.sampling = Sampling.of(config, codec, lengths.reply, lengths.total)
        self._environment_reward = self.task.player.reward if self.task.player else None
        self.has_reward = bool(rewards or self._environment_reward)
        self._rewards = RewardBuilder(config, rewards, assembly, column_names(self.task.data), self.context)

    def require_reward(self) -> None:
        """Refuse a run whose only hope of a reward was its environment. Other flags have been checked by now."""
        if not self.has_reward:
            raise UserError("--environment_factory has no get_reward method. Add one, or give --reward_fn.")

    def load_reward(self) -> None:
        """Load the reward models, on all ranks together."""
        if self.has_reward:
            self.task.reward = self._rewards.build(self._environment_reward)

    def sampler(self, rollout: Rollout, models: ScoringModels, version: Callable[[], int] = lambda: 0) -> Sampler:
        return Sampler(self.context.world, self.codec, rollout, self.sampling, self.context, models, version)
