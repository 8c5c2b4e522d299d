"""Flags -> the rows that a trainer works on."""

import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import TypeVar

import numpy as np

from coati.batch import Row
from coati.config import Dataset, RLConfig, SupervisedConfig, TrainConfig
from coati.config.data import BUILT_IN
from coati.config.lengths import Lengths
from coati.data.codec import Codec
from coati.data.conversation import Conversation, Pair, Prompt, Texts
from coati.data.encode import EncodedPrompt, encode_answers, encode_prompts
from coati.data.readers import read_rows
from coati.data.record import Record
from coati.data.shapes import as_answer, as_feedback, as_pairs, as_prompt
from coati.data.sources import DataSource
from coati.data.store import Mapped
from coati.embedded import helpdesk
from coati.embedded.tokenizer import is_built_in
from coati.errors import UserError
from coati.migration import rules_of
from coati.seeding import permutation

log = logging.getLogger(__name__)

TEST_ROWS = (100, 10)
FEWEST_ROWS_TO_SPLIT = 200

T = TypeVar("T")
Recognise = Callable[[Record], T | list[T]]
Embedded = Callable[[], Iterable[dict[str, str]]]
Rows = tuple[Sequence[Prompt], Sequence[Prompt], Sequence[Conversation]]  # for training, for evaluation and for ptx


@dataclass(frozen=True)
class PromptData:
    prompts: Sequence[EncodedPrompt]
    held_out: Sequence[EncodedPrompt] = ()
    ptx: Sequence[Sequence[Row]] = ()


def answer_rows(config: SupervisedConfig) -> tuple[Sequence[Conversation], Sequence[Conversation]]:
    """Training and held-out answers."""
    source = _open(config.dataset, "--dataset", config, helpdesk.sft_rows)
    return _training(source, as_answer, config), _held_out(config.eval_dataset, as_answer, config)


