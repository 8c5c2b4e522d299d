"""The names that --strategy takes."""

import logging

from coati.distributed.world import World
from coati.errors import UserError
from coati.strategies.accelerate import AccelerateStrategy, delegate
from coati.strategies.base import Strategy
from coati.strategies.colossalai import GeminiStrategy, Zero2CpuStrategy, Zero2Strategy
from coati.strategies.compute import StrategyOptions
from coati.strategies.ddp import DDPStrategy
from coati.strategies.deepspeed import DeepSpeedZero1Strategy, DeepSpeedZero2Strategy, DeepSpeedZero3Strategy
from coati.strategies.fsdp import FSDPStrategy
from coati.strategies.naive import NaiveStrategy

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


def create_strategy(name: str | None, world: World, options: StrategyOptions) -> Strategy:
    kind, options = choose_strategy(name, world, options)
    return kind(world, options)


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
