"""A workload's model and rows. Every trainer that is compared gets these same ones."""

import random
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, NamedTuple

from coati.assembly.builders import codec_of
from coati.config import DPOConfig
from coati.config.bench import BenchConfig
from coati.data import encode_preferences
from coati.data.splits import pair_rows
from coati.embedded import helpdesk
from coati.errors import UserError
from coati.models import Source
from coati.models.lengths import within_context
from coati.tools.bench import images
from coati.tools.bench.agent import FIRST_NUMERAL, RESULT_TOKENS, AgentSource
from coati.tools.bench.workload import SPECIAL_WORDS, Workload, numerals, spelled

PAIR_TOKENS = 256  # on a side, of the pairs that are taken from --dataset
PAIRS_READ = 10  # for each that is needed


class Item(NamedTuple):
    prompt: list[int]
    answers: Sequence[list[int]] = ()  # for SFT one and for DPO two, without EOS


@dataclass(frozen=True)
class Task:
    workload: Workload
    source: Source
    items: list[Item]  # of all ranks: one iteration's in RL, else every step's
    stop_tokens: frozenset[int]

    @staticmethod
    def open(config: BenchConfig, workload: Workload, ranks: int) -> "Task":
        """A trained model gets English, and a random one random tokens."""
        rng, length = random.Random(config.seed), workload.max_input_len
        source = _source(config, workload)
        vocabulary = source.config.get_text_config().vocab_size
        if config.pretrain is None:
            first = FIRST_NUMERAL if workload.turns > 1 else len(SPECIAL_WORDS)
            first = images.FIRST_NUMERAL if workload.has_images else first
            text = rng.choices(range(first, vocabulary), k=2**16 + length)
        else:
            words = " ".join(" ".join(row.values()) for row in helpdesk.sft_rows(200 + length // 10))
            text = source.tokenizer(words, add_special_tokens=False, verbose=False)["input_ids"]

        count = workload.experience_batch_size * ranks // workload.group_size
        count *= workload.iterations + 1 if workload.is_supervised else 1
        if config.dataset is not None:
            items = _read_pairs(config, source, count)
        else:
            starts = [rng.randrange(len(text) - length) for _ in range(count)]
            items = [Item(text[start : start + rng.randint(workload.min_input_len, length)]) for start in starts]
        if workload.is_supervised:
            sides = 2 if workload.command == "dpo" else 1
            for index, (prompt, answers) in enumerate(items):
                made = [rng.choices(text, k=rng.randint(1, workload.max_new_tokens)) for _ in range(2)]
                items[index] = Item(prompt, (answers or made)[:sides])

        stops = frozenset(config.stop_tokens)
        if workload.stop_one_in and not stops:
            stops = frozenset(range(vocabulary - vocabulary // workload.stop_one_in, vocabulary))
        if config.pretrain is not None:
            source = replace(source, tokenizer=numerals(vocabulary))
        task = Task(workload, source.as_language_model(), items, stops)
        within_context(task.max_len, "--max_input_len plus --max_new_tokens", source)
        return task

    @property
    def max_len(self) -> int:
        """The most tokens in a row."""
        workload = self.workload
        if workload.is_supervised:
            return max(len(item.prompt) + len(answer) + 1 for item in self.items for answer in item.answers)
        if workload.turns > 1:
            return workload.max_input_len + workload.turns * (workload.max_new_tokens + RESULT_TOKENS)
        return workload.max_input_len + images.ADDED_TOKENS * workload.has_images + workload.max_new_tokens + 1

    @property
    def rows(self) -> list[dict[str, Any]]:
        """The items as a dataset. Each iteration gets new images, so that no cache spares it their encoding."""
        if self.workload.has_images:
            items = self.items * (self.workload.iterations + 2)
            return [images.image_row(spelled(item.prompt), seed) for seed, item in enumerate(items)]
        if self.workload.turns > 1:
            return [{"prompt": [{"role": "user", "content": spelled(item.prompt)}]} for item in self.items]
        columns = ("completion",) if self.workload.command == "sft" else ("chosen", "rejected")
        return [
            {"prompt": spelled(prompt)}
            | {name: f" {spelled(answer)}" for name, answer in zip(columns, answers, strict=False)}
            for prompt, answers in self.items
        ]


def arbitrary_reward(completions: list[Any], **columns: Any) -> list[float]:
    """It costs nothing, and ties no group."""
    return [zlib.crc32(str(completion).encode()) / 2**32 for completion in completions]


def _source(config: BenchConfig, workload: Workload) -> Source:
    if config.pretrain is not None:
        return Source.open(config.pretrain, "--pretrain", config.seed, config.trust_remote_code)
    if config.dataset is not None:
        raise UserError("--dataset needs a real tokenizer. Give --pretrain too.")
    label, shape = f"--shape {workload.shape}", workload.model_config
    if workload.has_images:
        return images.SeeingSource.of_shape(label, shape, config.seed)
    if workload.turns > 1:
        return AgentSource.wired(label, shape, config.seed, workload.max_new_tokens)
    return Source(label, shape, numerals(shape.vocab_size), config.seed)


def _read_pairs(config: BenchConfig, source: Source, count: int) -> list[Item]:
    """The first that are short enough, in the tokens that `coati dpo` would train on."""
    reading, codec = DPOConfig(dataset=config.dataset, max_datasets_size=PAIRS_READ * count), codec_of(source)
    pairs, _ = pair_rows(reading)
    codec.choose_template(reading.template, (pair.chosen for pair in pairs))
    sides = encode_preferences(pairs, codec, 16 * PAIR_TOKENS, "--dataset")
    encoded = (chosen + rejected for chosen, rejected in sides if len(chosen) == len(rejected) == 1)
    short = list(islice((rows for rows in encoded if max(len(row.tokens) for row in rows) <= PAIR_TOKENS), count))
    if len(short) < count:
        problem = f"--dataset starts with {len(short)} pairs of at most {PAIR_TOKENS} tokens a side, not {count}"
        raise UserError(f"{problem}. Lower --iterations or --experience_batch_size.")
    items = []
    for rows in short:
        start = rows[0].trained[0]
        items.append(Item(list(rows[0].tokens[:start]), [list(row.tokens[start:-1]) for row in rows]))
    return items
