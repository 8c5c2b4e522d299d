"""Strategies own model and optimizer wrapping. Nothing outside this package asks which one runs."""

from coati.strategies.base import Strategy
from coati.strategies.compute import StrategyOptions
from coati.strategies.engine import Engine, Handle, Loss, LossFunction
from coati.strategies.registry import create_strategy, register_strategy
from coati.strategies.training import StepStats, TrainingEngine

__all__ = [
    "Engine",
    "Handle",
    "Loss",
    "LossFunction",
    "StepStats",
    "Strategy",
    "StrategyOptions",
    "TrainingEngine",
    "create_strategy",
    "register_strategy",
]
