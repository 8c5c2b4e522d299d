from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any


class Callback:
    """Subclass it, and override what you need. Every rank is called, with the same arguments."""

    def on_step(self, step: int, metrics: Mapping[str, float]) -> None:
        """After each optimizer step, counted from 1. In RL these are the actor's."""

    def on_episode(self, episode: int, metrics: Mapping[str, float], samples: Sequence[Mapping[str, Any]]) -> None:
        """After each RL episode. Each sample has its `prompt`, `completion` and `reward`."""

    def on_save(self, step: int, path: Path) -> None:
        """After a checkpoint, the best policy or the final model has been written whole."""
