"""Teach a language model from feedback: supervised fine-tuning, a reward model, then PPO.

The names in `__all__` are the public interface. Everything in the sub-packages may change.
"""

from typing import TYPE_CHECKING, Any

from coati.config import ChatConfig, DemoConfig, DPOConfig, GRPOConfig, PPOConfig, RewardConfig, ScoreConfig, SFTConfig
from coati.distributed.huge_pages import ask_for_huge_pages
from coati.errors import TrainingError, UserError

if TYPE_CHECKING:
    from coati.recipes import (
        Callback,
        DemoResult,
        PPOLoop,
        Result,
        chat,
        demo,
        score,
        train_dpo,
        train_grpo,
        train_ppo,
        train_reward_model,
        train_sft,
    )

__version__ = "0.1.0"
__all__ = [
    "Callback",
    "ChatConfig",
    "DPOConfig",
    "DemoConfig",
    "DemoResult",
    "GRPOConfig",
    "PPOConfig",
    "PPOLoop",
    "Result",
    "RewardConfig",
    "SFTConfig",
    "ScoreConfig",
    "TrainingError",
    "UserError",
    "chat",
    "demo",
    "score",
    "train_dpo",
    "train_grpo",
    "train_ppo",
    "train_reward_model",
    "train_sft",
]

ask_for_huge_pages()


def __getattr__(name: str) -> Any:
    # The recipes import torch, which `--help` must not wait for.
    if name not in __all__:
        raise AttributeError(f"module 'coati' has no attribute {name!r}")
    from coati import recipes

    return getattr(recipes, name)
