"""Teach a language model from feedback: supervised fine-tuning, reward models, DPO, PPO, GRPO and distillation.

The names in `__all__` are public: here, and in `trainer`, `models`, `strategies` and `rewards`.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from coati.config import (
    ChatConfig,
    DemoConfig,
    DistillConfig,
    DPOConfig,
    GRPOConfig,
    KTOConfig,
    PPOConfig,
    RewardConfig,
    ScoreConfig,
    SFTConfig,
)
from coati.config.after import EvalConfig, ExportConfig, GenerateConfig
from coati.config.tasks import Task
from coati.config.trials import CheckConfig
from coati.distributed.huge_pages import ask_for_huge_pages
from coati.errors import TrainingError, UserError

if TYPE_CHECKING:
    from coati.recipes.scoring import score
    from coati.recipes.training import (
        train_distill,
        train_dpo,
        train_grpo,
        train_kto,
        train_ppo,
        train_reward_model,
        train_sft,
    )
    from coati.tools.chat.dialogue import chat
    from coati.tools.check import check
    from coati.tools.demo import DemoResult, demo
    from coati.tools.evaluate import evaluate
    from coati.tools.export import export
    from coati.tools.generate import generate
    from coati.tools.ppo_loop import PPOLoop
    from coati.trainer import Callback, Result

__version__ = "0.1.0"
__all__ = [
    "Callback",
    "ChatConfig",
    "CheckConfig",
    "DPOConfig",
    "DemoConfig",
    "DemoResult",
    "DistillConfig",
    "EvalConfig",
    "ExportConfig",
    "GRPOConfig",
    "GenerateConfig",
    "KTOConfig",
    "PPOConfig",
    "PPOLoop",
    "Result",
    "RewardConfig",
    "SFTConfig",
    "ScoreConfig",
    "Task",
    "TrainingError",
    "UserError",
    "chat",
    "check",
    "demo",
    "evaluate",
    "export",
    "generate",
    "score",
    "train_distill",
    "train_dpo",
    "train_grpo",
    "train_kto",
    "train_ppo",
    "train_reward_model",
    "train_sft",
]

_PACKAGES = ("models", "rewards", "strategies", "trainer")
_HOMES = {
    "chat": "tools.chat.dialogue",
    "score": "recipes.scoring",
    **{name: f"tools.{name}" for name in ("check", "generate", "evaluate", "export")},
    "PPOLoop": "tools.ppo_loop",
    **dict.fromkeys(("demo", "DemoResult"), "tools.demo"),
    **dict.fromkeys(("Callback", "Result"), "trainer"),
    **{name: "recipes.training" for name in __all__ if name.startswith("train_")},
}

ask_for_huge_pages()


def __getattr__(name: str) -> Any:
    # These import torch, which `--help` must not wait for.
    if name in _PACKAGES:
        return import_module(f"coati.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'coati' has no attribute {name!r}")
    return getattr(import_module(f"coati.{_HOMES[name]}"), name)
