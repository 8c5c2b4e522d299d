"""What every training recipe starts with: a strategy, a folder, and what an earlier run left there."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from coati.config import RunConfig, TrainConfig
from coati.distributed.world import World
from coati.models import Source, Tuning
from coati.recipes.builders import default_max_len, start_strategy, within_context
from coati.recipes.planning import budget_that_fits
from coati.recipes.session import Exports, Result, Session
from coati.runs import RunFolder
from coati.runs.checkpoints import Checkpoint, Checkpoints
from coati.runs.console import console
from coati.runs.dashboards import dashboard_names
from coati.runs.folder import read_record
from coati.runs.launch import RemoteWorkers
from coati.runs.settings import batch_ranks, conflicts, refuse, settings_of
from coati.strategies import Strategy
from coati.strategies.remote import RemoteStrategy
from coati.strategies.spec import OptimizerConfig
from coati.trainer import Callback, Trainer
from coati.trainer.stages import stage

log = logging.getLogger(__name__)

# Default learning rates: for all weights, for LoRA, and for a tiny model.
RATES = {
    "sft": (2e-5, 2e-4, 5e-3),
    "reward": (1e-5, 1e-4, 1e-3),
    "dpo": (1e-6, 1e-5, 1e-4),
    "ppo": (3e-6, 3e-5, 1e-4),
    "grpo": (3e-6, 3e-5, 1e-4),
}
TINY_WIDTH = 256
_INPUTS = (
    *("pretrain", "model_path", "rm_path", "rm_pretrain", "plugin"),
    *("dataset", "eval_dataset", "prompt_dataset", "pretrain_dataset"),
)
_OPEN = (None, "auto")


@contextmanager
def running(
    config: TrainConfig, command: str, callbacks: Sequence[Callback] = (), elsewhere: RemoteWorkers | None = None
) -> Iterator["Run"]:
    world = World.join()
    with console(world), closing(Run(config, command, world, callbacks)) as run, stage("load"):
        run.elsewhere = elsewhere or {}
        yield run


class Run:
    """Making one checks the flags that all trainers share, and holds the folder until `close`, but changes nothing."""

    def __init__(self, config: TrainConfig, command: str, world: World, callbacks: Sequence[Callback] = ()) -> None:
        self.config, self.command, self.world, self.callbacks = config, command, world, callbacks
        self.tuning = Tuning.of(config)
        self.ranks = world.size  # that the batch flags count for
        self.earlier: dict[str, Any] = {}  # with --resume: the run.json that was there
        self.saved: dict[str, Any] | None = None  # and the state of its newest checkpoint,
        self.checkpoint: Checkpoint | None = None  # which the first rank holds
        self.elsewhere: RemoteWorkers = {}
        self.remote: list[RemoteStrategy] = []
        self.resources = ExitStack()  # which end with the run
        self.folder, self.path = open_folder(config, command, world)
        try:
            config = self._resumed() if config.resume else config
            with world.sync_errors():
                self.strategy = strategy = start_strategy(config, world)
                self.dashboards = dashboard_names(config.log_with, config.use_wandb)
                strategy.check_compiling(config.compile)
        except BaseException:
            self.close()
            raise
        # The values of settings that were left open.
        self.chosen: dict[str, Any] = {"strategy": strategy.name, "precision": strategy.precision}
        self.chosen["offload"] = strategy.compute.offload
        budget = world.from_main(budget_that_fits(replace(config, **self.chosen), world) if world.is_main else None)
        if budget and budget < strategy.compute.micro_batch_tokens:
            log.info("Passes have at most %d tokens, so that the run fits. --micro_batch_tokens overrides.", budget)
            strategy.limit_passes(budget)
        self.chosen["micro_batch_tokens"] = strategy.compute.micro_batch_tokens
        may_compile = world.device.type == "cuda" or config.compile
        self.chosen |= {"save_path": str(self.path), "compile": config.compile if may_compile else False}
        if world.size > 1 and world.device.type == "cpu" and torch.cuda.is_available():
            log.warning("There are fewer GPUs than processes, so ALL run on the CPU. Lower --nproc_per_node.")

    def strategy_for(self, role: str) -> Strategy | RemoteStrategy:
        if role not in self.elsewhere:
            return self.strategy
        options = replace(self.strategy.options, precision=self.strategy.precision)
        self.remote.append(RemoteStrategy(self.world, self.elsewhere[role], self.config.strategy, options, role))
        return self.remote[-1]

    def compile(self) -> bool:
        return self.strategy.compile() + sum(strategy.compile() for strategy in self.remote) > 0

    def optimizer(self, source: Source, total_steps: int) -> OptimizerConfig:
        config = self.config
        full, lora, tiny = RATES[self.command]
        if source.config.get_text_config().hidden_size <= TINY_WIDTH:
            full, lora = tiny, min(1e-2, tiny * 5)
        # With stale replies, the policy takes twice as many steps before it sees what they did.
        rate = self.choose("lr", (lora if config.lora_rank else full) / (2 if getattr(config, "overlap", 0) else 1))
        decay, clip = config.weight_decay, config.max_grad_norm
        return OptimizerConfig(
            rate, total_steps, config.lr_scheduler, config.warmup_steps, decay, clip, config.adam_eps
        )

    def max_len(self, source: Source) -> int:
        return within_context(self.choose("max_len", default_max_len(source)), "--max_len", source)

    def choose(self, name: str, default: Any) -> Any:
        """A setting's value: as it was given, else as the resumed run chose it, else `default`."""
        value = getattr(self.config, name)
        if value is None:
            value = self.saved["settings"].get(name, default) if self.saved else default
        self.chosen[name] = value
        return value

    def session(self, trainer: Trainer, exports: Exports) -> Session:
        strategy, world, trainer.callbacks = self.strategy, self.world, self.callbacks
        how = f"{strategy.name}, {strategy.precision}, {world.size} x {world.device.type}, lr {self.chosen['lr']:g}"
        log.info("Training for %d steps (%s).", trainer.total_steps, how)
        return Session(self, trainer, exports)

    def train(self, trainer: Trainer, exports: Exports) -> Result:
        with closing(self), self.session(trainer, exports) as session:
            session.train()
            return session.finish()

    def conflicts(self, settings: Mapping[str, Any], before: Mapping[str, Any]) -> list[str]:
        return conflicts(settings, before["settings"], self.ranks, before.get("batch_ranks", before["world_size"]))

    def close(self) -> None:
        self.resources.close()
        if self.folder:
            self.folder.release()

    def _resumed(self) -> TrainConfig:
        """Find the checkpoint, and return the config with the automatic choices that it stores."""
        config, world = self.config, self.world
        with world.sync_errors():
            if self.folder:
                self.earlier, self.checkpoint = read_record(self.path), Checkpoints(self.path).newest()
        self.earlier, self.saved = world.from_main((self.earlier, self.checkpoint and self.checkpoint.state))
        if self.saved is None:
            log.info("--resume: there is no checkpoint in %s.", self.path)
            return config
        before, now = self.saved["settings"], settings_of(config)
        self.ranks = batch_ranks(now, before, world.size, self.saved["batch_ranks"])
        if self.ranks != world.size:
            log.info("The run keeps its global batch: the batch flags count for %d ranks.", self.ranks)
        with world.sync_errors():  # before any model loads; what was left open is compared once it has been chosen
            other = [f"it is a `coati {self.saved['command']}` run"] * (self.saved["command"] != self.command)
            given = {name: value for name, value in now.items() if value not in _OPEN or name == "pretrain_dataset"}
            refuse(other or self.conflicts(given, self.saved), self.path)
        if self.folder:
            self.folder.carry_over(self.earlier, self.saved)
        automatic = ("precision", "micro_batch_tokens", "compile")
        self.config = config = replace(config, data_version=before.get("data_version", 1))
        return replace(config, **{name: before[name] for name in automatic if now[name] in _OPEN})


def open_folder(config: RunConfig, command: str, world: World) -> tuple[RunFolder | None, Path]:
    """The first rank's folder, and its path on every rank."""
    folder = None
    with world.sync_errors():
        if world.is_main:
            inputs = {name: getattr(config, name, None) for name in _INPUTS}
            folder = RunFolder(config.save_path, command, config.overwrite, inputs)
    return folder, world.from_main(folder and folder.path)
