"""Flags -> the rows that a trainer works on."""

import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeVar

from coati.config import Dataset, PPOConfig, SupervisedConfig, TrainConfig
from coati.data import (
    Codec,
    Conversation,
    Pair,
    Prompt,
    Record,
    as_answer,
    as_pair,
    as_prompt,
    encode_answers,
    encode_prompts,
    read_records,
)
from coati.data.hub import has_held_out_split
from coati.embedded import helpdesk
from coati.seeding import permutation
from coati.trainer import PPOData

log = logging.getLogger(__name__)

TEST_ROWS = (100, 10)
FEWEST_PAIRS_TO_SPLIT = 200

T = TypeVar("T")
Rows = tuple[list[Prompt], list[Prompt], list[Conversation]]  # for training, for evaluation and for ptx


def read(
    dataset: Dataset | None,
    flag: str,
    recognise: Callable[[Record], T],
    config: TrainConfig,
    embedded: Callable[[], Iterable[dict[str, str]]] | None = None,
    held_out: bool = False,
) -> list[T]:
    """The rows of `dataset`, else the `embedded` ones, else none."""
    if dataset is None and embedded is None:
        return []
    if dataset is None and embedded is not None:
        dataset = embedded()
        if not held_out:
            log.info("No %s: using the embedded help-desk data.", flag)
    limit = None if held_out else config.max_datasets_size
    return [recognise(record) for record in read_records(dataset, flag, config.subset, limit, held_out)]


def pair_rows(config: SupervisedConfig) -> tuple[Sequence[Pair], Sequence[Pair]]:
    """Training and held-out pairs."""
    train = read(config.dataset, "--dataset", as_pair, config, helpdesk.pair_rows)
    embedded = partial(helpdesk.pair_rows, held_out=True) if config.dataset is None else None
    held_out = read(config.eval_dataset, "--eval_dataset", as_pair, config, embedded, held_out=True)
    if not held_out and has_held_out_split(config.dataset, "--dataset", config.subset):
        held_out = read(config.dataset, "--dataset", as_pair, config, held_out=True)
    if getattr(config, "test", False):
        kept = TEST_ROWS[0] if held_out else min(TEST_ROWS[0], len(train) - min(TEST_ROWS[1], len(train) // 5))
        return train[:kept], (held_out or train[kept:])[: TEST_ROWS[1]]
    if not held_out and len(train) >= FEWEST_PAIRS_TO_SPLIT:
        apart = set(permutation(len(train), "held out")[: min(1000, len(train) // 20)])
        log.info("No --eval_dataset: holding out %d of the pairs.", len(apart))
        return [pair for i, pair in enumerate(train) if i not in apart], [train[i] for i in sorted(apart)]
    if not held_out:
        log.info("No --eval_dataset, and too few pairs to hold some out: there will be no held-out accuracy.")
    return train, held_out


def prompt_rows(config: PPOConfig) -> Rows:
    embedded = partial(helpdesk.prompt_rows, held_out=True) if config.prompt_dataset is None else None
    prompts = read(config.prompt_dataset, "--prompt_dataset", as_prompt, config, helpdesk.prompt_rows)
    held_out = read(config.eval_dataset, "--eval_dataset", as_prompt, config, embedded, held_out=True)
    ptx = read(config.pretrain_dataset, "--pretrain_dataset", as_answer, replace(config, subset=None))
    return prompts, held_out, ptx


def encoded_prompts(config: PPOConfig, rows: Rows, codec: Codec, max_input_len: int, max_new_tokens: int) -> PPOData:
    prompts, held_out, ptx = rows
    codec.choose_template(config.template, [*(prompt.conversation for prompt in prompts), *ptx])
    ptx_len = config.max_seq_len or max_input_len + max_new_tokens
    return PPOData(
        encode_prompts(prompts, codec, max_input_len, "--prompt_dataset"),
        encode_prompts(held_out, codec, max_input_len, "--eval_dataset") if held_out else [],
        encode_answers(ptx, codec, ptx_len, "--pretrain_dataset", "--max_seq_len") if ptx else [],
    )


def column_names(data: PPOData) -> set[str]:
    """The columns that travel on to reward functions."""
    return {name for item in (*data.prompts, *data.held_out) for name in item.prompt.columns}
