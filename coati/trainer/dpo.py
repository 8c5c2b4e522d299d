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
from coati.objectives.losses import dpo_loss, ipo_loss
from coati.strategies import Loss, LossFunction, TrainingEngine
from coati.trainer.stages import stage
from coati.trainer.supervised import Batching, Example, SupervisedTrainer

PAIRS_AT_ONCE = 4096


@dataclass(frozen=True, eq=False)
class Referenced(Row):
    reference: float  # the starting policy's log-probability of the trained tokens


@dataclass(frozen=True)
class DirectLoss:
    pairs: int  # over all ranks
    kind: str
    beta: float
    label_smoothing: float

    def __call__(self, log_probs: Tensor, batch: TokenBatch[Referenced]) -> Loss:
        totals = torch.stack([row.double().sum() for row in batch.split(log_probs)])
        ratios = totals - totals.new_tensor([row.reference for row in batch.rows])
        if self.kind == "ipo":
            ratios = ratios / batch.index([len(row.trained) for row in batch.rows])
            losses = ipo_loss(ratios[0::2], ratios[1::2], self.beta)
        else:
            losses = dpo_loss(ratios[0::2], ratios[1::2], self.beta, self.label_smoothing)
        chosen, rejected = self.beta * ratios[0::2], self.beta * ratios[1::2]
        each = {"chosen_reward": chosen, "rejected_reward": rejected, "margin": chosen - rejected}
        each["accuracy"] = (chosen - rejected > 1e-4).double()  # at the start, all differences are rounding
        return Loss(losses.sum() / self.pairs, {key: value.sum() / self.pairs for key, value in each.items()})


class DPOTrainer(SupervisedTrainer):
    """The untrained policy is the reference. It scores each pair once, before the first step, so no copy is kept."""

    def __init__(
        self, engine: TrainingEngine, batching: Batching, examples: Sequence[Example], held_out: Sequence[Example]
    ) -> None:
        super().__init__(engine, batching, examples, held_out)
        self.references = _unscored(examples)

    def begin(self) -> None:
        batching = self.batching
        steps = range(1, min(batching.total_steps, batching.steps_per_epoch) + 1)
        is_due = np.isnan(self.references[:, 0])  # a resumed run may go further than the one that it goes on from
        self._score(self.examples, [i for step in steps for i in batching.indices(step) if is_due[i]], self.references)
        self._score(self.held_out, range(len(self.held_out)), held_out := _unscored(self.held_out))
        self.held_out = list(map(_referenced, self.held_out, held_out))

    def example(self, index: int) -> Example:
        return _referenced(self.examples[index], self.references[index])

    def loss_over(self, examples: Sequence[Example]) -> LossFunction:
        config = self.batching.config
        assert isinstance(config, DPOConfig)
        return DirectLoss(len(examples), config.loss_fn, config.beta, config.label_smoothing)

    def state(self) -> dict[str, Any]:
        return super().state() | {"references": b64encode(self.references.astype("<f8").tobytes()).decode()}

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
    return [Referenced(row.tokens, row.trained, total) for row, total in zip(pair, totals.tolist(), strict=True)]
