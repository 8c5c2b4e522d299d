"""Which prompts each episode gets."""

import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any

from coati.assembly.settings import Episodes
from coati.sampling.task import Draw, Task, TaskPrompt
from coati.seeding import cycled, derive


class Shares:
    """How many of each episode's groups go to each task.

    A task gets its exact share, rounded up or down. The places that rounding leaves go to those that are furthest
    behind, so that even a task with less than one group in an episode gets its share over several.
    """

    def __init__(self, weights: Sequence[float], groups: int) -> None:
        exact = [Fraction(str(weight)) for weight in weights]
        self.quotas, self.groups = [groups * weight / sum(exact) for weight in exact], groups
        self._totals = [[0] * len(weights)]  # after 0, 1, 2, ... episodes

    def after(self, episodes: int) -> list[int]:
        """The groups that each task has had in so many episodes."""
        while len(self._totals) <= episodes:
            totals = [total + math.floor(quota) for total, quota in zip(self._totals[-1], self.quotas, strict=True)]
            rounded = [task for task, quota in enumerate(self.quotas) if quota.denominator > 1]
            rounded.sort(key=lambda task: totals[task] - len(self._totals) * self.quotas[task])
            for task in rounded[: len(self._totals) * self.groups - sum(totals)]:
                totals[task] += 1
            self._totals.append(totals)
        return self._totals[episodes]


class PromptOrder:
    """Each task's prompts as an endless stream, which is shuffled anew for each pass. Episodes count from 1."""

    def __init__(self, tasks: Sequence[Task], episodes: Episodes, seed: int, max_epochs: int | None = None) -> None:
        self.tasks, self.group_size, self.seed, self.max_epochs = tasks, episodes.group_size, seed, max_epochs
        self.shares = Shares([task.weight for task in tasks], episodes.samples // episodes.group_size)
        self.replaced = dict.fromkeys(tasks, 0)  # the prompts that dynamic sampling took besides the episodes' own

    def draw(self, episode: int) -> Draw:
        """The episode's prompts, task by task."""
        before, after = self._taken(episode - 1), self._taken(episode)
        places = [(task, place) for task in self.tasks for place in range(before[task], after[task])]
        return self._draw(places, self.seed_of(episode))

    def replacements(self, episode: int, tasks: Sequence[Task], seed: int) -> Draw:
        """The next prompt of each of these tasks, which may repeat. Later episodes skip those prompts."""
        places = []
        for task in tasks:
            places.append((task, self._taken(episode)[task]))
            self.replaced[task] += 1
        return self._draw(places, seed)

    def seed_of(self, episode: int) -> int:
        return derive(self.seed, "episode", episode)

    def episodes_needed(self) -> int | None:
        """How many episodes --max_epochs takes, if it is given. The last one is filled up from the next pass."""
        if not (self.max_epochs and self._prompt_count):
            return None
        return math.ceil(self.max_epochs * self._prompt_count / self.shares.groups)

    def passes_after(self, episodes: int) -> float:
        """The prompts that have been drawn by then, over all that there are."""
        return sum(self._taken(episodes).values()) / self._prompt_count

    def is_used_up_after(self, episodes: int) -> bool:
        """Whether replacements have made --max_epochs end before all its episodes have."""
        return any(self.replaced.values()) and self.passes_after(episodes) >= (self.max_epochs or math.inf)

    def state(self) -> list[dict[str, Any]]:
        """What a checkpoint needs of each task, as JSON."""
        return [{"replaced": count} for count in self.replaced.values()]

    def restore(self, state: Sequence[Mapping[str, Any]]) -> None:
        self.replaced = {task: saved["replaced"] for task, saved in zip(self.tasks, state, strict=True)}

    @property
    def _prompt_count(self) -> int:
        return sum(len(task.data.prompts) for task in self.tasks if task.weight)

    def _taken(self, episodes: int) -> dict[Task, int]:
        planned = zip(self.tasks, self.shares.after(episodes), strict=True)
        return {task: count + self.replaced[task] for task, count in planned}

    def _draw(self, places: Sequence[tuple[Task, int]], seed: int) -> Draw:
        """A group for each task and place in that task's stream."""
        prompts = []
        for task, place in places:
            [index] = cycled(len(task.data.prompts), place, 1, self.seed, "prompts")
            prompts.append(TaskPrompt(task, task.data.prompts[index]))
        return Draw.of(prompts, seed, self.group_size)
