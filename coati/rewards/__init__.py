"""Rewards turn trajectories into numbers. The names in `__all__` are public: see docs/rewards.md."""

from coati.rewards.base import Reward, RewardError
from coati.rewards.base import RewardContext as RewardContext
from coati.rewards.base import Score as Score
from coati.rewards.base import WeightedSum as WeightedSum
from coati.rewards.checks import exact_match, final_number, math_answer
from coati.rewards.judge import Judge
from coati.rewards.model import ModelReward as ModelReward
from coati.rewards.remote import RemoteReward as RemoteReward
from coati.trajectory import Trajectory

__all__ = ["Judge", "Reward", "RewardError", "Trajectory", "exact_match", "final_number", "math_answer"]
