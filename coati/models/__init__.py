"""Actor, critic and reward model around `transformers` models: loading, fast forward passes, LoRA and export."""

from coati.models.actor import Actor
from coati.models.critic import Critic
from coati.models.export import export
from coati.models.network import Network, Tuning
from coati.models.reward_model import MeanRewardModel, RewardModel
from coati.models.source import Source

__all__ = ["Actor", "Critic", "MeanRewardModel", "Network", "RewardModel", "Source", "Tuning", "export"]
