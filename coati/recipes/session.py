"""What surrounds a trainer's steps: logs, checkpoints, signals, the best policy and the export."""

import logging
import math
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from coati.data import fingerprint
from coati.distributed.signals import leave, noted_signals
from coati.errors import TrainingError, UserError
from coati.runs import Tracker
from coati.runs.checkpoints import Checkpoints
from coati.runs.saving import can_save, export_model, load_checkpoint, replacing, save_checkpoint
from coati.runs.settings import ends_alike, refuse, settings_of
from coati.strategies import Handle
from coati.strategies.spec import ModelSpec
from coati.strategies.state import counters
from coati.trainer import Report, Trainer
from coati.trainer.stages import stage

if TYPE_CHECKING:
    from coati.recipes.run import Run

log = logging.getLogger(__name__)

LOGGED_SAMPLES = 8
WORTH_COMPILING_SECONDS = 900  # compiling takes a minute or two, and saves about a quarter of a GPU's time

Exports = Mapping[str, tuple[ModelSpec, Handle]]  # sub-folders, and the models that are saved in them


@dataclass(frozen=True)
class Result:
    """A finished run. `path` can be the `pretrain` or `rm_path` of the next."""

    path: Path
    metrics: list[dict[str, float]]  # the lines of metrics.jsonl
    stopped: str | None = None  # why the run ended early, if it did


