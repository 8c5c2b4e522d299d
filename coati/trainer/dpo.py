"""DPO: the policy itself is the reward model, through its log-probabilities."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from coati.assembly.arguments import require_shape
from coati.assembly.resolve import Rates
from coati.batch import Row, TokenBatch
from coati.config import DPOConfig
from coati.data import Codec, encode_preferences
from coati.data.encode import Sides
from coati.data.splits import pair_rows
from coati.errors import UserError
from coati.objectives.preferences import dpo_loss, ipo_loss, orpo_loss, simpo_loss
from coati.strategies import Loss
from coati.trainer.batches import PairBatch
from coati.trainer.references import ReferencedTrainer
from coati.trainer.supervised import Example


@dataclass(frozen=True, eq=False)
class Side:
    """The chosen or the rejected answer of a pair."""

    reference: float  # the starting policy's log-probability of all its trained tokens


@dataclass(frozen=True, eq=False)
class SideRow(Row):
    side: Side  # has several rows only where the template rewrites history


class DPOTrainer(ReferencedTrainer):
    """Direct preference optimization (Rafailov et al., 2023), and IPO, SimPO and ORPO."""

    command, config_class, default_rates = "dpo", DPOConfig, Rates(1e-6, 1e-5, 1e-4)

    def pair_losses(self, chosen: Tensor, rejected: Tensor, batch: PairBatch) -> Tensor:
        """The loss of each pair [B], from the policy's log-probabilities of its two whole answers [B]."""
        config, rewards = self.config, self._rewards(chosen, rejected, batch)
        losses = {
            "sigmoid": partial(dpo_loss, label_smoothing=config.label_smoothing),
            "ipo": partial(ipo_loss),
            "simpo": partial(simpo_loss, gamma=config.simpo_gamma, label_smoothing=config.label_smoothing),
            "orpo": partial(orpo_loss),
        }
        return losses[config.loss_fn](*rewards, beta=config.beta)

    def loss(self, total: int, outputs: Tensor, batch: TokenBatch[SideRow]) -> Loss:
        tokens = Counter[Side]()
        for row in batch.rows:
            tokens[row.side] += len(row.trained)
        sums = torch.stack([part.double().sum() for part in outputs.split(list(tokens.values()))])
        lengths = batch.index(list(tokens.values()))
        references = sums.new_tensor([side.reference for side in tokens])
        both_references = (references[0::2], references[1::2]) if self.has_reference else (None, None)
        pairs = PairBatch(lengths[0::2], lengths[1::2], *both_references)
        losses = require_shape(self.pair_losses(sums[0::2], sums[1::2], pairs), sums[0::2], "pair_losses")
        chosen, rejected = (self.config.beta * rewards for rewards in self._rewards(sums[0::2], sums[1::2], pairs))
        metrics = {"chosen_reward": chosen, "rejected_reward": rejected, "margin": chosen - rejected}
        metrics["accuracy"] = (chosen - rejected > 1e-4).double()  # at the start, all differences are rounding
        return Loss(losses.sum() / total, {key: value.sum() / total for key, value in metrics.items()})

    def _rewards(self, chosen: Tensor, rejected: Tensor, batch: PairBatch) -> tuple[Tensor, Tensor]:
        """The implicit rewards [B], before `beta`: the log-probs, minus the reference's if there is one.

        DPO sums them over an answer's tokens, and the other losses take their mean.
        """
        if batch.reference_chosen is not None and batch.reference_rejected is not None:
            chosen, rejected = chosen - batch.reference_chosen, rejected - batch.reference_rejected
        if self.config.loss_fn == "sigmoid":
            return chosen, rejected
        return chosen / batch.chosen_lengths, rejected / batch.rejected_lengths

    @property
    def has_reference(self) -> bool:
        return self.config.loss_fn in ("sigmoid", "ipo")

    def encode(self, codec: Codec) -> tuple[Sequence[Sides], Sequence[Sides]]:
        config = self.config
        check_loss(config)
        train, held_out = pair_rows(config)
        codec.choose_template(config.template, (pair.chosen for pair in train))
        return self.encoded(encode_preferences, codec, train, held_out)

    def texts_to_score(self, examples: Sequence[Sides], index: int) -> tuple[Example, Example]:
        return examples[index]

    def examples_at(self, indices: Sequence[int]) -> list[Example]:
        return [_referenced(self.examples[index], self.references[index]) for index in indices]

    def held_out_examples(self) -> list[Example]:
        return list(map(_referenced, self.held_out, self.held_out_references))


def _referenced(pair: Sides, totals: np.ndarray) -> Example:
    sides = zip(pair, map(Side, totals.tolist()), strict=True)
    return [SideRow(row.tokens, row.trained, side) for rows, side in sides for row in rows]


def check_loss(config: DPOConfig) -> None:
    if config.loss_fn in ("ipo", "orpo") and config.label_smoothing:
        raise UserError("--label_smoothing applies only to --loss_fn sigmoid and simpo. Leave one of them out.")
