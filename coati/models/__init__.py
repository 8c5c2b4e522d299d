"""ActorNetwork, critic and reward model around `transformers` models: loading, fast forward passes, LoRA and export."""

from coati.models.actor import ActorNetwork
from coati.models.critic import CriticNetwork
from coati.models.export import export
from coati.models.network import Network
from coati.models.reward_model import MeanRewardNetwork, RewardNetwork
from coati.models.source import Source
from coati.models.tuning import Tuning

__all__ = [
    "ActorNetwork",
    "CriticNetwork",
    "MeanRewardNetwork",
    "Network",
    "RewardNetwork",
    "Source",
    "Tuning",
    "export",
]
