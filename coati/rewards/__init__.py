"""Samples in, floats out."""

from coati.rewards.base import Reward, RewardContext, Score
from coati.rewards.checks import CHECKS, AnswerCheck
from coati.rewards.function import FunctionReward
from coati.rewards.model import ModelReward
from coati.rewards.remote import RemoteReward
from coati.rewards.weighted import WeightedSum
from coati.trajectory import Trajectory

__all__ = [
    "CHECKS",
    "AnswerCheck",
    "FunctionReward",
    "ModelReward",
    "RemoteReward",
    "Reward",
    "RewardContext",
    "Score",
    "Trajectory",
    "WeightedSum",
]
