"""The training loops. They know strategies, rollouts and rewards only by their base classes."""

from coati.trainer.base import Trainer
from coati.trainer.experience import Collector
from coati.trainer.ppo import PPOData, PPOTrainer
from coati.trainer.reward import RewardTrainer
from coati.trainer.sft import SFTTrainer
from coati.trainer.supervised import Batching

__all__ = ["Batching", "Collector", "PPOData", "PPOTrainer", "RewardTrainer", "SFTTrainer", "Trainer"]
