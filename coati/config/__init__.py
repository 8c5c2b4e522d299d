"""Every setting. A field here is also the flag of the same name, and `None` means "choose for me"."""

from coati.config.common import ComputeConfig, DemoConfig, RunConfig, TrainConfig
from coati.config.data import Dataset
from coati.config.inference import ChatConfig, ScoreConfig
from coati.config.rl import DistillConfig, GRPOConfig, PPOConfig, RLConfig
from coati.config.supervised import DPOConfig, KTOConfig, RewardConfig, SFTConfig, SupervisedConfig

__all__ = [
    "ChatConfig",
    "ComputeConfig",
    "DPOConfig",
    "Dataset",
    "DemoConfig",
    "DistillConfig",
    "GRPOConfig",
    "KTOConfig",
    "PPOConfig",
    "RLConfig",
    "RewardConfig",
    "RunConfig",
    "SFTConfig",
    "ScoreConfig",
    "SupervisedConfig",
    "TrainConfig",
]
