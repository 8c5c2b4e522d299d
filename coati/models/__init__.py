"""Actor, critic and reward model around `transformers` models. The names in `__all__` are public."""

from coati.models.actor import ActorNetwork as ActorNetwork
from coati.models.export import export as export
from coati.models.families import Family, register_family
from coati.models.model import Actor, Critic, RewardModel
from coati.models.model import Model as Model
from coati.models.network import Network as Network
from coati.models.scorers import CriticNetwork as CriticNetwork
from coati.models.scorers import MeanRewardNetwork as MeanRewardNetwork
from coati.models.scorers import RewardNetwork as RewardNetwork
from coati.models.source import Source as Source
from coati.models.tuning import Tuning as Tuning

__all__ = ["Actor", "Critic", "Family", "RewardModel", "register_family"]
