"""The training loops. They know strategies, rollouts and rewards only by their base classes."""

from coati.trainer.base import Report, Trainer
from coati.trainer.callbacks import Callback
from coati.trainer.dpo import DPOTrainer
from coati.trainer.experience import Collector
from coati.trainer.grpo import GRPOTrainer
from coati.trainer.on_policy import OnPolicyTrainer, PromptData
from coati.trainer.ppo import PPOTrainer
from coati.trainer.reward import RewardTrainer
from coati.trainer.sft import SFTTrainer
from coati.trainer.supervised import Batching

__all__ = [
    "Batching",
    "Callback",
    "Collector",
    "DPOTrainer",
    "GRPOTrainer",
    "OnPolicyTrainer",
    "PPOTrainer",
    "PromptData",
    "Report",
    "RewardTrainer",
    "SFTTrainer",
    "Trainer",
]
