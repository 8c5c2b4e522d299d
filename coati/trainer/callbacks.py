"""Let the user's code watch a run."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from coati.distributed.world import World
from coati.errors import TrainingError, UserError, brief

_HOOKS = ("on_step", "on_episode", "on_save")


class Callback:
    """Hooks into a run. Subclass it, and override what you need. Every rank is called, with the same arguments.

    `self.trainer` is the trainer, with its `config`, `step` and models.
    """

    trainer: Any

    def on_step(self, step: int, metrics: Mapping[str, float]) -> None:
        """After each optimizer step, counted from 1. In RL these are the actor's."""

    def on_episode(self, episode: int, metrics: Mapping[str, float], samples: Sequence[Mapping[str, Any]]) -> None:
        """After each RL episode. `samples` are all of its samples, each as a line of samples.jsonl without `step`."""

    def on_save(self, step: int, path: Path) -> None:
        """After a checkpoint, the best policy or the final model has been written whole."""


class Callbacks:
    """A trainer's callbacks. An exception in one is held back until the step is whole, so that it can be saved."""

    def __init__(self, callbacks: Sequence[Callback], world: World) -> None:
        if not isinstance(callbacks, list | tuple) or not all(map(_is_callback, callbacks)):
            raise UserError("callbacks must be a list of Callback objects, as in callbacks=[MyCallback()].")
        self.callbacks, self.world = callbacks, world
        self.failure: BaseException | None = None

    def attach(self, trainer: object) -> None:
        self.failure = None
        for callback in self.callbacks:
            with suppress(AttributeError):  # it may be frozen
                callback.trainer = trainer

    def call(self, hook: str, *arguments: Any) -> None:
        try:
            for callback in self.callbacks if self.failure is None else ():
                getattr(callback, hook)(*arguments)
        except (Exception, SystemExit) as error:
            self.failure = error

    def raise_failure(self) -> None:
        """Raise on all ranks if a callback has failed on any."""
        failure, self.failure = self.failure, None
        causes = self.world.gather(None if failure is None else brief(failure))
        if (rank := next((rank for rank, cause in enumerate(causes) if cause is not None), None)) is not None:
            failure = failure or TrainingError(f"A callback failed on rank {rank}: {causes[rank]}.")
            vars(failure)["on_all_ranks"] = True
            raise failure


def _is_callback(item: object) -> bool:
    return not isinstance(item, type) and any(hasattr(item, hook) for hook in _HOOKS)
