"""Which prompts each episode gets."""

import math
from dataclasses import dataclass

from coati.assembly.settings import Episodes
from coati.sampling.task import Draw, Task
from coati.seeding import cycled, derive


@dataclass
class PromptOrder:
    """A task's prompts as an endless stream, which is shuffled anew for each pass. Episodes count from 1."""

    task: Task
    episodes: Episodes
    seed: int
    max_epochs: int | None = None
    replaced: int = 0  # how many prompts dynamic sampling has taken besides the episodes' own

    def draw(self, episode: int) -> Draw:
        return self._draw(self._taken(episode - 1), self._per_episode, self.seed_of(episode))

    def replacements(self, episode: int, count: int, seed: int) -> Draw:
        """The next `count` prompts, which later episodes then skip."""
        draw = self._draw(self._taken(episode), count, seed)
        self.replaced += count
        return draw

    def seed_of(self, episode: int) -> int:
        return derive(self.seed, "episode", episode)

    def episodes_needed(self) -> int | None:
        """How many episodes --max_epochs takes, if it is given. The last one is filled up from the next pass."""
        if not (self.max_epochs and self.task.data.prompts):
            return None
        return math.ceil(self.max_epochs * len(self.task.data.prompts) / self._per_episode)

    def passes_after(self, episodes: int) -> float:
        return self._taken(episodes) / len(self.task.data.prompts)

    def is_used_up_after(self, episodes: int) -> bool:
        """Whether replacements have made --max_epochs end before all its episodes have."""
        return bool(self.replaced) and self.passes_after(episodes) >= (self.max_epochs or math.inf)

    @property
    def _per_episode(self) -> int:
        return self.episodes.samples // self.episodes.group_size

    def _taken(self, episodes: int) -> int:
        return episodes * self._per_episode + self.replaced

    def _draw(self, start: int, count: int, seed: int) -> Draw:
        prompts = self.task.data.prompts
        indices = cycled(len(prompts), start, count, self.seed, "prompts")
        return self.task.draw((prompts[index] for index in indices), seed, self.episodes.group_size)
