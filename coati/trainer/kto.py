"""KTO: each answer has a thumbs-up or a thumbs-down, and needs no rival."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor

from coati.assembly.arguments import require_shape
from coati.assembly.resolve import Rates
from coati.batch import Row, TokenBatch
from coati.config import KTOConfig
from coati.config.options import each
from coati.data import Codec
from coati.data.conversation import common_start
from coati.data.encode import encode_feedback
from coati.data.shapes import answer_of
from coati.data.splits import feedback_rows
from coati.errors import UserError
from coati.images import image_spans
from coati.migration import rules_of
from coati.objectives.preferences import kto_loss
from coati.seeding import derive
from coati.strategies import Loss
from coati.trainer.batches import FeedbackBatch
from coati.trainer.references import ReferencedTrainer
from coati.trainer.supervised import Example

log = logging.getLogger(__name__)

MOST_IMBALANCE = 2  # between the total weights of the two labels, before a warning


@dataclass(frozen=True, eq=False)
class Answer:
    """What the loss needs to know of an answer besides its tokens."""

    desirable: bool
    reference: float  # the starting policy's log-probability
    reference_point: float  # of its batch


@dataclass(frozen=True, eq=False)
class AnswerRow(Row):
    answer: Answer  # has several rows only where the template rewrites history


class KTOTrainer(ReferencedTrainer):
    """Kahneman-Tversky optimization (Ethayarajh et al., 2024).

    Gains and losses count from a reference point: the batch's mean log-ratio of answers to other prompts than theirs.
    """

    command, config_class, default_rates = "kto", KTOConfig, Rates(1e-6, 1e-5, 1e-4)

    def answer_losses(self, log_probs: Tensor, batch: FeedbackBatch) -> Tensor:
        """The loss of each answer [B], from the policy's log-probability of the whole answer [B]."""
        config = self.config
        losses = kto_loss(log_probs - batch.reference, batch.desirable, batch.reference_point, config.beta)
        return losses * torch.where(batch.desirable, config.desirable_weight, config.undesirable_weight)

    def loss(self, total: int, outputs: Tensor, batch: TokenBatch[AnswerRow]) -> Loss:
        lengths = {
            answer: sum(len(row.trained) for row in rows)
            for answer, rows in groupby(batch.rows, lambda row: row.answer)
        }
        sums = torch.stack([part.double().sum() for part in outputs.split(list(lengths.values()))])
        answers = FeedbackBatch(
            batch.index([answer.desirable for answer in lengths]).bool(),
            sums.new_tensor([answer.reference for answer in lengths]),
            batch.rows[0].answer.reference_point,
        )
        losses = require_shape(self.answer_losses(sums, answers), sums, "answer_losses")
        gains = self.config.beta * (sums - answers.reference - answers.reference_point)
        margins = torch.where(answers.desirable, gains, -gains)
        metrics = {"margin": margins, "accuracy": (margins > 1e-4).double()}  # at the start, all are rounding
        metrics["reference_point"] = torch.full_like(sums, answers.reference_point)
        return Loss(losses.sum() / total, {key: value.sum() / total for key, value in metrics.items()})

    def texts_to_score(self, examples: Sequence[Example], index: int) -> tuple[Example, Example]:
        """The answer, and its prompt with the answer of another example, which the seed picks once for the run."""
        other = (index + 1 + derive(self.config.seed, "mismatch", index) % (len(examples) - 1)) % len(examples)
        answered = examples[other] if rules_of(self.config).trains_every_sequence else examples[other][:1]
        return examples[index], mismatched(examples[index][0], answered, self.settings.row_limit.tokens)

    def examples_at(self, indices: Sequence[int]) -> list[Example]:
        return self._labelled(self.examples, self.desirable, self.references, indices)

    def held_out_examples(self) -> list[Example]:
        indices = range(len(self.held_out))
        return self._labelled(self.held_out, self.held_out_desirable, self.held_out_references, indices)

    def _labelled(
        self, examples: Sequence[Example], desirable: list[bool], references: np.ndarray, indices: Sequence[int]
    ) -> list[Example]:
        """A batch's examples with their labels and reference point, which costs a pass over mismatched answers."""
        if not indices:
            return []
        share = indices[self.world.rank :: self.world.size]
        log_probs = self.log_probs_of([self.texts_to_score(examples, index)[1] for index in share])
        log_ratios = [log_prob - references[index, 1].item() for index, log_prob in zip(share, log_probs, strict=True)]
        point = max(fmean(log_ratio for part in self.world.gather(log_ratios) for log_ratio in part), 0.0)
        # A small source may fill a batch with one example several times, and each needs an `Answer` of its own.
        answers = [(index, Answer(desirable[index], references[index, 0].item(), point)) for index in indices]
        return [[AnswerRow(row.tokens, row.trained, answer) for row in examples[index]] for index, answer in answers]

    def encode(self, codec: Codec) -> tuple[Sequence[Example], Sequence[Example]]:
        config, (max_len, cut) = self.config, self.settings.row_limit
        train, held_out = feedback_rows(config)
        codec.choose_template(config.template, map(answer_of, train))
        examples, self.desirable = encode_feedback(train, codec, max_len, "--dataset", cut)
        others, self.held_out_desirable = encode_feedback(held_out, codec, max_len, "--eval_dataset", cut)
        for flag, rows in (("--dataset", examples), ("--eval_dataset", others)):
            if len(rows) == 1:
                raise UserError(f"{flag} has one answer, but KTO pairs each prompt with another's too. Give more.")
        self.note_sources(train, examples)
        return examples, others

    def load_data(self) -> Sequence[Sequence[Any]]:
        data = super().load_data()
        self._warn_of_imbalance()
        self.longest = min(2 * self.longest, self.settings.row_limit.tokens)  # one row's prompt, with another's answer
        return [*data, [Row(list(map(int, self.desirable)), ())]]  # a resumed run must find the same labels too

    def _warn_of_imbalance(self) -> None:
        config, up = self.config, float(self.desirable.count(True))
        if self.sources:  # count the answers as an epoch draws them
            shares = [fmean(self.desirable[source.start : source.stop] or [0]) for source in self.sources]
            up = len(self.desirable) * float(np.average(shares, weights=each(config.dataset_weights)))
        down = len(self.desirable) - up
        lighter, heavier = sorted((up * config.desirable_weight, down * config.undesirable_weight))
        if not (up and down):
            log.warning("All answers have the same label. KTO learns more from both kinds.")
        elif heavier > MOST_IMBALANCE * lighter:
            cure = f"--desirable_weight {down / up:.3g} with --undesirable_weight 1 evens them out"
            log.warning(
                "%.0f answers are desirable and %.0f are not, so one kind outweighs the other. %s.", up, down, cure
            )


def mismatched(asked: Row, answered: Sequence[Row], max_len: int) -> list[Row]:
    """The prompt of one row, with all turns of another answer. These rows only estimate the KL, so they may be cut."""
    prompt, other_prompt = (row.tokens[: row.trained[0]] for row in (asked, answered[0]))
    rows = []
    for row in answered:
        shared = common_start(other_prompt, row.tokens)  # a later turn may rewrite the prompt's end
        start = max(1, len(prompt) - (len(other_prompt) - shared))
        start = next((span.stop for _, span in image_spans(prompt) if start - 1 in span), start)  # images stay whole
        if trained := [moved for index in row.trained if (moved := index - shared + start) < max_len]:
            rows.append(Row((prompt[:start] + row.tokens[shared:])[: trained[-1] + 1], trained))
    return rows
