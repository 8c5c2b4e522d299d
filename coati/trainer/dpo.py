"""DPO: the policy itself is the reward model, through its log-probability ratios to the reference."""

from base64 import b64decode, b64encode
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from coati.batch import Row, TokenBatch
from coati.config import DPOConfig
from coati.data import Codec, encode_preferences
from coati.data.splits import pair_rows
from coati.errors import UserError
from coati.objectives.losses import dpo_loss, ipo_loss
from coati.strategies import Loss
from coati.trainer.arguments import require_shape
from coati.trainer.assembly import Rates
from coati.trainer.batches import PairBatch
from coati.trainer.stages import stage
from coati.trainer.supervised import Example, SupervisedTrainer

PAIRS_AT_ONCE = 4096


@dataclass(frozen=True, eq=False)
class ReferencedRow(Row):
    reference: float  # the starting policy's log-probability of the trained tokens


class DPOTrainer(SupervisedTrainer):
    """The untrained policy is the reference. It scores each pair once, before the first step, so no copy is kept."""

    command, config_class, default_rates = "dpo", DPOConfig, Rates(1e-6, 1e-5, 1e-4)

    def pair_losses(self, chosen: Tensor, rejected: Tensor, batch: PairBatch) -> Tensor:
        """The policy's log-probability of each whole answer, each [B] -> the loss of each pair [B]."""
        chosen, rejected = self._log_ratios(chosen, rejected, batch)
        if self.config.loss_fn == "ipo":
            return ipo_loss(chosen, rejected, self.config.beta)
        return dpo_loss(chosen, rejected, self.config.beta, self.config.label_smoothing)

    def loss(self, total: int, outputs: Tensor, batch: TokenBatch[ReferencedRow]) -> Loss:
        sums = torch.stack([row.double().sum() for row in batch.split(outputs)])
        lengths = batch.index([len(row.trained) for row in batch.rows])
        references = sums.new_tensor([row.reference for row in batch.rows])
        pairs = PairBatch(lengths[0::2], lengths[1::2], references[0::2], references[1::2])
        losses = require_shape(self.pair_losses(sums[0::2], sums[1::2], pairs), sums[0::2], "pair_losses")
        chosen, rejected = (self.config.beta * ratios for ratios in self._log_ratios(sums[0::2], sums[1::2], pairs))
        each = {"chosen_reward": chosen, "rejected_reward": rejected, "margin": chosen - rejected}
        each["accuracy"] = (chosen - rejected > 1e-4).double()  # at the start, all differences are rounding
        return Loss(losses.sum() / total, {key: value.sum() / total for key, value in each.items()})

    def _log_ratios(self, chosen: Tensor, rejected: Tensor, batch: PairBatch) -> tuple[Tensor, Tensor]:
        assert batch.reference_chosen is not None and batch.reference_rejected is not None
        chosen, rejected = chosen - batch.reference_chosen, rejected - batch.reference_rejected
        if self.config.loss_fn == "ipo":
            return chosen / batch.chosen_lengths, rejected / batch.rejected_lengths
        return chosen, rejected

    def encode(self, codec: Codec) -> tuple[Sequence[Example], Sequence[Example]]:
        config = self.config
        if config.loss_fn == "ipo" and config.label_smoothing:
            raise UserError("--label_smoothing applies only to --loss_fn sigmoid. Leave one of them out.")
        train, held_out = pair_rows(config)
        codec.choose_template(config.template, (pair.chosen for pair in train))
        examples = encode_preferences(train, codec, config.max_len, "--dataset")
        self.references = _unscored(examples)
        return examples, encode_preferences(held_out, codec, config.max_len, "--eval_dataset") if held_out else ()

    def before_training(self) -> None:
        batching = self.batching
        steps = range(1, min(batching.total_steps, batching.steps_per_epoch) + 1)
        is_due = np.isnan(self.references[:, 0])  # a resumed run may go further than the one that it goes on from
        self._score(self.examples, [i for step in steps for i in batching.indices(step) if is_due[i]], self.references)
        self._score(self.held_out, range(len(self.held_out)), held_out := _unscored(self.held_out))
        self.held_out = list(map(_referenced, self.held_out, held_out))

    def example(self, index: int) -> Example:
        return _referenced(self.examples[index], self.references[index])

    def state(self) -> dict[str, Any]:
        return super().state() | {"references": lambda: b64encode(self.references.astype("<f8").tobytes()).decode()}

    def restore(self, state: Mapping[str, Any]) -> None:
        super().restore(state)
        self.references[:] = np.frombuffer(b64decode(state["references"]), "<f8").reshape(-1, 2)

    def _score(self, pairs: Sequence[Example], needed: Sequence[int], totals: np.ndarray) -> None:
        """Fill in `totals` [pairs, 2] where `needed`."""
        for start in range(0, len(needed), PAIRS_AT_ONCE):
            mine = needed[start : start + PAIRS_AT_ONCE][self.world.rank :: self.world.size]
            with stage("score"):
                own = [row.double().sum().item() for row in self.engine.infer([r for i in mine for r in pairs[i]])]
            for indices, part in self.world.gather((list(mine), own)):
                totals[indices] = np.reshape(part, (-1, 2))


def _unscored(pairs: Sequence[Example]) -> np.ndarray:
    return np.full((len(pairs), 2), np.nan)


def _referenced(pair: Example, totals: np.ndarray) -> Example:
    return [ReferencedRow(row.tokens, row.trained, total) for row, total in zip(pair, totals.tolist(), strict=True)]
