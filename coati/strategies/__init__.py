"""Strategies own model and optimizer wrapping. Nothing outside this package asks which one runs."""

import logging

from coati.distributed import World
from coati.errors import UserError
from coati.strategies.base import Strategy
from coati.strategies.colossalai import ColossalAIZero2Strategy
from coati.strategies.ddp import DDPStrategy
from coati.strategies.engine import Engine, Loss, LossFunction, StepStats, TrainingEngine
from coati.strategies.naive import NaiveStrategy

__all__ = ["Engine", "Loss", "LossFunction", "StepStats", "Strategy", "TrainingEngine", "create_strategy"]

log = logging.getLogger(__name__)

STRATEGIES: dict[str, type[Strategy]] = {
    kind.name: kind for kind in (NaiveStrategy, DDPStrategy, ColossalAIZero2Strategy)
}


def create_strategy(
    name: str | None, world: World, precision: str = "auto", micro_batch_tokens: int | None = None
) -> Strategy:
    if name == "naive" and world.size > 1:
        log.warning("--strategy naive is for one process; these %d train as ddp.", world.size)
        name = "ddp"
    name = name or ("naive" if world.size == 1 else "ddp")
    if name not in STRATEGIES:
        raise UserError(f"--strategy {name!r} is unknown. Choose one of: {', '.join(STRATEGIES)}.")
    return STRATEGIES[name](world, precision, micro_batch_tokens)
