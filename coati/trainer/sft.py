from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from coati.batch import Row, TokenBatch
from coati.strategies import Loss, LossFunction
from coati.trainer.supervised import Example, SupervisedTrainer


@dataclass(frozen=True)
class LikelihoodLoss:
    tokens: int  # trained ones, over all ranks

    def __call__(self, log_probs: Tensor, batch: TokenBatch[Row]) -> Loss:
        return Loss(-log_probs.sum() / self.tokens)


class SFTTrainer(SupervisedTrainer):
    """Cross-entropy, averaged over the answer tokens of the whole batch."""

    def loss_over(self, examples: Sequence[Example]) -> LossFunction:
        return LikelihoodLoss(sum(len(row.trained) for rows in examples for row in rows))
