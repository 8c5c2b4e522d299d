"""What surrounds any training loop: the folder, logs, checkpoints, signals and the export."""

import json
import logging
import math
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property
from operator import attrgetter
from pathlib import Path
from typing import Any, Literal, NamedTuple

from transformers import AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase

from coati.config import TrainConfig
from coati.distributed.signals import noted_signals
from coati.distributed.world import World
from coati.errors import Interrupted, TrainingError, UserError, brief, spelled, written
from coati.models import Source
from coati.models.architectures import classifier_class, language_model_class
from coati.planner.host import SavedSizes
from coati.runs.checkpoints import Checkpoints, can_save, export_model, load_checkpoint, save_checkpoint
from coati.runs.disk import rebase_adapters, replace_folder, staged
from coati.runs.folder import run_to_resume
from coati.runs.inputs import open_folder
from coati.runs.resuming import EarlierRun
from coati.runs.room import Room
from coati.runs.samples import Rows, chosen_samples
from coati.runs.settings import settings_of
from coati.runs.tracker import Tracker, dashboard_names, json_line
from coati.strategies import Handle
from coati.strategies.precision import DTYPES
from coati.strategies.spec import ModelSpec
from coati.strategies.state import counters

log = logging.getLogger(__name__)

START_SAMPLES = 8  # the most that run.json holds
_HEADLINES = ("eval/reward", "eval/loss", "eval/accuracy")


@dataclass(frozen=True)
class Result:
    """A finished run. `path` can be the `pretrain` or `rm_path` of the next."""

    path: Path
    metrics: list[dict[str, float]]  # the lines of metrics.jsonl
    stopped: str | None = None  # why the run ended early, if it did
    start: dict[str, float] = field(default_factory=dict)  # the starting model's held-out metrics, as `eval/...`
    trust_remote_code: bool = field(default=False, repr=False)  # as the run had it

    @cached_property
    def model(self) -> PreTrainedModel:
        """The trained model as plain `transformers` loads it, on the CPU. It is read from `path` on first use."""
        source = Source.open(self.path, "The model in", trust_remote_code=self.trust_remote_code)
        kind = classifier_class(source.config) if source.was_classifier else language_model_class(source.config)
        return kind.from_pretrained(self.path, dtype="auto", trust_remote_code=self.trust_remote_code)

    @cached_property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        """The trained model's tokenizer, with the chat template and the pad token that the run gave it."""
        return AutoTokenizer.from_pretrained(self.path, trust_remote_code=self.trust_remote_code)


@dataclass(frozen=True)
class Stop:
    reason: str
    failed: bool = False


class Export(NamedTuple):
    spec: ModelSpec
    engine: Handle


class Snapshot(NamedTuple):
    """All of a checkpoint but its tensors. It can be written only until the next update begins."""

    step: int
    state: dict[str, Any]
    updates_begun: dict[str, int]


class Poll(NamedTuple):
    signal: int  # one that has reached any rank, or 0
    is_checkpoint_due: bool  # by the clock