class Session(ExitStack):
    """Inside it, `record` each step, and `finish` after the last."""

    def __init__(self, run: "Run", trainer: Trainer, exports: Exports) -> None:
        super().__init__()
        self.run, self.trainer, self.exports = run, trainer, exports
        self.config, self.world, self.folder = run.config, run.world, run.folder
        self.settings = settings_of(run.config) | run.chosen
        self.facts: dict[str, Any] = {"settings": self.settings, "world_size": run.world.size}
        self.facts |= {"batch_ranks": run.ranks, "data": [fingerprint(rows) for rows in trainer.training_data]}
        self.best = -math.inf  # held-out reward
        self.saved_step = 0
        self.can_save = all(map(can_save, trainer.engines.values()))

    def __enter__(self) -> "Session":
        run, trainer, config = self.run, self.trainer, self.config
        with self.world.sync_errors():
            if not self.can_save and (config.save_every or config.need_optim_ckpt or run.saved):
                raise UserError(f"--strategy {run.strategy.name} has no checkpoints. Build its optimizer with adamw().")
        self.was_over = self._is_over_already()
        if self.was_over:
            trainer.step = trainer.total_steps
            with self.world.sync_errors():
                self.tracker = Tracker(self.folder, trainer.step, trainer.total_steps, (), config.log_interval)
        else:
            self._begin()
        if trainer.step:
            self.tracker.history = self.world.from_main(self.tracker.history)
        self.callback(self.tracker.close)
        self.signals = self.enter_context(noted_signals())
        self.push(self._note_failure)
        return self

    def train(self) -> None:
        while not self.trainer.done:
            self.record(self.trainer.advance())

    def record(self, report: Report) -> None:
        trainer, config, step = self.trainer, self.config, self.trainer.step
        self.tracker.log(
            step, report.metrics, report.samples[:LOGGED_SAMPLES], report.held_out_samples[:LOGGED_SAMPLES]
        )
        for callback in trainer.callbacks if report.samples else ():
            callback.on_episode(step, report.metrics, report.samples)
        if config.eval_every and report.metrics.get("eval/reward", math.nan) > self.best:
            self._keep_best(report.metrics["eval/reward"])
        self._compile_if_it_pays(report.metrics["time/total"])
        if trainer.done:
            return
        interrupt = max(self.world.gather(max(self.signals, default=0)))
        if interrupt or (config.save_every and step % config.save_every == 0):
            self.checkpoint()
        if interrupt:
            saved = f"--resume goes on from step {self.saved_step}" if self.saved_step else "There is no checkpoint"
            log.warning("Interrupted after step %d. %s in %s.", step, saved, self.run.path)
            leave(interrupt)

    def checkpoint(self) -> None:
        step = self.trainer.step
        if step == self.saved_step or not self.can_save:
            return
        trainer, engines = self.trainer, self.trainer.engines
        state = self.facts | {"command": self.run.command, "best": self.best if math.isfinite(self.best) else None}
        state |= {"trainer": trainer.state(), "engines": {role: engines[role].submit(counters)() for role in engines}}
        with stage("save"):
            keep = self.config.keep_checkpoints
            path = save_checkpoint(engines, Checkpoints(self.run.path), step, state, keep, self.tracker.flush)
        if path is not None:
            self.saved_step = step
            self._announce(path)

    def finish(self) -> Result:
        path, history, stop = self.run.path, self.tracker.history, self.trainer.stop
        if self.was_over:
            log.info("The run in %s has finished already.", path)
            return Result(path, history, self.run.earlier.get("stop_reason"))
        if not stop and (self.config.save_every or self.config.need_optim_ckpt or self.saved_step):
            self.checkpoint()
        with self.world.sync_errors():
            if self.folder:
                self.folder.claim()
                for file in self.tracker.files.values():
                    file.append()
        with stage("save"):
            for name, (spec, engine) in self.exports.items():
                export_model(spec, engine, path / name)
        if history and (held_out := [f"{k} {v:.4g}" for k, v in history[-1].items() if k.startswith("eval/")]):
            log.info("Held out: %s.", ", ".join(held_out))
        with self.world.sync_errors():
            if self.folder:
                status = "finished" if not stop else "failed" if stop.failed else "stopped"
                self.folder.note(status=status, stop_reason=stop and stop.reason)
            if stop and stop.failed:
                raise TrainingError(f"{stop.reason} The last finite weights are in {path}.")
        if stop:
            log.warning("Stopped early, at step %d. %s", self.trainer.step, stop.reason)
        log.info("Saved to %s.", path)
        self._announce(path)
        return Result(path, history, stop.reason if stop else None)

    def _begin(self) -> None:
        run, trainer, folder = self.run, self.trainer, self.folder
        if run.saved:
            self._resume(run.saved)
        else:
            trainer.begin()
        if self.settings["compile"]:
            self.settings["compile"] = run.compile()
        with self.world.sync_errors():
            if folder:
                folder.note(**self.facts)
            self.tracker = Tracker(folder, trainer.step, trainer.total_steps, run.dashboards, self.config.log_interval)
            if folder and run.saved:
                folder.claim(resumed=True)
                Checkpoints(run.path).set_aside_after(trainer.step)

    def _is_over_already(self) -> bool:
        earlier, settings = self.run.earlier, self.settings
        if earlier.get("status") not in ("finished", "stopped") or earlier["command"] != self.run.command:
            return False
        return ends_alike(settings, earlier["settings"]) and not self._conflicts(earlier)

    def _conflicts(self, before: Mapping[str, Any]) -> list[str]:
        rows_differ = before.get("data", self.facts["data"]) != self.facts["data"]
        found = self.run.conflicts(self.settings, before)
        return found or ["the training rows, or their tokens, are not the same"] * rows_differ

    def _resume(self, saved: Mapping[str, Any]) -> None:
        trainer, step = self.trainer, saved["trainer"]["step"]
        with self.world.sync_errors():
            too_short = [f"it is at step {step}, but these flags end at {trainer.total_steps}"]
            refuse(self._conflicts(saved) + too_short * (step > trainer.total_steps), self.run.path)
        trainer.restore(saved["trainer"])
        trainer.begin()
        load_checkpoint(trainer.engines, saved, self.run.checkpoint)
        self.run.checkpoint = None  # close its files, which pruning will remove
        self.saved_step, self.best = step, -math.inf if saved["best"] is None else saved["best"]
        log.info("Resuming after step %d.", step)

    def _keep_best(self, reward: float) -> None:
        path = self.run.path / "best"
        try:
            with stage("save"), replacing(path if self.folder else None):
                export_model(*self.exports[""], path)
        except TrainingError as error:
            if not error.on_all_ranks:
                raise
            log.warning("The best policy so far, of episode %d, was not kept. %s", self.trainer.step, error)
            return
        self.best = reward
        self.facts["best_episode"] = self.trainer.step
        if self.folder:
            self.folder.note(best_episode=self.trainer.step)
        self._announce(path)

    def _compile_if_it_pays(self, seconds: float) -> None:
        """Decided once, by the second step: the first is slow for reasons of its own."""
        settings, trainer = self.settings, self.trainer
        if settings["compile"] is None and trainer.step >= 2:
            pays = self.world.from_main(seconds * (trainer.total_steps - trainer.step) > WORTH_COMPILING_SECONDS)
            settings["compile"] = pays and self.run.compile()

    def _announce(self, path: Path) -> None:
        for callback in self.trainer.callbacks:
            callback.on_save(self.trainer.step, path)

    def _note_failure(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is not None and self.folder and self.folder.record["status"] == "running":
            self.folder.note(status="failed" if issubclass(kind, Exception) else "interrupted")
