"""What it takes to add a strategy or a model family from outside. These names are public: see docs/extending.md."""

from coati.models.families import Family, register_family
from coati.strategies import Strategy, TrainingEngine, register_strategy

__all__ = ["Family", "Strategy", "TrainingEngine", "register_family", "register_strategy"]
