"""The trainers. Each owns its loop: build one, and call `fit()`. The names in `__all__` are public."""

from coati.runs.run import Result
from coati.trainer.base import Trainer
from coati.trainer.batches import FeedbackBatch, PairBatch, TrajectoryBatch
from coati.trainer.callbacks import Callback
from coati.trainer.distill import DistillTrainer
from coati.trainer.dpo import DPOTrainer
from coati.trainer.grpo import GRPOTrainer
from coati.trainer.kto import KTOTrainer
from coati.trainer.ppo import PPOTrainer
from coati.trainer.reward_model import RewardModelTrainer
from coati.trainer.rl import RLTrainer
from coati.trainer.sft import SFTTrainer
from coati.trajectory import Trajectory

__all__ = [
    "Callback",
    "DPOTrainer",
    "DistillTrainer",
    "FeedbackBatch",
    "GRPOTrainer",
    "KTOTrainer",
    "PPOTrainer",
    "PairBatch",
    "RLTrainer",
    "Result",
    "RewardModelTrainer",
    "SFTTrainer",
    "Trainer",
    "Trajectory",
    "TrajectoryBatch",
]
