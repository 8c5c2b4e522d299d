"""Supervised fine-tuning."""

from collections.abc import Sequence

from torch import Tensor

from coati.assembly.arguments import require_shape
from coati.assembly.resolve import Rates
from coati.batch import Row, TokenBatch
from coati.config import SFTConfig
from coati.data import Codec, encode_answers
from coati.data.splits import answer_rows
from coati.strategies import Loss
from coati.trainer.supervised import Example, SupervisedTrainer


class SFTTrainer(SupervisedTrainer):
    """Cross-entropy, averaged over the answer tokens of the whole batch."""

    command, config_class, default_rates = "sft", SFTConfig, Rates(2e-5, 2e-4, 5e-3)

    def token_losses(self, log_probs: Tensor, batch: TokenBatch[Row]) -> Tensor:
        """The loss of each trained token [N], from its log-probability [N]."""
        return -log_probs

    def loss(self, total: int, outputs: Tensor, batch: TokenBatch[Row]) -> Loss:
        return Loss(require_shape(self.token_losses(outputs, batch), outputs, "token_losses").sum() / total)

    def count_items(self, examples: Sequence[Example]) -> int:
        return sum(len(row.trained) for rows in examples for row in rows)

    def encode(self, codec: Codec) -> tuple[Sequence[Example], Sequence[Example]]:
        train, held_out = answer_rows(self.config)
        codec.choose_template(self.config.template, train)
        return self.encoded(encode_answers, codec, train, held_out)
