"""Strategies own model and optimizer wrapping. Nothing else asks which one runs. The names in `__all__` are public."""

from coati.strategies.base import Strategy
from coati.strategies.compute import StrategyOptions as StrategyOptions
from coati.strategies.engine import Engine as Engine
from coati.strategies.engine import Handle as Handle
from coati.strategies.engine import Loss as Loss
from coati.strategies.registry import create_strategy, register_strategy
from coati.strategies.training import StepStats as StepStats
from coati.strategies.training import TrainingEngine

__all__ = ["Strategy", "TrainingEngine", "create_strategy", "register_strategy"]
