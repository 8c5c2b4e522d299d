"""The teacher of a distillation, as the student's ranks see it. It may be sharded, or live on other workers."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from coati.batch import Row, TokenBatch
from coati.deferred import read
from coati.errors import UserError
from coati.images import image_spans, image_tokens
from coati.models import ActorNetwork, Source
from coati.models.entropy import ABSENT, TeacherDistribution
from coati.models.heads import LogitTransform, placeholder_tokens
from coati.models.image_trial import checked_processor
from coati.strategies import Engine, Handle
from coati.strategies.compute import Compute


class SampledTeacher:
    """A teacher that gives only the log-probs of the tokens that the student has drawn."""

    network: type[ActorNetwork] = ActorNetwork

    def __init__(self, engine: Handle, source: Source, student: Source, compute: Compute, temperature: float) -> None:
        self.engine, self.compute, self.temperature = engine, compute, temperature
        self.student, self._processor = student, cache(partial(checked_processor, source))
        self.vocabulary = source.config.get_text_config().vocab_size

    def log_probs(self, rows: Sequence[Row]) -> list[Tensor]:
        """The log-probs of the trained tokens, for each of this rank's rows. All ranks call this together."""
        results = []
        for row, log_probs in zip(rows, self._outputs(rows), strict=True):
            drawn = torch.tensor([row.tokens[index] for index in row.trained])
            results.append(log_probs.masked_fill((drawn >= self.vocabulary) | log_probs.isneginf(), ABSENT))
        return results

    def _outputs(self, rows: Sequence[Row]) -> list[Tensor]:
        """Run the teacher. Where the student drew a padding id that the teacher lacks, it reads its own last id."""
        readable = [Row([min(token, self.vocabulary - 1) for token in row.tokens], row.trained) for row in rows]
        return self.engine.start_infer(list(map(self._with_own_images, readable)), self.temperature)()

    def _with_own_images(self, row: Row) -> Row:
        """The row with each image as the teacher's processor spells it, which may take more or fewer tokens."""
        tokens, trained = list(row.tokens), row.trained
        for image, span in reversed(list(image_spans(row.tokens))):
            students, teachers = self.student.processor.tokens(image), self._processor().tokens(image)
            start = span.start - image_tokens(students)[0][0]  # tokens that open the image come before its span
            tokens[start : start + len(students)] = teachers
            trained = [index + len(teachers) - len(students) if index > start else index for index in trained]
        return Row(tokens, trained)


class HiddenStates(ActorNetwork):
    """A language model without its output layer."""

    def forward(self, batch: TokenBatch[Row]) -> Tensor:
        """The state from which each trained token is predicted: [N, H]."""
        return self.family.before_head(self.transformer, self.hidden_states(batch, batch.trained - 1))


class Teacher(SampledTeacher):
    """A teacher that gives its whole distribution.

    Logits are too large to send or keep, so it gives hidden states, and the student's ranks hold its output layer.
    """

    network = HiddenStates

    def __init__(self, engine: Handle, source: Source, student: Source, compute: Compute, temperature: float) -> None:
        super().__init__(engine, source, student, compute, temperature)
        if (transform := engine.submit(_logit_transform)()) is None:
            problem = f"The output layer of {source.label} cannot be run apart from the model"
            raise UserError.on_every_rank(f"{problem}. Set --distill_loss sampled.")
        self.transform = transform.at(self.temperature, placeholder_tokens(source.config))
        # Unless the teacher is whole on this device, its output layer is read from its files once more.
        model: Any = engine.module.transformer if type(engine) is Engine else source.load()
        head, device = model.get_output_embeddings(), compute.world.device
        self.weight = read(head.weight, device, compute.dtype)
        self.bias = None if head.bias is None else read(head.bias, device, compute.dtype)
        self._hidden: dict[tuple[tuple[int, ...], ...], Tensor] = {}  # of the rows that this rank has scored last

    def log_probs(self, rows: Sequence[Row]) -> list[Tensor]:
        outputs, size = self._outputs(rows), self.compute.micro_batch_tokens
        self._hidden = dict(zip(map(_key, rows), outputs, strict=True))
        if not rows:
            return []
        drawn = torch.tensor([row.tokens[index] for row in rows for index in row.trained], device=self.weight.device)
        parts = zip(torch.cat(outputs).split(size), drawn.split(size), strict=True)
        log_probs = torch.cat([self._distribution([hidden]).log_probs_of(tokens).cpu() for hidden, tokens in parts])
        return [part.clone() for part in log_probs.split([len(row.trained) for row in rows])]

    def distributions(self, rows: Sequence[Row]) -> Callable[[TokenBatch[Row]], TeacherDistribution]:
        """A function that gives the distribution for a micro-batch of `rows`.

        Rows that another rank scored go through the teacher once more.
        """
        hidden = {row: self._hidden.get(_key(row)) for row in rows}
        missing = [row for row, states in hidden.items() if states is None]
        found = {row: states for row, states in hidden.items() if states is not None}
        found.update(zip(missing, self._outputs(missing), strict=True))
        return lambda batch: self._distribution([found[row] for row in batch.rows])

    def _distribution(self, hidden: list[Tensor]) -> TeacherDistribution:
        return TeacherDistribution(torch.cat(hidden).to(self.weight), self.weight, self.bias, self.transform)


def _key(row: Row) -> tuple[tuple[int, ...], ...]:
    """Rows are copied when the ranks exchange them, so they are recognised by their contents."""
    return tuple(row.tokens), tuple(row.trained)


def _logit_transform(engine: Engine) -> LogitTransform | None:
    assert isinstance(engine.module, ActorNetwork)
    return engine.module.logit_transform if engine.module.head_is_separate else None
