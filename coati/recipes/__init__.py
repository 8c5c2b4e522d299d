"""Configs -> parts -> a trainer. This is the Python interface, and the only place where parts are assembled."""

from coati.recipes.chatting import chat
from coati.recipes.demonstration import DemoResult, demo
from coati.recipes.dpo import train_dpo
from coati.recipes.loop import PPOLoop
from coati.recipes.ppo import train_grpo, train_ppo
from coati.recipes.scoring import score
from coati.recipes.session import Result
from coati.recipes.supervised import train_reward_model, train_sft
from coati.trainer import Callback

__all__ = [
    "Callback",
    "DemoResult",
    "PPOLoop",
    "Result",
    "chat",
    "demo",
    "score",
    "train_dpo",
    "train_grpo",
    "train_ppo",
    "train_reward_model",
    "train_sft",
]
