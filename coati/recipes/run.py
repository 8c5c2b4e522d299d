"""What every training recipe does before and after its trainer."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import torch

from coati.config import RunConfig, TrainConfig
from coati.distributed import World
from coati.errors import TrainingError, UserError
from coati.models import Network, Source, Tuning, export
from coati.recipes.parts import start_strategy
from coati.spec import ModelSpec, OptimizerConfig
from coati.strategies import TrainingEngine
from coati.tracking import RunFolder, Tracker
from coati.tracking.dashboards import dashboard_names
from coati.trainer import Trainer

log = logging.getLogger(__name__)

# Default learning rates: for all weights, for LoRA, and for a tiny model.
RATES = {"sft": (2e-5, 2e-4, 5e-3), "reward": (1e-5, 1e-4, 1e-3), "ppo": (3e-6, 3e-5, 1e-4)}
TINY_WIDTH = 256
_INPUTS = (
    *("pretrain", "model_path", "rm_path", "rm_pretrain", "plugin"),
    *("dataset", "eval_dataset", "prompt_dataset", "pretrain_dataset"),
)


@dataclass(frozen=True)
class Result:
    """A finished run. `path` can be the `pretrain` or `rm_path` of the next."""

    path: Path
    metrics: list[dict[str, float]]  # the lines of metrics.jsonl
    stopped: str | None = None  # why the run ended early, if it did


class Run:
    """Making one checks the flags that all trainers share, and writes nothing."""

    def __init__(self, config: TrainConfig, command: str, world: World) -> None:
        self.config, self.command, self.world = config, command, world
        self.tuning = Tuning(config.lora_rank, config.lora_alpha, config.grad_checkpoint)
        self.chosen: dict[str, Any] = {}  # the values of settings that were left open
        with world.together():
            self.strategy = start_strategy(config, world)
            self.dashboards = dashboard_names(config.log_with, config.use_wandb)
        self.folder, self.path = open_folder(config, command, world)
        if world.size > 1 and world.device.type == "cpu" and torch.cuda.is_available():
            log.warning("There are fewer GPUs than processes, so ALL run on the CPU. Lower --nproc_per_node.")

    def optimizer(self, source: Source, total_steps: int) -> OptimizerConfig:
        config = self.config
        full, lora, tiny = RATES[self.command]
        if source.config.get_text_config().hidden_size <= TINY_WIDTH:
            full, lora = tiny, min(1e-2, tiny * 5)
        default = lora if config.lora_rank else full
        rate = self.chosen["lr"] = default if config.lr is None else config.lr
        decay, clip = config.weight_decay, config.max_grad_norm
        return OptimizerConfig(
            rate, total_steps, config.lr_scheduler, config.warmup_steps, decay, clip, config.adam_eps
        )

    def train(self, trainer: Trainer, exports: Mapping[str, tuple[ModelSpec, TrainingEngine]]) -> Result:
        """`exports` maps sub-folders to the models that are saved in them."""
        strategy, world = self.strategy, self.world
        self.chosen |= {"strategy": strategy.name, "precision": strategy.precision, "save_path": str(self.path)}
        self.chosen |= {"micro_batch_tokens": strategy.compute.micro_batch_tokens, "offload": strategy.compute.offload}
        how = f"{strategy.name}, {strategy.precision}, {world.size} x {world.device.type}, lr {self.chosen['lr']:g}"
        log.info("Training for %d steps (%s).", trainer.total_steps, how)
        with world.together():
            if self.folder:
                self.folder.note(settings=settings_of(self.config) | self.chosen, world_size=world.size)
            tracker = Tracker(self.folder, trainer.total_steps, self.dashboards, self.config.log_interval)
        try:
            trainer.fit(tracker)
        finally:
            tracker.close()
        for name, (spec, engine) in exports.items():
            self._save(spec, engine, self.path / name)
        return self._finish(trainer, tracker.history)

    def _save(self, spec: ModelSpec, engine: TrainingEngine, folder: Path) -> None:
        weights = {name: weight.cpu() for name, weight in engine.named_weights() if self.world.is_main}
        with self.world.together():
            if not self.world.is_main:
                return
            try:
                fresh = spec.build()
            except UserError as error:  # the starting model was moved or deleted during the run
                folder.mkdir(exist_ok=True)
                torch.save(weights, rescue := folder / "trained_weights.pt")
                raise TrainingError(
                    f"The export needs the starting model. {error} The weights are in {rescue}."
                ) from None
            assert isinstance(fresh, Network)
            export(fresh, weights, folder)

    def _finish(self, trainer: Trainer, history: list[dict[str, float]]) -> Result:
        stop = trainer.stop
        if held_out := [f"{key} {value:.4g}" for key, value in history[-1].items() if key.startswith("eval/")]:
            log.info("Held out: %s.", ", ".join(held_out))
        with self.world.together():
            if self.folder:
                self.folder.note(status="stopped" if stop else "finished", stop_reason=stop and stop.reason)
            if stop and stop.failed:
                raise TrainingError(f"{stop.reason} The last finite weights are in {self.path}.")
        if stop:
            log.warning("Stopped early, at step %d. %s", len(history), stop.reason)
        log.info("Saved to %s.", self.path)
        return Result(self.path, history, stop.reason if stop else None)


def open_folder(config: RunConfig, command: str, world: World) -> tuple[RunFolder | None, Path]:
    """The first rank's folder, and its path on every rank."""
    folder = None
    with world.together():
        if world.is_main:
            inputs = {name: getattr(config, name, None) for name in _INPUTS}
            folder = RunFolder(config.save_path, command, config.overwrite, inputs)
    return folder, world.from_main(folder and folder.path)


def settings_of(config: RunConfig) -> dict[str, Any]:
    """Rows and functions that were passed from Python are only named."""
    values = {setting.name: getattr(config, setting.name) for setting in fields(config)}
    return {
        name: value if isinstance(value, str | int | float | None) else f"<{getattr(value, '__name__', 'rows')}>"
        for name, value in values.items()
    }
