"""DPO and KTO hold no reference model: the untrained policy scores each example once, before the first step."""

from abc import abstractmethod
from base64 import b64decode, b64encode
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from coati.trainer.stages import stage
from coati.trainer.supervised import Example, SupervisedTrainer

EXAMPLES_AT_ONCE = 4096


class ReferencedTrainer(SupervisedTrainer):
    """A trainer whose loss needs the starting policy's log-probabilities of two texts for each example.

    It keeps them in `references` and `held_out_references`, each [examples, 2].
    """

    @property
    def has_reference(self) -> bool:
        return True

    @abstractmethod
    def texts_to_score(self, examples: Sequence[Any], index: int) -> tuple[Example, Example]:
        """The rows of both texts of an example."""

    def load_data(self) -> Sequence[Sequence[Any]]:
        data = super().load_data()
        self.references = np.full((len(self.examples), 2), np.nan)
        self.held_out_references = np.full((len(self.held_out), 2), np.nan)
        return data

    def before_training(self) -> None:
        if not self.has_reference:
            return
        is_due = np.isnan(self.references[:, 0])  # a resumed run may go further than the one that it goes on from
        self._score(self.examples, [index for index in self.batching.all_indices() if is_due[index]], self.references)
        self._score(self.held_out, range(len(self.held_out)), self.held_out_references)

    def log_probs_of(self, texts: Sequence[Example]) -> list[float]:
        """The policy's log-probability of each text, as it stands. Each rank brings its own texts."""
        with stage("score"):
            outputs = iter(self.engine.infer([row for rows in texts for row in rows]))
        return [sum(next(outputs).double().sum().item() for _ in rows) for rows in texts]

    def state(self) -> dict[str, Any]:
        return super().state() | {"references": lambda: b64encode(self.references.astype("<f8").tobytes()).decode()}

    def restore(self, state: Mapping[str, Any]) -> None:
        super().restore(state)
        self.references[:] = np.frombuffer(b64decode(state["references"]), "<f8").reshape(-1, 2)

    def _score(self, examples: Sequence[Any], needed: Sequence[int], totals: np.ndarray) -> None:
        """Score the examples whose indices are `needed`, and write the results into `totals` on every rank."""
        for start in range(0, len(needed), EXAMPLES_AT_ONCE):
            share = needed[start : start + EXAMPLES_AT_ONCE][self.world.rank :: self.world.size]
            log_probs = self.log_probs_of([text for index in share for text in self.texts_to_score(examples, index)])
            for indices, part in self.world.gather((list(share), log_probs)):
                totals[indices] = np.reshape(part, (-1, 2))
