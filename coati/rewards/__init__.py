"""Samples in, floats out."""

from coati.rewards.base import Completion, Reward, Score
from coati.rewards.function import FunctionReward
from coati.rewards.model import ModelReward

__all__ = ["Completion", "FunctionReward", "ModelReward", "Reward", "Score"]
