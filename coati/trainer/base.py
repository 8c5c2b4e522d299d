"""What all trainers share: the loop, and how it starts, is saved and ends."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import MappingProxyType
from typing import Any, ClassVar

from coati.assembly import Assembly
from coati.assembly.arguments import check_lora, require_type, with_settings, with_strategy
from coati.assembly.resolve import Rates, resolve
from coati.assembly.rewards import RewardsByTask
from coati.assembly.settings import Settings
from coati.assembly.unused import warn_of_unused_settings
from coati.config import TrainConfig
from coati.config.paths import check_paths
from coati.config.plugins import import_file
from coati.data import fingerprint
from coati.data.encode import image_sizes
from coati.distributed.signals import leave
from coati.errors import Interrupted, brief
from coati.models import Model
from coati.planner.host import SavedSizes, saved_sizes
from coati.runs.console import console
from coati.runs.run import Result, Run, Snapshot, Stop
from coati.seeding import generators_kept
from coati.strategies import Handle, StepStats, Strategy
from coati.trainer.callbacks import Callback, Callbacks
from coati.trainer.stages import stage
from coati.trainer.trl_hints import TRLHints

log = logging.getLogger(__name__)

MOST_SKIPS_IN_A_ROW = 10


@dataclass
class Report:
    """What a step (in RL, an episode) or an evaluation gives."""

    metrics: dict[str, float] = field(default_factory=dict)
    samples: list[dict[str, Any]] = field(default_factory=list)


class Trainer(TRLHints, ABC):
    """The base of all trainers. Every rank runs the same steps and sees the same metrics, so all stop together.

    A *step* is an optimizer step in supervised training, and an episode in RL.
    """

    settings: Settings  # resolved when the run starts
    task_rewards: RewardsByTask = MappingProxyType({})  # only RL has any
    unit = "steps"  # what messages call them
    command: ClassVar[str]
    config_class: ClassVar[type[TrainConfig]]
    default_rates: ClassVar[Rates]

    def __init__(
        self, strategy: Strategy, models: dict[str, Model], config: TrainConfig | None, callbacks: Sequence[Callback]
    ) -> None:
        """The first of `models` is the one that the run is for."""
        config = self.config_class() if config is None else config
        require_type(strategy, Strategy, "strategy", "Make one with coati.strategies.create_strategy().")
        require_type(config, self.config_class, "config")
        check_paths(config)
        (role, model), *_ = models.items()
        if "model_path" not in model.settings and config.plugin is not None:  # a command has imported it already
            import_file(config.plugin, f"--plugin {config.plugin}")
        check_lora(config, model, role)
        model.source.expect_family(config.model, "--model")
        config = with_settings(config, {"pretrain": None, "model_path": None} | model.settings, f"the {role}")
        self.strategy, self.world, self.models = strategy, strategy.world, models
        self._given_config = self.with_arguments(with_strategy(config, strategy))
        self.config: Any = self._given_config  # during a run, with every automatic choice made
        self.callbacks = Callbacks(callbacks, self.world)
        self.step = 0  # how many have been finished
        self.total_steps = 0
        self.longest = 0  # the most tokens in a row or prompt of the data, if `load_data` says
        self._saves = True

    # What each kind of trainer defines.

    @abstractmethod
    def load_data(self) -> Sequence[Sequence[Any]]:
        """Read and encode the data, and set `total_steps`. Give the rows that a resumed run must find unchanged.

        It must not talk to other ranks, because it may fail on one alone.
        """

    @abstractmethod
    def load_models(self) -> dict[str, Handle]:
        """Load the models through `self.assembly`, and give the engines of those that are trained."""

    @abstractmethod
    def train_step(self) -> Report:
        """Make step number `self.step + 1`."""

    @abstractmethod
    def evaluate(self) -> Report:
        """Measure the model on the held-out rows, if there are any."""

    @property
    @abstractmethod
    def has_held_out_rows(self) -> bool:
        """Whether `load_data` found any."""

    def with_arguments(self, config: Any) -> TrainConfig:
        """A copy of the config that also names what else the constructor was given, such as rewards."""
        return config

    def chosen_from_data(self) -> dict[str, Any]:
        """The settings that can be chosen only once the data has been read."""
        return {"micro_batch_tokens": self.assembly.fit_in_memory(self.config, self.longest, self._image_sizes)}

    def before_training(self) -> None:
        """Do what needs the starting weights. A resumed run calls it after `restore`, before it loads its own."""

    def after_step(self, report: Report) -> None:
        """Called when a step has been counted, but not yet evaluated or logged."""

    def inputs(self) -> list[tuple[str, Path]]:
        """Files beside the models and data that the run reads, each with its flag."""
        return []

    def state(self) -> dict[str, Any]:
        """All that a checkpoint needs besides the engines, as JSON. A function stands for a value that is costly.

        The position in the data follows from the step.
        """
        return {"step": self.step, "updates": self._updates, "skips_in_a_row": self._skips_in_a_row}

    def restore(self, state: Mapping[str, Any]) -> None:
        self.step, self._updates, self._skips_in_a_row = state["step"], state["updates"], state["skips_in_a_row"]

    # The loop.

    def _fit(self, **datasets: Any) -> Result:
        """Run from start to end. `datasets` go by the names of the config's fields."""
        with self._running(**datasets):
            return self.train_to_the_end()

    def train_to_the_end(self) -> Result:
        while not self.done:
            self.record(self.advance())
        return self.finish()

    @property
    def done(self) -> bool:
        return self.stop is not None or self.step >= self.total_steps

    def advance(self) -> Report:
        """Make one step, and evaluate if that is due."""
        return self.conclude(self.train_step())

    def conclude(self, report: Report) -> Report:
        """Count a step that has been made, and evaluate if that is due."""
        self.step += 1
        if self.stop is None:  # a step that stops the run makes no update, and a resumed run makes it again
            self._note_progress(report)
        self.after_step(report)
        self.callbacks.raise_failure()
        return self._evaluated(report)

    def record(self, report: Report) -> None:
        """Log the step, and save what is due."""
        run, step = self.run, self.step
        run.log(step, report.metrics, report.samples, self._held_out_samples)
        if report.samples:
            self.callbacks.call("on_episode", step, report.metrics, report.samples)
        with stage("save"):
            self._announce(run.keep_if_best(step, report.metrics, self.assembly.exports[""]))
        if self.assembly.compile_if_it_pays(report.metrics["time/total"], step, self.total_steps):
            run.settings["compile"] = self.assembly.compiled
        if self._snapshot.step == step:
            self._note_progress(None)
        self.callbacks.raise_failure()
        if not self.done:
            self._save_if_due()

    def finish(self) -> Result:
        """Export the models."""
        run, config = self.run, self.config
        if run.had_finished:
            return run.earlier_result()
        keeps_checkpoint = self.stop or config.save_every or config.need_optim_ckpt or run.saved
        if keeps_checkpoint:
            self._checkpoint()
        with stage("save"):
            result = run.finish(self.step, self.assembly.exports, self.stop)
        if not keeps_checkpoint:
            run.remove_timed_checkpoint()
        self.assembly.note_export(result.path)
        self._announce(result.path)
        self.callbacks.raise_failure()
        return result

    def count_update(self, *steps: StepStats) -> None:
        """Count one optimizer step of each trained model. It counts as skipped if any was, or if there are none."""
        skipped = not steps or any(step.skipped for step in steps)
        self._updates += not skipped
        self._skips_in_a_row = self._skips_in_a_row + 1 if skipped else 0

    # Around the loop.

    @contextmanager
    def _running(self, **datasets: Any) -> Iterator[None]:
        """Load everything, and resume if that is asked for. However the block fails, its finished steps are saved."""
        given = {name: rows for name, rows in datasets.items() if rows is not None}
        config = with_settings(self._given_config, given, "fit()")
        inputs = [(model.source.label, path) for model in self.models.values() for path in model.source.inputs()]
        with console(self.world), closing(Run(config, self.command, self.world, inputs + self.inputs())) as self.run:
            with stage("load"):
                self._start()
            try:
                yield
            except BaseException as error:
                self._save_after(error)
                if isinstance(error, Interrupted):
                    leave(error.args[0])
                raise

    def _start(self) -> None:
        run = self.run
        self.step = self._updates = self._skips_in_a_row = 0
        self.stop: Stop | None = None
        self.callbacks.attach(self)
        with self.world.sync_errors():
            self.assembly = Assembly(self.strategy, self.models, run.config, run.earlier.has_bare_models)
            self.settings = resolve(run.config, self.assembly, self.default_rates, run.ranks, self.task_rewards)
            self.config = replace(self.settings.config, save_path=run.path)
            data = self.load_data()
            self._image_sizes = image_sizes(data) if self.assembly.source.reads_images else []
        warn_of_unused_settings(self._given_config, self.assembly, self.has_held_out_rows)
        self.config = replace(self.config, **self.chosen_from_data())
        self.engines = self.load_models()
        fingerprints = list(map(fingerprint, data)), self.assembly.fingerprints()
        run.describe(self.config, self.engines, *fingerprints, self.assembly.source.tokenizer.chat_template)
        if run.had_finished:
            self.step = self.total_steps
        else:
            self._prepare_first_step()
        # A checkpoint that was rescued after a failure may hold a step that was trained, but never logged.
        unlogged = None if run.had_finished or not run.saved else run.saved.get("unlogged")
        run.open_logs(self.step - bool(unlogged), self.total_steps)
        self._note_progress(unlogged and Report(**unlogged))
        self._held_out_samples: list[dict[str, Any]] = []
        if unlogged:
            self.record(self._evaluated(Report(**unlogged)))

    def _prepare_first_step(self) -> None:
        """Restore a checkpoint if there is one. Its weights come last, because the rest needs the starting ones."""
        run = self.run
        log.info("Training for %d %s (%s).", self.total_steps, self.unit, self.assembly.summary(self.config))
        if saved := run.saved_progress(self.total_steps):
            self.restore(saved["trainer"])
        if self._saves:
            run.make_room(self._saved_sizes() if self.world.is_main else None, self.total_steps - self.step)
        self.before_training()
        if self.config.eval_start and self.has_held_out_rows:
            self._evaluate_start()
        run.load_weights()
        if self.config.compile:
            run.settings["compile"] = self.assembly.compile()

    def _saved_sizes(self) -> SavedSizes | None:
        try:
            return saved_sizes(self.models, self.assembly.sources, self.assembly.tunings, self.config)
        except Exception as error:  # a model's own code may not build without weights
            log.warning("It is unknown whether the disk has room for this model (%s).", brief(error))
            return None

    def _evaluate_start(self) -> None:
        """Evaluate the starting model. A resumed run does so again, because it may have other held-out rows."""
        with stage("evaluate"), generators_kept():  # a reward function may draw from them
            report = self.evaluate()
        self.run.note_start({f"eval/{key}": value for key, value in report.metrics.items()}, report.samples)

    def _evaluated(self, report: Report) -> Report:
        """Decide whether to stop, and evaluate if that is due."""
        if self._skips_in_a_row >= (MOST_SKIPS_IN_A_ROW if self._updates or not self.done else 1):
            reason = f"{self._skips_in_a_row} steps in a row had a non-finite reward, loss or gradient"
            self.stop = Stop(f"{reason}. Check the reward, lower --lr or try --precision fp32.", failed=True)
        held_out = Report()
        if self.done or self.step % (self.config.eval_every or self.total_steps) == 0:
            with stage("evaluate"):
                held_out = self.evaluate()
        self._held_out_samples = held_out.samples
        return Report(
            report.metrics | {f"eval/{key}": value for key, value in held_out.metrics.items()}, report.samples
        )

    def _note_progress(self, unlogged: Report | None) -> None:
        """Note what a checkpoint would hold now. Until the next update begins, a failure can still be saved from it."""
        self._snapshot: Snapshot = self.run.snapshot(self.state(), vars(unlogged) if unlogged else None)

    def _save_if_due(self) -> None:
        signal, is_due = self.run.poll()
        if signal:
            self.run.release_room()
            self._checkpoint()
            self.run.note_failure(Interrupted(signal), self.step)
            leave(signal)
        if self.config.save_every and self.step % self.config.save_every == 0:
            self._checkpoint()
        elif is_due:
            self._checkpoint(timed=True)

    def _checkpoint(self, timed: bool = False) -> None:
        with stage("save"):
            self._announce(self.run.save(self._snapshot, timed))

    def _announce(self, path: Path | None) -> None:
        if path is not None:
            self.callbacks.call("on_save", self.step, path)

    def _save_after(self, error: BaseException) -> None:
        """Save after a failure that all ranks know of, since saving takes them all. A second Ctrl-C saves nothing."""
        all_know = self.world.size == 1 or getattr(error, "on_all_ranks", False)
        if all_know and not isinstance(error, KeyboardInterrupt | GeneratorExit) and not self.run.has_ended:
            self._announce(self.run.rescue(self._snapshot))
        self.run.note_failure(error, self.step)


def running(trainer: Trainer, saves: bool = True) -> AbstractContextManager[None]:
    """Start a trainer's run, for coati's own tools that make its steps themselves. Users start one with `fit`.

    A tool that `saves` no model needs no room for one.
    """
    trainer._saves = saves
    return trainer._running()
