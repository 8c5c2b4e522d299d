"""What the policy is asked to do."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from coati.agents import Player
from coati.config.lengths import Lengths
from coati.config.tasks import DEFAULT_TASK
from coati.data import EncodedPrompt, longest
from coati.data.splits import PromptData
from coati.rewards import Reward


@dataclass(eq=False)
class Task:
    """A set of prompts, with the limits, the tools or environment, and the reward that go with them."""

    data: PromptData
    lengths: Lengths
    player: Player | None = None  # without one, a trajectory is a single reply
    reward: Reward | None = None  # without one, a trajectory's reward is NaN
    name: str = DEFAULT_TASK
    weight: float = 1.0  # decides its share of a run's groups

    def draw(self, prompts: Iterable[EncodedPrompt], seed: int, group_size: int = 1) -> "Draw":
        """A batch that asks for `group_size` samples of each of these prompts."""
        return Draw.of((TaskPrompt(self, prompt) for prompt in prompts), seed, group_size)

    @property
    def longest_prompt(self) -> int:
        return max(longest(self.data.prompts), longest(self.data.held_out))


class TaskPrompt(NamedTuple):
    task: Task
    prompt: EncodedPrompt


@dataclass(frozen=True)
class Draw:
    """The prompts of one batch over all ranks, one for each sample. They may come from several tasks.

    A sample's noise depends only on `seed` and its place in `prompts`. The samples of a group are neighbours.
    """

    prompts: Sequence[TaskPrompt]
    seed: int
    group_size: int = 1

    @staticmethod
    def of(prompts: Iterable[TaskPrompt], seed: int, group_size: int = 1) -> "Draw":
        """A batch that asks for `group_size` samples of each prompt."""
        return Draw([prompt for prompt in prompts for _ in range(group_size)], seed, group_size)

    @property
    def tasks(self) -> list[Task]:
        return list(dict.fromkeys(task for task, _ in self.prompts))