class Run:
    """A training run's dealings with its folder. All ranks call each method.

    Creating one checks the folder and locks it until `close`, but changes nothing in it.
    """

    def __init__(self, config: TrainConfig, command: str, world: World, inputs: Sequence[tuple[str, Path]]) -> None:
        if world.size > 1:
            World.join(config.distributed_timeout)
        self.command, self.world = command, world
        self.resources = ExitStack()  # what must be closed when the run ends
        if config.resume and config.save_path is None:
            config = replace(config, save_path=world.from_main(run_to_resume(command) if world.is_main else None))
        self.folder, self.path = open_folder(config, command, world, inputs)
        if self.folder:
            self.resources.callback(self.folder.release)
        try:
            self.earlier = EarlierRun(config, command, world, self.path)
            with world.sync_errors():
                self.dashboards = dashboard_names(config.log_with, config.use_wandb)
        except BaseException:
            self.close()
            raise
        self.config, self.ranks, self.saved = self.earlier.config, self.earlier.ranks, self.earlier.state
        self.saved_step = 0
        self._saved_at = self._polled_at = time.monotonic()
        self._room: Room | None = None
        self.best = -math.inf  # the highest held-out reward so far
        self.has_ended = False

    def describe(
        self,
        config: TrainConfig,
        engines: Mapping[str, Handle],
        data: list[str],
        models: Mapping[str, Any],
        chat_template: Any,
    ) -> None:
        """Note the run's facts, once all is loaded and chosen. `data` and `models` are fingerprints."""
        self.config, self.engines, self.settings = config, engines, settings_of(config)
        self.chat_template = chat_template  # with it, a checkpoint can be exported without the rows that chose it
        self.facts: dict[str, Any] = {"settings": self.settings, "world_size": self.world.size}
        self.facts |= {"batch_ranks": self.ranks, "data": data, "models": models}
        self.facts |= {"bare_models": True} if self.earlier.has_bare_models else {}
        self.can_save = all(map(can_save, engines.values()))
        with self.world.sync_errors():
            if not self.can_save and (config.save_every or config.need_optim_ckpt or self.saved):
                raise UserError(f"--strategy {config.strategy} has no checkpoints. Build its optimizer with adamw().")
            if not self.can_save and config.save_minutes:
                log.warning("--strategy %s has no checkpoints, so a run that is cut short is lost.", config.strategy)
            self.had_finished = self.has_ended = self.earlier.has_finished(self.facts)

    def saved_progress(self, total_steps: int) -> Mapping[str, Any] | None:
        """The state of the checkpoint to go on from, if that fits this run."""
        if self.saved:
            with self.world.sync_errors():
                self.earlier.check_checkpoint(self.facts, total_steps)
        return self.saved

    def make_room(self, sizes: SavedSizes | None, steps: int) -> None:
        """Refuse a disk that is too small for the remaining `steps`. Only the first rank needs to know the `sizes`."""
        with self.world.sync_errors():
            if self.folder and sizes:
                sizes = sizes if self.can_save else sizes._replace(checkpoint=0)
                self._room = Room(self.path, self.config, sizes, steps, is_resumed=bool(self.saved))
                self.resources.callback(self.release_room)

    def release_room(self) -> None:
        """Give up what was set aside for the export, because the run is about to write its last files."""
        if self._room:
            self._room.release()

    def note_start(self, metrics: Mapping[str, float], samples: Rows) -> None:
        """Note the starting model's evaluation. It goes into run.json, because metrics.jsonl holds only steps."""
        keys = ("task", "prompt", "completion", "reward", "messages")
        samples = chosen_samples(chosen_samples(samples, self._sample_limit), START_SAMPLES)
        shown = [{key: sample[key] for key in keys if key in sample} for sample in samples]
        self.facts["start"] = {"metrics": _as_json(metrics), "samples": list(map(_as_json, shown))}

    def load_weights(self) -> None:
        if saved := self.saved:
            load_checkpoint(self.engines, saved, self.earlier.take_checkpoint())
            self.saved_step = saved["trainer"]["step"]
            self.best = -math.inf if saved["best"] is None else saved["best"]
            self.facts |= {"best_episode": saved["best_episode"]} if "best_episode" in saved else {}
            log.info("Resuming after step %d.", self.saved_step)

    def open_logs(self, logged_steps: int, total_steps: int) -> None:
        folder, is_live = self.folder, not self.had_finished
        with self.world.sync_errors():
            if folder and is_live:
                folder.carry_over(self.earlier.record if self.saved else {})
                folder.note(**self.facts)
            dashboards = self.dashboards if is_live else ()
            self.tracker = Tracker(folder, logged_steps, total_steps, dashboards, self.config.log_interval)
            if folder and is_live and self.saved:
                folder.claim(resumed=True)
                Checkpoints(self.path).set_aside_after(self.saved_step)
        if logged_steps:
            self.tracker.history = self.world.from_main(self.tracker.history)
        self.resources.callback(self.tracker.close)
        self._signals = self.resources.enter_context(noted_signals())

    def log(self, step: int, metrics: Mapping[str, float], samples: Rows, held_out_samples: Rows) -> None:
        # Every evaluation logs the same prompts, so that their replies can be compared.
        limit = self._sample_limit
        self.tracker.log(step, metrics, chosen_samples(samples, limit, step), chosen_samples(held_out_samples, limit))

    @property
    def _sample_limit(self) -> int | Literal["all"]:
        return getattr(self.config, "log_samples", 8)  # only RL has samples

    def poll(self) -> Poll:
        """Look for a signal and at the clock, between two steps. Each rank has its own, so here they agree on one."""
        now, before = time.monotonic(), self._polled_at
        after_next_step = now + (now - before) - self._saved_at  # if it takes as long as the last
        is_due = 0 < 60 * self.config.save_minutes <= after_next_step
        self._polled_at = now
        signals, dues = zip(*self.world.gather((max(self._signals, default=0), is_due)), strict=True)
        return Poll(max(signals), any(dues))

    def snapshot(self, trainer_state: dict[str, Any], unlogged: Mapping[str, Any] | None) -> Snapshot:
        """What a checkpoint would hold now. `unlogged` is the report of a step that is not yet evaluated and logged."""
        engines = {role: engine.submit(counters)() for role, engine in self.engines.items()}
        state = self.facts | {"command": self.command, "best": self.best if math.isfinite(self.best) else None}
        state |= {"trainer": trainer_state, "engines": engines, "chat_template": self.chat_template}
        state |= {"unlogged": unlogged} if unlogged else {}
        return Snapshot(trainer_state["step"], state, self._updates_begun())

    def _updates_begun(self) -> dict[str, int]:
        return {role: engine.submit(attrgetter("updates_begun"))() for role, engine in self.engines.items()}

    def save(self, snapshot: Snapshot, timed: bool = False) -> Path | None:
        """Write a checkpoint, if that is possible and there is none for this step. `timed`: --save_minutes asks."""
        if snapshot.step == self.saved_step or not self.can_save or self._updates_begun() != snapshot.updates_begun:
            return None
        trainer = {key: value() if callable(value) else value for key, value in snapshot.state["trainer"].items()}
        with self.world.sync_errors():
            if self.folder:
                self.folder.claim()
        state = json.loads(json.dumps(snapshot.state | {"trainer": trainer}, default=str))
        state |= {"timed": True} if timed else {}
        keep = self.config.keep_checkpoints
        path = save_checkpoint(self.engines, Checkpoints(self.path), snapshot.step, state, keep, self.tracker.flush)
        self._saved_at = self._polled_at = time.monotonic()
        self.saved_step = self.saved_step if path is None else snapshot.step
        return path

    def rescue(self, snapshot: Snapshot) -> Path | None:
        """Try to save after a failure. A second error is only logged, so that it does not hide the first."""
        self.release_room()
        try:
            return self.save(snapshot)
        except Exception as error:
            log.warning("Step %d could not be saved either (%s).", snapshot.step, brief(error))
            return None

    def note_failure(self, error: BaseException, step: int) -> None:
        if self.has_ended:
            return
        self.has_ended = True
        has_failed = isinstance(error, Exception) and not isinstance(error, Interrupted)
        if self.folder:
            self.folder.note(status="failed" if has_failed else "interrupted")
        saved = f"--resume goes on from step {self.saved_step}" if self.saved_step else "There is no checkpoint"
        if step or not has_failed:
            log.warning(
                "%s after step %d. %s in %s.", "Failed" if has_failed else "Interrupted", step, saved, self.path
            )

    def keep_if_best(self, step: int, metrics: Mapping[str, float], policy: Export) -> Path | None:
        """Export the policy to `best/`, if its held-out reward is the highest so far."""
        if not (self.config.eval_every and metrics.get("eval/reward", math.nan) > self.best):
            return None
        path = self.path / "best"
        try:
            with staged(path, self.world.is_main) as staging:
                export_model(*policy, staging, DTYPES[self.config.export_dtype])
                with self.world.sync_errors():
                    if self.folder:
                        rebase_adapters(staging, staging, path)
                        replace_folder(staging, path)
        except TrainingError as error:
            if not error.on_all_ranks:
                raise
            log.warning("The best policy so far, of episode %d, was not kept. %s", step, written(error))
            return None
        self.best, self.facts["best_episode"] = metrics["eval/reward"], step
        if self.folder:
            self.folder.note(best_episode=step)
        return path

    def finish(self, step: int, exports: Mapping[str, Export], stop: Stop | None) -> Result:
        """Export the models and end the run. An earlier model stays in the folder until the new one is whole."""
        folder, history, start = self.folder, self.tracker.history, _start_metrics(self.facts)
        self.release_room()
        with self.world.sync_errors():
            if folder:
                folder.claim()
                for file in self.tracker.files.values():
                    file.append()
        with staged(self.path / "export", self.world.is_main) as staging:
            try:
                for name, (spec, engine) in exports.items():
                    export_model(spec, engine, staging / name, DTYPES[self.config.export_dtype])
            except TrainingError as error:
                for rescued in staging.glob("trained_weights.*") if folder else ():
                    rescued.replace(self.path / rescued.name)
                error.args = (written(error).replace(str(staging), str(self.path)),)
                raise
            with self.world.sync_errors():
                if folder:
                    status = "finished" if not stop else "failed" if stop.failed else "stopped"
                    folder.install(staging, status=status, stop_reason=stop and stop.reason)
        self.has_ended = True
        if history and (held_out := [f"{k} {v:.4g}" for k, v in history[-1].items() if k.startswith("eval/")]):
            log.info("Held out: %s.", ", ".join(held_out))
            for key in (key for key in _HEADLINES if key in start and key in history[-1]):
                log.info("Training took %s from %.4g to %.4g.", key, start[key], history[-1][key])
        if stop and stop.failed:
            raise TrainingError.on_every_rank(f"{stop.reason} The last finite weights are in {self.path}.")
        if stop:
            log.warning("Stopped early, at step %d. %s", step, stop.reason)
        log.info("Saved to %s.", self.path)
        return Result(self.path, history, spelled(stop.reason) if stop else None, start, self.config.trust_remote_code)

    def remove_timed_checkpoint(self) -> None:
        if self.folder:
            Checkpoints(self.path).remove_timed()

    def earlier_result(self) -> Result:
        log.info("The run in %s has finished already.", self.path)
        reason, start = self.earlier.record.get("stop_reason"), _start_metrics(self.earlier.record)
        return Result(self.path, self.tracker.history, reason and spelled(reason), start, self.config.trust_remote_code)

    def close(self) -> None:
        self.resources.close()


def _as_json(row: Mapping[str, Any]) -> Any:
    return json.loads(json_line(row))


def _start_metrics(record: Mapping[str, Any]) -> dict[str, float]:
    metrics = record.get("start", {}).get("metrics", {})
    return {key: math.nan if value is None else value for key, value in metrics.items()}
