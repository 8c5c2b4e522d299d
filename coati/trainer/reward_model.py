"""A reward model, from preference pairs."""

from collections.abc import Sequence

from torch import Tensor

from coati.assembly.arguments import require_shape
from coati.assembly.resolve import Rates
from coati.batch import Row, TokenBatch
from coati.config import RewardConfig
from coati.data import Codec, encode_pairs
from coati.data.splits import pair_rows
from coati.models import RewardModel, RewardNetwork
from coati.objectives.preferences import pairwise_loss
from coati.strategies import Loss
from coati.trainer.batches import PairBatch
from coati.trainer.supervised import Example, SupervisedTrainer


class RewardModelTrainer(SupervisedTrainer):
    """The Bradley-Terry loss, averaged over the pairs of the whole batch."""

    command, config_class, default_rates = "reward", RewardConfig, Rates(1e-5, 1e-4, 1e-3)
    model_class, network_class = RewardModel, RewardNetwork

    def pair_losses(self, chosen: Tensor, rejected: Tensor, batch: PairBatch) -> Tensor:
        """The loss of each pair [B], from the scores of its two sides [B]."""
        return pairwise_loss(chosen, rejected)

    def loss(self, total: int, outputs: Tensor, batch: TokenBatch[Row]) -> Loss:
        chosen, rejected = outputs[0::2], outputs[1::2]
        lengths = batch.index([len(row.tokens) for row in batch.rows])
        losses = self.pair_losses(chosen, rejected, PairBatch(lengths[0::2], lengths[1::2]))
        sums = {"accuracy": (chosen > rejected).double().sum(), "margin": (chosen - rejected).sum()}
        return Loss(require_shape(losses, chosen, "pair_losses").sum() / total, {k: v / total for k, v in sums.items()})

    def encode(self, codec: Codec) -> tuple[Sequence[Example], Sequence[Example]]:
        train, held_out = pair_rows(self.config)
        codec.choose_template(self.config.template, (pair.chosen for pair in train))
        return self.encoded(encode_pairs, codec, train, held_out)
