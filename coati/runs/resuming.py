"""What an earlier run left in the folder, and whether this one may go on from it."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from coati.config import TrainConfig
from coati.distributed.world import World
from coati.errors import UserError
from coati.migration import keeping_rules
from coati.runs.checkpoints import Checkpoint, Checkpoints
from coati.runs.folder import read_record
from coati.runs.settings import batch_ranks, conflicts, ends_alike, settings_of

log = logging.getLogger(__name__)

_OPEN = (None, "auto")
# These depend on the machine or the day, or their defaults have changed. Other defaults follow from compared settings.
_CHOSEN_ONCE = ("precision", "micro_batch_tokens", "compile", "lr", "critic_lr", "max_len", "template_date")


class EarlierRun:
    """The run that --resume finds in the folder. Without that flag, or without such a run, it holds nothing.

    Its `config` is the given one, with the earlier run's choices for the settings that the user left open.
    """

    def __init__(self, config: TrainConfig, command: str, world: World, path: Path) -> None:
        self.config, self.command, self.path = config, command, path
        self.ranks = world.size  # the number of ranks that the batch flags count for
        self.record: dict[str, Any] = {}  # its run.json
        self.state: dict[str, Any] | None = None  # the state.json of its newest checkpoint
        self._checkpoint: Checkpoint | None = None  # only the first rank holds it
        if not config.resume:
            return
        with world.sync_errors():
            if world.is_main:
                self.record, self._checkpoint = read_record(path), Checkpoints(path).newest()
        self.record, self.state = world.from_main((self.record, self._checkpoint and self._checkpoint.state))
        with world.sync_errors():  # before any model loads; what was left open is compared once it has been chosen
            if self.state is not None:
                self._adopt(self.state, world)
            else:
                log.info("--resume: there is no checkpoint in %s.", path)
                self._adopt_finished()

    @property
    def has_bare_models(self) -> bool:
        """Whether the checkpoint's weights belong to models that are built with `Source.bare`."""
        return self.state is not None and self.state["bare_models"]

    def has_finished(self, facts: Mapping[str, Any]) -> bool:
        """Whether the run with these `facts` has finished already. --resume never overwrites another finished run."""
        if not self._is_complete():
            return False
        found = self._other_command(self.record) or self._conflicts(facts, self.record)
        if self.config.overwrite:
            self._refuse(found)
        return not found and ends_alike(facts["settings"], self.record["settings"])

    def check_checkpoint(self, facts: Mapping[str, Any], total_steps: int) -> None:
        """Refuse a checkpoint whose settings, models or rows differ from the `facts` of this run."""
        assert self.state is not None
        step = self.state["trainer"]["step"]
        too_short = [f"it is at step {step}, but these settings end at {total_steps}"] * (step > total_steps)
        self._refuse(self._conflicts(facts, self.state) + too_short)

    def take_checkpoint(self) -> Checkpoint | None:
        """Hand the checkpoint over and forget it, because its files will be removed when newer ones are written."""
        checkpoint, self._checkpoint = self._checkpoint, None
        return checkpoint

    def _adopt(self, state: Mapping[str, Any], world: World) -> None:
        before = state["settings"]
        self.config = _with_choices(self.config, before)
        now = settings_of(self.config.with_defaults())
        self.ranks = batch_ranks(now, before, world.size, state["batch_ranks"])
        if self.ranks != world.size:
            log.info("The run keeps its global batch: the batch flags count for %d ranks.", self.ranks)
        self._refuse(self._other_command(state) or self._changed_settings(_given(now), state))

    def _adopt_finished(self) -> None:
        """Take a finished run's rules and choices if it seems to be this run, or else its rows would look changed."""
        if self._is_complete() and not self._other_command(self.record):
            config = _with_choices(self.config, self.record["settings"])
            now = settings_of(config.with_defaults())
            if ends_alike(now, self.record["settings"]) and not self._changed_settings(_given(now), self.record):
                self.config = config

    def _is_complete(self) -> bool:
        return self.record.get("status") in ("finished", "stopped")

    def _other_command(self, before: Mapping[str, Any]) -> list[str]:
        return [f"it is a `coati {before['command']}` run"] * (before["command"] != self.command)

    def _changed_settings(self, settings: Mapping[str, Any], before: Mapping[str, Any]) -> list[str]:
        return conflicts(settings, before["settings"], self.ranks, before["batch_ranks"])

    def _conflicts(self, facts: Mapping[str, Any], before: Mapping[str, Any]) -> list[str]:
        now, then = facts["models"], before["models"]
        changed = [now[role]["name"] for role in now if then.get(role, now[role])["hash"] != now[role]["hash"]]
        rows_differ = before["data"] not in (None, facts["data"])
        return (
            self._changed_settings(facts["settings"], before)
            or [f"{name} has changed since the run started" for name in dict.fromkeys(changed)]
            or ["the training rows, or their tokens, are not the same"] * rows_differ
        )

    def _refuse(self, found: list[str]) -> None:
        if found:
            cure = "Change that back, or leave --resume out to start afresh"
            raise UserError(f"--resume cannot go on from {self.path}: {'; '.join(found)}. {cure}.")


def _with_choices(config: TrainConfig, before: Mapping[str, Any]) -> TrainConfig:
    """`config` with the earlier run's rules, and its choices for what is left open, whatever coati would choose now."""
    is_open = [name for name in _CHOSEN_ONCE if name in before and getattr(config, name, 0) in _OPEN]
    if before.get("reference") and getattr(config, "reference", True) is None:
        is_open.append("reference")  # False needs no keeping, and would hide that --kl_coef has changed
    return replace(keeping_rules(config, before), **{name: before[name] for name in is_open})


def _given(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that are not left open. `conflicts` always needs to know whether there are pretraining rows."""
    return {name: value for name, value in settings.items() if value not in _OPEN or name == "pretrain_dataset"}
