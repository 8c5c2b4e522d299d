"""Which prompts each episode gets."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from coati.config import RLConfig
from coati.config.left_out import is_left_out
from coati.data import EncodedPrompt
from coati.seeding import cycled


@dataclass
class PromptOrder:
    """An endless stream that is shuffled anew for each pass. A prompt comes `group_size` times in a row."""

    prompts: Sequence[EncodedPrompt]
    config: RLConfig
    ranks: int
    group_size: int
    replaced: int = 0  # how many prompts dynamic sampling has taken besides the episodes' own

    @property
    def per_episode(self) -> int:
        return self.config.num_collect_steps * self.config.experience_batch_size * self.ranks // self.group_size

    @property
    def episodes(self) -> int:
        """The last episode of `max_epochs` is filled up from the next pass."""
        config = self.config
        if not (config.max_epochs and self.prompts):
            return int(config.num_episodes)
        needed = math.ceil(config.max_epochs * len(self.prompts) / self.per_episode)
        return needed if is_left_out(config.num_episodes) else min(needed, config.num_episodes)

    def of_episode(self, episode: int) -> list[EncodedPrompt]:
        return self._groups(self._taken(episode - 1), self.per_episode)

    def replacements(self, episode: int, count: int) -> list[EncodedPrompt]:
        """The next `count` prompts, which later episodes then skip."""
        groups = self._groups(self._taken(episode), count)
        self.replaced += count
        return groups

    def passes_after(self, episodes: int) -> float:
        return self._taken(episodes) / len(self.prompts)

    def is_used_up_after(self, episodes: int) -> bool:
        """With replacements, `max_epochs` is over before all its episodes are."""
        return bool(self.replaced) and self.passes_after(episodes) >= (self.config.max_epochs or math.inf)

    def _taken(self, episodes: int) -> int:
        return episodes * self.per_episode + self.replaced

    def _groups(self, start: int, count: int) -> list[EncodedPrompt]:
        order = cycled(len(self.prompts), start, count, self.config.seed, "prompts")
        return [prompt for index in order for prompt in [self.prompts[index]] * self.group_size]
