"""What the policy is asked to do."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from coati.agents import Player
from coati.config.lengths import Lengths
from coati.config.tasks import DEFAULT_TASK
from coati.data import EncodedPrompt, longest
from coati.data.splits import PromptData
from coati.endpoint.player import AgentPlayer, AgentReward
from coati.rewards import Reward
from coati.sampling.faults import FaultCounter
from coati.trajectory import Trajectory


@dataclass(eq=False)
class Task:
    """A set of prompts, with the limits, the tools, environment or agent, and the reward that go with them."""

    data: PromptData
    lengths: Lengths
    player: Player | AgentPlayer | None = None  # without one, a trajectory is a single reply
    reward: Reward | None = None  # without one, a trajectory's reward is NaN
    name: str = DEFAULT_TASK
    weight: float = 1.0  # decides its share of a run's groups
    faults: FaultCounter = field(default_factory=FaultCounter)

    def rewards(self, trajectory: Trajectory) -> bool:
        """Whether the trajectory is meant to have a reward. An agent may give none, and be the only one to ask."""
        return bool(trajectory.turn_rewards if isinstance(self.reward, AgentReward) else self.reward)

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