def pair_rows(config: SupervisedConfig) -> tuple[Sequence[Pair], Sequence[Pair]]:
    """Training and held-out pairs."""
    source = _open(config.dataset, "--dataset", config, helpdesk.pair_rows)
    train: Mapped[Pair] = _training(source, as_pairs, config)
    embedded = partial(helpdesk.pair_rows, held_out=True) if _is_built_in(config.dataset) else None
    held_out: Sequence[Pair] = _held_out(config.eval_dataset, as_pairs, config, embedded)
    if not held_out and (split := source.held_out_split(source.split(config.split))):
        held_out = read_rows(source, split, as_pairs, config)
    if getattr(config, "test", False):
        kept = TEST_ROWS[0] if held_out else min(TEST_ROWS[0], len(train) - min(TEST_ROWS[1], len(train) // 5))
        return train[:kept], (held_out or train[kept:])[: TEST_ROWS[1]]
    return (train, held_out) if held_out else _held_apart(train)


def feedback_rows(config: SupervisedConfig) -> tuple[Sequence[Texts], Sequence[Texts]]:
    """Training and held-out answers with labels."""
    source = _open(config.dataset, "--dataset", config, helpdesk.pair_rows)
    embedded = partial(helpdesk.pair_rows, held_out=True) if _is_built_in(config.dataset) else None
    return _training(source, as_feedback, config), _held_out(config.eval_dataset, as_feedback, config, embedded)


def prompt_rows(config: RLConfig, needs_prompts: bool = True, recognise: Recognise[Prompt] = as_prompt) -> Rows:
    """Unless a run `needs_prompts`, a missing --prompt_dataset gives none."""
    prompts: Sequence[Prompt] = []
    if needs_prompts or config.prompt_dataset is not None:
        source = _open(config.prompt_dataset, "--prompt_dataset", config, helpdesk.prompt_rows)
        prompts = _training(source, recognise, config)
    is_built_in_task = bool(prompts) and _is_built_in(config.prompt_dataset)
    embedded_held_out = partial(helpdesk.prompt_rows, held_out=True) if is_built_in_task else None
    held_out = _held_out(config.eval_dataset, recognise, config, embedded_held_out)
    if config.pretrain_dataset is None:
        return prompts, held_out, []
    ptx = DataSource.open(config.pretrain_dataset, "--pretrain_dataset")
    return prompts, held_out, read_rows(ptx, ptx.split(), as_answer, config, config.max_datasets_size, is_main=False)


def encoded_prompts(
    config: RLConfig,
    codec: Codec,
    lengths: Lengths,
    needs_prompts: bool = True,
    recognise: Recognise[Prompt] = as_prompt,
) -> PromptData:
    """All rows of a run that samples."""
    if needs_prompts:
        require_rows(config, "prompt_dataset", codec)
    prompts, held_out, ptx = prompt_rows(config, needs_prompts, recognise)
    codec.choose_template(config.template, chain((prompt.conversation for prompt in prompts), ptx))
    (max_len, cut), (ptx_len, cut_ptx) = lengths.prompt, lengths.ptx
    return PromptData(
        encode_prompts(prompts, codec, max_len, "--prompt_dataset", cut=cut) if prompts else [],
        encode_prompts(held_out, codec, max_len, "--eval_dataset", cut=cut) if held_out else [],
        encode_answers(ptx, codec, ptx_len, "--pretrain_dataset", "--max_seq_len", cut_ptx) if ptx else [],
    )


def require_rows(config: TrainConfig, name: str, codec: Codec) -> None:
    """Refuse a run that leaves the setting `name` out, unless its model comes from the built-in task."""
    if getattr(config, name) is None and rules_of(config).requires_rows and not is_built_in(codec.tokenizer):
        cure = f"Give --{name}; or, to try this model on the built-in task, --{name} {BUILT_IN}"
        raise UserError(f"There are no rows to train on. {cure}.")


def column_names(data: PromptData) -> set[str]:
    """The columns that travel on to reward functions."""
    return {name for item in chain(data.prompts, data.held_out) for name in item.prompt.columns}


def _is_built_in(dataset: Dataset | None) -> bool:
    return dataset is None or (isinstance(dataset, str) and dataset == BUILT_IN)


def _open(dataset: Dataset | None, flag: str, config: TrainConfig, embedded: Embedded) -> DataSource:
    if dataset is None:
        log.info("No %s: using the embedded help-desk data.", flag)
    return DataSource.open(embedded() if _is_built_in(dataset) else dataset, flag, config.subset)


def _training(source: DataSource, recognise: Recognise[T], config: TrainConfig) -> Mapped[T]:
    return read_rows(source, source.split(config.split), recognise, config, config.max_datasets_size)


def _held_out(
    dataset: Dataset | None, recognise: Recognise[T], config: TrainConfig, embedded: Embedded | None = None
) -> Sequence[T]:
    """The rows of --eval_dataset, else the `embedded` ones, else none."""
    dataset = embedded() if dataset is None and embedded else dataset
    if dataset is None:
        return []
    source = DataSource.open(dataset, "--eval_dataset", config.subset)
    split = source.held_out_split(config.split) or source.split(held_out=True)
    return read_rows(source, split, recognise, config, is_main=False)


def _held_apart(pairs: Mapped[Pair]) -> tuple[Sequence[Pair], Sequence[Pair]]:
    """By rows, so that the pairs of one ranked list stay on one side."""
    rows = np.unique(pairs.origins)
    if len(rows) < FEWEST_ROWS_TO_SPLIT:
        log.info("No --eval_dataset, and too few pairs to hold some out: there will be no held-out accuracy.")
        return pairs, []
    apart = np.isin(pairs.origins, rows[list(permutation(len(rows), "held out")[: min(1000, len(rows) // 20)])])
    log.info("No --eval_dataset: holding out %d of the pairs.", apart.sum())
    return pairs.select(np.flatnonzero(~apart)), pairs.select(np.flatnonzero(apart))
