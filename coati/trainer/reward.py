from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from coati.batch import Row, TokenBatch
from coati.objectives.losses import pairwise_loss
from coati.strategies import Loss, LossFunction
from coati.trainer.supervised import Example, SupervisedTrainer


@dataclass(frozen=True)
class PreferenceLoss:
    pairs: int  # over all ranks

    def __call__(self, scores: Tensor, batch: TokenBatch[Row]) -> Loss:
        chosen, rejected = scores[0::2], scores[1::2]
        sums = {"accuracy": (chosen > rejected).double().sum(), "margin": (chosen - rejected).sum()}
        return Loss(pairwise_loss(chosen, rejected).sum() / self.pairs, {k: v / self.pairs for k, v in sums.items()})


class RewardTrainer(SupervisedTrainer):
    """The Bradley-Terry loss. Each example is a chosen row, then a rejected one."""

    def loss_over(self, examples: Sequence[Example]) -> LossFunction:
        return PreferenceLoss(len(examples))
