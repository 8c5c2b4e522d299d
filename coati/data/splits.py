"""Flags -> the rows that a trainer works on."""

import logging
from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from hashlib import sha256
from itertools import accumulate, chain
from pathlib import Path
from typing import TypeVar

import numpy as np

from coati.batch import Row
from coati.config import Dataset, DistillConfig, GRPOConfig, PPOConfig, RLConfig, SupervisedConfig, TrainConfig
from coati.config.data import BUILT_IN
from coati.config.lengths import Lengths
from coati.config.options import each
from coati.data.codec import Codec
from coati.data.conversation import Conversation, Pair, Prompt, Texts
from coati.data.encode import EncodedPrompt, encode_answers, encode_prompts
from coati.data.readers import read_rows
from coati.data.record import Record
from coati.data.shapes import as_answer, as_feedback, as_pairs, as_prompt
from coati.data.sources import DataSource
from coati.data.store import Mapped
from coati.data.streams import PromptStream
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
    """A task's encoded rows."""

    prompts: Sequence[EncodedPrompt]  # of a stream, only the first few
    held_out: Sequence[EncodedPrompt] = ()
    ptx: Sequence[Sequence[Row]] = ()
    order: str = "shuffled"  # see --prompt_order
    stream: PromptStream | None = None


@dataclass(frozen=True, eq=False)
class Joined(Mapped[T]):
    """The items of several sources, one source after another."""

    starts: Sequence[int] = ()  # the index of each source's first item, and at last the number of all

    @staticmethod
    def of(parts: Sequence[Sequence[T]]) -> "Joined[T]":
        starts = [0, *accumulate(map(len, parts))]

        def get(index: int) -> T:
            part = bisect_right(starts, index) - 1
            return parts[part][index - starts[part]]

        prints = " ".join(part.fingerprint for part in parts if isinstance(part, Mapped))
        has_images = any(part.has_images for part in parts if isinstance(part, Mapped))
        fingerprint = sha256(prints.encode()).hexdigest()
        return Joined(np.arange(starts[-1]), get, fingerprint, starts[-1], has_images=has_images, starts=starts)


def answer_rows(config: SupervisedConfig) -> tuple[Sequence[Conversation], Sequence[Conversation]]:
    """Training and held-out answers."""
    train = [_training(source, as_answer, config) for _, source in _sources(config, helpdesk.sft_rows)]
    return _weighted(train, config), _held_out(config.eval_dataset, as_answer, config)


def pair_rows(config: SupervisedConfig) -> tuple[Sequence[Pair], Sequence[Pair]]:
    """Training and held-out pairs. Without --eval_dataset, each source brings its own held-out ones."""
    sources = _sources(config, helpdesk.pair_rows)
    pairs: list[Mapped[Pair]] = [_training(source, as_pairs, config) for _, source in sources]
    given: Sequence[Pair] = _held_out(config.eval_dataset, as_pairs, config)
    parts = [
        _split_pairs(train, given or _own_held_out_pairs(*source, config), config)
        for train, source in zip(pairs, sources, strict=True)
    ]
    train, held_out = zip(*parts, strict=True)
    return _weighted(train, config), held_out[0] if given or len(parts) == 1 else Joined.of(held_out)


def feedback_rows(config: SupervisedConfig) -> tuple[Sequence[Texts], Sequence[Texts]]:
    """Training and held-out answers with labels."""
    sources = _sources(config, helpdesk.pair_rows)
    train: list[Mapped[Texts]] = [_training(source, as_feedback, config) for _, source in sources]
    embedded = partial(helpdesk.pair_rows, held_out=True) if _is_built_in(config.dataset) else None
    return _weighted(train, config), _held_out(config.eval_dataset, as_feedback, config, embedded)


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


