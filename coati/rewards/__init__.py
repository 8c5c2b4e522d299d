"""Samples in, floats out."""

from coati.rewards.base import Completion, Reward, Score
from coati.rewards.checks import CHECKS, AnswerCheck
from coati.rewards.function import FunctionReward
from coati.rewards.model import ModelReward
from coati.rewards.remote import RemoteReward
from coati.rewards.weighted import WeightedSum

__all__ = [
    "CHECKS",
    "AnswerCheck",
    "Completion",
    "FunctionReward",
    "ModelReward",
    "RemoteReward",
    "Reward",
    "Score",
    "WeightedSum",
]
