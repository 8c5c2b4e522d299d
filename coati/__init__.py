"""Teach a language model from feedback: supervised fine-tuning, a reward model, then PPO.

The names in `__all__` are the public interface. Everything in the sub-packages may change.
"""

from typing import TYPE_CHECKING, Any

from coati.config import ChatConfig, DemoConfig, PPOConfig, RewardConfig, ScoreConfig, SFTConfig
from coati.errors import TrainingError, UserError

if TYPE_CHECKING:
    from coati.recipes import DemoResult, Result, chat, demo, score, train_ppo, train_reward_model, train_sft

__version__ = "0.1.0"
__all__ = [
    "ChatConfig",
    "DemoConfig",
    "DemoResult",
    "PPOConfig",
    "Result",
    "RewardConfig",
    "SFTConfig",
    "ScoreConfig",
    "TrainingError",
    "UserError",
    "chat",
    "demo",
    "score",
    "train_ppo",
    "train_reward_model",
    "train_sft",
]


def __getattr__(name: str) -> Any:
    # The recipes import torch, which `--help` must not wait for.
    if name not in __all__:
        raise AttributeError(f"module 'coati' has no attribute {name!r}")
    from coati import recipes

    return getattr(recipes, name)
