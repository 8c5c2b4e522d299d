"""The names that --strategy takes."""

import logging
from dataclasses import fields, replace
from typing import Any

from coati.config.common import EngineConfig
from coati.distributed.world import World
from coati.errors import UserError
from coati.strategies.accelerate import AccelerateStrategy, delegate
from coati.strategies.base import Strategy
from coati.strategies.colossalai.gemini import GeminiStrategy
from coati.strategies.colossalai.zero2 import Zero2CpuStrategy, Zero2Strategy
from coati.strategies.compute import StrategyOptions
from coati.strategies.deepspeed import DeepSpeedZero1Strategy, DeepSpeedZero2Strategy, DeepSpeedZero3Strategy
from coati.strategies.fsdp import FSDPStrategy
from coati.strategies.naive import DDPStrategy, NaiveStrategy

log = logging.getLogger(__name__)

STRATEGIES: dict[str, type[Strategy]] = {
    kind.name: kind
    for kind in (
        *(NaiveStrategy, DDPStrategy, FSDPStrategy, Zero2Strategy, Zero2CpuStrategy, GeminiStrategy),
        *(DeepSpeedZero1Strategy, DeepSpeedZero2Strategy, DeepSpeedZero3Strategy, AccelerateStrategy),
    )
}


def register_strategy(kind: type[Strategy]) -> type[Strategy]:
    """A class decorator: make `--strategy` take the class's `name`."""
    STRATEGIES[kind.name] = kind
    return kind


def create_strategy(
    name: str | None = None, world: World | None = None, options: StrategyOptions | None = None, **settings: Any
) -> Strategy:
    """The strategy of this name, over the processes that the launcher started. Without one: naive, or ddp for several.

    `settings` are `precision`, `micro_batch_tokens`, `offload`, `frozen_models`, `generation` and `quantize`.
    """
    known = [setting.name for setting in fields(StrategyOptions)]
    if unknown := settings.keys() - set(known):
        raise UserError(f"create_strategy() takes no {min(unknown)}. Its settings are {', '.join(known)}.")
    if not isinstance(world, World | None):
        raise UserError(f"create_strategy() takes its settings by name, as in precision={world!r}.")
    EngineConfig(strategy=name, **settings)  # checks the values
    world, asked = world or World.join(), replace(options or StrategyOptions(), **settings)
    kind, options = choose_strategy(name, world, asked)
    strategy = kind(world, options)
    strategy.asked_name, strategy.asked_options = name or kind.name, asked
    return strategy


def reconfigured(strategy: Strategy, options: StrategyOptions) -> Strategy:
    """The same strategy for one run, whose config may settle what it left open."""
    if options == strategy.asked_options:
        return strategy.fresh_copy()
    return type(strategy)(strategy.world, delegate(options)[1] if strategy.asked_name == "accelerate" else options)


def choose_strategy(name: str | None, world: World, options: StrategyOptions) -> tuple[type[Strategy], StrategyOptions]:
    if name == "naive" and world.size > 1:
        log.warning("--strategy naive is for one process; these %d train as ddp.", world.size)
        name = "ddp"
    elif name == "accelerate":
        name, options = delegate(options)
    name = name or ("naive" if world.size == 1 else "ddp")
    if name not in STRATEGIES:
        raise UserError(f"--strategy {name!r} is unknown. Choose one of: {', '.join(STRATEGIES)}.")
    return STRATEGIES[name], options
