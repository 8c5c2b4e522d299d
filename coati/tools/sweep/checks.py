"""Refuse a run's flags before any run starts. Models and data are left to each run, which may see other disks."""

from collections import Counter
from collections.abc import Callable, Sequence

from coati.config import TrainConfig
from coati.config.options import Options, each
from coati.config.plugins import import_file
from coati.config.rewards import RewardOptions
from coati.errors import UserError, written
from coati.runs.dashboards import named_dashboards
from coati.tools.sweep.suite import Suite, Trial

Parser = Callable[[Sequence[str]], Options]


def check_suite(suite: Suite, parse: Parser, file: str) -> None:
    plugins: set[str] = set()
    for trial in {trial.variant: trial for trial in reversed(suite.trials)}.values():  # its seeds differ in no more
        try:
            config = _config(trial, parse)
            if config.plugin and str(config.plugin) not in plugins:  # it may register a strategy or a family
                import_file(config.plugin, f"--plugin {config.plugin}")
                plugins.add(str(config.plugin))
            _check_names(config)
        except UserError as error:
            raise UserError(f"{file}, run {trial.name}: {written(error)}") from None


def _config(trial: Trial, parse: Parser) -> TrainConfig:
    config = parse(trial.arguments)
    if not isinstance(config, TrainConfig):
        raise UserError(f"`command` is {trial.arguments[0]}, but must be a trainer, such as sft or ppo.")
    for flag, times in Counter(argument[2:].partition("=")[0] for argument in trial.arguments[1:]).items():
        if times > 1 and len(each(getattr(config, flag, None))) < 2:
            raise UserError(f"`{flag}` takes one value, not a list. To try each, put it under `grid`.")
    return config


def _check_names(config: TrainConfig) -> None:
    """Those that a config cannot check by itself, because they stand in a registry."""
    from coati.models.families import family_named
    from coati.rewards.build import check_addresses
    from coati.strategies.registry import STRATEGIES

    if config.strategy and config.strategy not in STRATEGIES:
        raise UserError(f"--strategy {config.strategy!r} is unknown. Choose one of: {', '.join(STRATEGIES)}.")
    for flag in ("model", "rm_model"):
        if family := getattr(config, flag, None):
            family_named(family, f"--{flag}")
    named_dashboards(config.log_with, config.use_wandb)
    if isinstance(config, RewardOptions):
        check_addresses(config)
