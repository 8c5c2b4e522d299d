"""Configs -> parts -> a trainer. This is the Python interface, and the only place where parts are assembled."""

from coati.recipes.chatting import chat
from coati.recipes.demonstration import DemoResult, demo
from coati.recipes.ppo import train_ppo
from coati.recipes.run import Result
from coati.recipes.scoring import score
from coati.recipes.supervised import train_reward_model, train_sft

__all__ = ["DemoResult", "Result", "chat", "demo", "score", "train_ppo", "train_reward_model", "train_sft"]
