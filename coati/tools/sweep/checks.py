"""Refuse, before any run starts, what a run would refuse by its flags alone.

Models and data are left to each run, which may see other disks. The users' Python files are looked at, but only a
--plugin is run.
"""

import symtable
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

from coati.config import DistillConfig, DPOConfig, RLConfig, TrainConfig
from coati.config.options import Options, each
from coati.config.placement import read_placement
from coati.config.plugins import import_file
from coati.config.tasks import naming_task
from coati.errors import UserError, brief, require_extra, written
from coati.runs.tracker import dashboard_names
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
            _check_training(config)
            if isinstance(config, RLConfig):
                _check_judges(config)
                _check_tasks(config, trial)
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


# These call the checks of the runs themselves. They import torch, which a sweep with a mistake in its file need not.


def _check_training(config: TrainConfig) -> None:
    from coati.data.columns import parse_mapping
    from coati.distributed.world import World
    from coati.models.families import family_named
    from coati.planner.jobs import refuse_quantized_training
    from coati.strategies.colossalai.gemini import NO_FP32
    from coati.strategies.compute import StrategyOptions
    from coati.strategies.quantization import check_quantization
    from coati.strategies.registry import choose_strategy
    from coati.trainer.dpo import check_loss

    name = config.strategy if config.strategy != "accelerate" else None  # whose choice depends on the launcher
    strategy, _ = choose_strategy(name, World(), StrategyOptions())
    strategy.check_compiling(config.compile)
    if strategy.name == "colossalai_gemini" and config.precision == "fp32":
        raise UserError(NO_FP32)
    if config.quantize and not (config.lora_rank or config.continue_adapter):
        refuse_quantized_training(config)
    for flag in ("quantize", "rm_quantize", "teacher_quantize"):
        if getattr(config, flag, None):
            check_quantization(strategy.name, config.frozen_models, frozen=flag != "quantize")
    for flag in ("model", "rm_model"):
        if family := getattr(config, flag, None):
            family_named(family, f"--{flag}")
    dashboard_names(config.log_with, config.use_wandb)
    parse_mapping(config.columns)
    if isinstance(config, DPOConfig):
        check_loss(config)


def _check_tasks(config: RLConfig, trial: Trial) -> None:
    from coati.assembly.rewards import check_rm_quantize
    from coati.recipes.builders import implies_reward_model

    tasks = config.task_configs()
    for name, task in tasks.items():
        with naming_task(name):
            _check_sampling(task, trial)
            _check_rewards(task)
    check_rm_quantize(config, implies_reward_model(config) or any(task.rm_path for task in tasks.values()))


def _check_sampling(config: RLConfig, trial: Trial) -> None:
    from coati.agents.player import check_template
    from coati.assembly.resolve import episodes_of
    from coati.models.lengths import check_room
    from coati.trainer.rl_setup import check_sampling

    ranks = trial.processes
    if config.placement:
        if ranks > 1:
            raise UserError("--placement starts its own ranks. Leave `processes` out.")
        ranks = read_placement(config, has_critic=hasattr(config, "critic_lr"))[0].size
    check_sampling(config, trial.arguments[0], episodes_of(config, ranks))
    check_room(config.max_input_len, config.max_new_tokens, config.max_seq_len, [])
    if config.rollout == "vllm":
        require_extra("vllm", "--rollout vllm")
    if config.mcp_server:
        require_extra("mcp", "--mcp_server")
    if config.is_multi_turn:
        check_template(config)
    for flag in ("tools", "environment", "environment_factory", "agent"):
        for address in each(getattr(config, flag)):
            _check_address(address, f"--{flag} {address}")


def _check_judges(config: RLConfig) -> None:
    """No judge is asked, because it may be reachable only from where the runs will be."""
    from coati.assembly.rewards import judges_by_task

    if any(judges_by_task(config).values()):
        require_extra("openai", "--judge_url")


def _check_rewards(config: RLConfig) -> None:
    from coati.assembly.rewards import check_reward_counts
    from coati.recipes.builders import implies_reward_model
    from coati.recipes.training import require_teacher
    from coati.rewards.build import check_addresses
    from coati.rewards.checks import CHECKS, GOLD_COLUMNS, require_inputs

    check_addresses(config)
    for function in each(config.reward_fn):
        if function in CHECKS:
            require_inputs(function, GOLD_COLUMNS)
        else:
            _check_address(function, f"--reward_fn {function}")
    models = len(each(config.rm_path)) + implies_reward_model(config)
    others = len(each(config.reward_fn)) + len(each(config.reward_url)) + bool(config.judge_url)
    if isinstance(config, DistillConfig):
        require_teacher(config)
    if models or others or not isinstance(config, DistillConfig):
        check_reward_counts(config, models, others)


def _check_address(address: str, label: str) -> None:
    """FILE.py:NAME. To run the file could load a model, or need a GPU that only the runs will have."""
    file, _, name = address.rpartition(":")
    if not file or not name.isidentifier():
        raise UserError(f"{label} must be FILE.py:NAME. Put spaces between several.")
    if not Path(file).is_file():
        raise UserError(f"{label}: there is no Python file {file}. Check the path.")
    try:
        source = Path(file).read_bytes()
        names = symtable.symtable(source, file, "exec").get_identifiers()  # type: ignore[arg-type]
    except (OSError, SyntaxError, ValueError) as error:
        raise UserError(f"{label} cannot be imported: {type(error).__name__} ({brief(error)}). Fix the file.") from None
    may_hide_names = any(sign in source for sign in (b"import *", b"globals()", b"__getattr__", b"setattr(", b"exec("))
    if name not in names and not may_hide_names:
        raise UserError(f"{label}: {file} has no {name!r}. Check the name.")