def read_prompts(
    config: RLConfig,
    codec: Codec,
    lengths: Lengths,
    needs_prompts: bool = True,
    recognise: Recognise[Prompt] = as_prompt,
) -> Callable[[], PromptData]:
    """Read the rows of a task, which may decide the chat template, and give the function that encodes them."""
    if needs_prompts:
        require_rows(config, "prompt_dataset", codec)
    if source := _stream_source(config):
        stream = PromptStream(source, recognise, config, codec, lengths.prompt)
        config, needs_prompts = replace(config, prompt_dataset=None), False
    else:
        stream = None
    prompts, held_out, ptx = prompt_rows(config, needs_prompts, recognise)
    conversations = stream.conversations if stream else (prompt.conversation for prompt in prompts)
    codec.choose_template(config.template, chain(conversations, ptx))
    (max_len, cut), (ptx_len, cut_ptx) = lengths.prompt, lengths.ptx

    def encode() -> PromptData:
        data = PromptData(
            encode_prompts(prompts, codec, max_len, "--prompt_dataset", cut=cut) if prompts else [],
            encode_prompts(held_out, codec, max_len, "--eval_dataset", cut=cut) if held_out else [],
            encode_answers(ptx, codec, ptx_len, "--pretrain_dataset", "--max_seq_len", cut_ptx) if ptx else [],
            config.prompt_order,
        )
        return replace(data, prompts=stream.start(data.held_out), stream=stream) if stream else data

    return encode


def require_rows(config: TrainConfig, name: str, codec: Codec) -> None:
    """Refuse a run that leaves the setting `name` out, unless its model comes from the built-in task."""
    if getattr(config, name) is None and rules_of(config).requires_rows and not is_built_in(codec.tokenizer):
        cure = f"Give --{name}; or, to try this model on the built-in task, --{name} {BUILT_IN}"
        raise UserError(f"There are no rows to train on. {cure}.")


def column_names(data: PromptData) -> set[str]:
    """The columns that travel on to reward functions."""
    return {name for item in chain(data.prompts, data.held_out) for name in item.prompt.columns}


def _stream_source(config: RLConfig) -> DataSource | None:
    """The prompts' source, if it is a stream to train on. `generate` and `eval` need all their prompts at the start."""
    if isinstance(config.prompt_dataset, str | Path | None):
        return None
    source = DataSource.open(config.prompt_dataset, "--prompt_dataset", config.subset)
    if not source.is_stream(source.split(config.split)):
        return None
    if not isinstance(config, PPOConfig | GRPOConfig | DistillConfig):
        log.info("--prompt_dataset is a stream, which is now read to its end or to --max_datasets_size.")
        return None
    if config.prompt_order == "adaptive":
        raise UserError("--prompt_order adaptive needs all prompts, but these are a stream. Pass a list of them.")
    log.info("--prompt_dataset is a stream, so it is read as it is needed, in its own order.")
    return source


def _is_built_in(dataset: Dataset | None) -> bool:
    return dataset is None or (isinstance(dataset, str) and dataset == BUILT_IN)


def _open(dataset: Dataset | None, flag: str, config: TrainConfig, embedded: Embedded) -> DataSource:
    if dataset is None:
        log.info("No %s: using the embedded help-desk data.", flag)
    return DataSource.open(embedded() if _is_built_in(dataset) else dataset, flag, config.subset)


def _sources(config: SupervisedConfig, embedded: Embedded) -> list[tuple[Dataset | None, DataSource]]:
    """Each weighted source as it was given and opened; without weights, all of --dataset as one."""
    sources: list[tuple[Dataset | None, DataSource]] = []
    for number, (dataset, _) in enumerate(config.weighted_sources(), 1):
        flag = "--dataset" if isinstance(dataset, str | Path) else f"--dataset (source {number})"
        sources.append((dataset, _open(dataset, flag, config, embedded)))
    return sources or [(config.dataset, _open(config.dataset, "--dataset", config, embedded))]


def _weighted(parts: Sequence[Sequence[T]], config: SupervisedConfig) -> Sequence[T]:
    """The training items of all `_sources`. One of weight 0 gives none."""
    if not (weights := each(config.dataset_weights)):
        return parts[0]
    return Joined.of([part if weight else () for part, weight in zip(parts, weights, strict=True)])


def _own_held_out_pairs(dataset: Dataset | None, source: DataSource, config: SupervisedConfig) -> Sequence[Pair]:
    if _is_built_in(dataset):
        return _held_out(None, as_pairs, config, partial(helpdesk.pair_rows, held_out=True))
    split = source.held_out_split(source.split(config.split))
    return read_rows(source, split, as_pairs, config) if split else []


def _split_pairs(
    train: Mapped[Pair], held_out: Sequence[Pair], config: SupervisedConfig
) -> tuple[Sequence[Pair], Sequence[Pair]]:
    if getattr(config, "test", False):
        kept = TEST_ROWS[0] if held_out else min(TEST_ROWS[0], len(train) - min(TEST_ROWS[1], len(train) // 5))
        return train[:kept], (held_out or train[kept:])[: TEST_ROWS[1]]
    return (train, held_out) if held_out else _held_apart(train)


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
