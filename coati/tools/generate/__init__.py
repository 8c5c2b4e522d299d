"""`coati generate`: prompts -> rows of scored replies, which `sft` and `dpo` read as they are."""

import json
import logging
import math
from collections import Counter
from collections.abc import Generator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

from coati.assembly.arguments import require_type
from coati.config.after import EvalConfig, GenerateConfig
from coati.config.lengths import Lengths
from coati.config.paths import check_paths
from coati.config.tasks import DEFAULT_TASK
from coati.data import Conversation, fingerprint
from coati.data.parts import with_data_urls
from coati.distributed.world import World
from coati.rewards.judge import log_usage
from coati.runs.console import console
from coati.runs.settings import settings_of
from coati.sampling import Task
from coati.sampling.metrics import report_cut_off
from coati.tools.generate.output import Output, as_resumed
from coati.tools.generate.replies import Replies
from coati.trajectory import Trajectory

log = logging.getLogger(__name__)


class UnscoredRow(NamedTuple):
    row: dict[str, Any]
    samples: list[Trajectory]
    has_reward: bool


def generate(config: GenerateConfig) -> list[dict[str, Any]]:
    """For each prompt a row with `prompt`, `completions`, `ended` and, given a reward, `scores`.

    Under torchrun, call it on every rank. A resumed run also gives the rows that were written before.
    """
    rows = [row for batch in stream(config) for row in batch]
    if config.output is None or not config.resume:
        return rows
    world = World.join()
    lines = world.from_main(Path(config.output).read_bytes().splitlines() if world.is_main else None)
    return list(map(json.loads, lines))


def stream(config: GenerateConfig) -> Generator[list[dict[str, Any]], None, None]:
    """Each new batch's rows, once they are in `config.output`."""
    require_type(config, GenerateConfig, "config")
    check_paths(config)
    world, counts = World.join(config.distributed_timeout), Counter[str]()
    with console(world), ExitStack() as resources:
        config, day = as_resumed(config, world)
        replies = Replies(config, "pretrain", world, resources, day)
        output = open_output(config, replies, resources)
        for groups in replies.batches(world.from_main(output.batches if output else 0)):
            yield write_rows(unscored_rows(groups, replies, counts), output, world)
        _log_counts(counts, replies.lengths)
        log_usage(replies.setup.context.counts)


def open_output(config: GenerateConfig | EvalConfig, replies: Replies, resources: ExitStack) -> Output | None:
    """The file of --output on the first rank, if there is one. All ranks call this."""
    with replies.world.sync_errors():
        if config.output is None or not replies.world.is_main:
            return None
        facts: dict[str, Any] = {
            "settings": settings_of(config),
            "data": " ".join(map(fingerprint, replies.prompts.values())),
        }
        facts |= {"models": replies.assembly.fingerprints(), "day": replies.config.template_date}
        return Output(config, facts, resources)


def unscored_rows(groups: Sequence[Sequence[Trajectory]], replies: Replies, counts: Counter[str]) -> list[UnscoredRow]:
    """A batch's rows before `write_rows` reads their rewards, to which a judge may add until then."""
    return [row for group in groups for row in _rows(group, replies, counts)]


def write_rows(unscored: Sequence[UnscoredRow], output: Output | None, world: World) -> list[dict[str, Any]]:
    """A batch's rows, once they are in `output`. All ranks call this."""
    rows = []
    for row, samples, has_reward in unscored:
        scores = {"scores": [sample.reward for sample in samples]} if has_reward else {}
        if all(map(math.isfinite, scores.get("scores", ()))):
            rows.append(row | scores | {"ended": [sample.ended for sample in samples]})
    with world.sync_errors():
        if output:
            output.append(rows)
    return rows


def _rows(group: Sequence[Trajectory], replies: Replies, counts: Counter[str]) -> list[UnscoredRow]:
    """A prompt's row. There is none if no reply is usable, and several if an environment asked different questions."""
    task, has_reward = replies.tasks[group[0].task], replies.has_reward(group)
    usable = [sample for sample in group if not sample.fault and (math.isfinite(sample.reward) or not has_reward)]
    counts.update(
        replies=len(usable), lost=len(group) - len(usable), cut_off=sum(not sample.ended for sample in usable)
    )
    rows = []
    for seen, alike in groupby(usable, lambda sample: sample.source.seen):
        samples = list(alike)
        row = _asked(replace(seen, tools=replies.tools_for(samples[0])), replies, task)
        row |= {} if task.name == DEFAULT_TASK else {"task": task.name}
        needs_messages = any(_needs_messages(sample, replies) for sample in samples)
        row["completions"] = [_as_json(sample.messages) if needs_messages else sample.text for sample in samples]
        rows.append(UnscoredRow(row, samples, has_reward))
    return rows


def _needs_messages(sample: Trajectory, replies: Replies) -> bool:
    """A text cannot hold several turns, or a call that the template keeps in a channel."""
    return sample.is_multi_turn or (replies.codec.reader.has_channels and "tool_calls" in sample.messages[0])


def _asked(seen: Conversation, replies: Replies, task: Task) -> dict[str, Any]:
    """The prompt in the simplest form that is read back to the tokens that the model saw."""
    reads_alike = replies.had_template or (seen.style == "plain" and not task.player)
    is_text = reads_alike and not seen.images and [(turn.role, *turn.extra) for turn in seen.turns] == [("user",)]
    # As a text, a message that spells a whole turn would pass for a prompt that has been templated.
    is_text = is_text and replies.codec.is_raw_text(seen) == replies.codec.is_raw_text(replace(seen, style="plain"))
    row: dict[str, Any] = {"prompt": seen.turns[0].content if is_text else _as_json(seen.messages)}
    row |= {"tools": list(seen.tools)} if seen.tools else {}
    return row | ({"chat_template_kwargs": dict(seen.template_kwargs)} if seen.template_kwargs else {})


def _as_json(messages: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """The rows hold their images, so that they can be trained on wherever the file is put."""
    return list(map(with_data_urls, messages))


def _log_counts(counts: Counter[str], lengths: Lengths) -> None:
    log.info("Wrote %d replies.", counts["replies"])
    if counts["lost"]:
        log.warning(
            "Left out %d replies that have no finite reward, or whose environment or agent failed.", counts["lost"]
        )
    if counts["replies"]:
        report_cut_off(counts["cut_off"] / counts["replies"], lengths)
