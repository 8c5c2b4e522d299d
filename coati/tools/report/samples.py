"""A run's early samples beside its late ones, as text."""

import json
import math
from itertools import zip_longest
from typing import Any, NamedTuple

from coati.tools.report.runs import LoggedRun, json_lines

SHOWN = 5


class Sample(NamedTuple):
    step: int
    prompt: str
    completion: str
    reward: Any


def before_and_after(run: LoggedRun) -> list[tuple[Sample, Sample]]:
    """Replies to the same held-out prompts: of the starting model, else the first evaluation, and of the last."""
    start = run.start("samples") if isinstance(run.start("samples"), list) else []
    rows = [{**row, "step": 0} for row in start if isinstance(row, dict)]
    samples = list(map(_sample, [*rows, *filter(None, json_lines(run.path / "eval_samples.jsonl"))]))
    steps = sorted({sample.step for sample in samples})
    if len(steps) < 2:
        return []
    first, last = ([sample for sample in samples if sample.step == step] for step in (steps[0], steps[-1]))
    return [(old, new) for old, new in zip(first, last, strict=False) if old.prompt == new.prompt]


def early_and_late(run: LoggedRun) -> list[tuple[Sample | None, Sample | None]]:
    """From the first and the last tenth of the steps. Pairs that answer the same prompt come first."""
    file = run.path / "samples.jsonl"
    steps = sorted({row["step"] for row in json_lines(file) if row})
    count = math.ceil(len(steps) / 10)
    first, last = set(steps[:count]), set(steps[1:][-count:])
    early: dict[str, Sample] = {}
    late: dict[str, Sample] = {}
    for row in filter(None, json_lines(file)):
        sample = _sample(row)
        if sample.step in first:
            early.setdefault(sample.prompt, sample)
        elif sample.step in last:
            late[sample.prompt] = sample
    same = [(early.pop(prompt), late.pop(prompt)) for prompt in list(early) if prompt in late]
    return [*same, *zip_longest(early.values(), sorted(late.values(), key=lambda sample: -sample.step))][:SHOWN]


def _sample(row: dict[str, Any]) -> Sample:
    """One of several turns shows them all."""
    reply = _text(row.get("messages") or row.get("completion"))
    broke = f"\n(its environment broke: {row['fault']})" if row.get("fault") else ""
    return Sample(row["step"], _text(row.get("prompt")), reply + broke, row.get("reward"))


def _text(value: Any) -> str:
    if isinstance(value, list) and all(isinstance(turn, dict) and "content" in turn for turn in value):
        return "\n".join(map(_turn, value))
    return str(value)


def _turn(message: dict[str, Any]) -> str:
    thought = f"(thinks: {message['reasoning_content']})" if message.get("reasoning_content") else ""
    calls = message["tool_calls"] if isinstance(message.get("tool_calls"), list) else []
    called = [call.get("function", call) if isinstance(call, dict) else call for call in calls]
    parts = [thought, message["content"], *(f"(calls {json.dumps(call, ensure_ascii=False)})" for call in called)]
    return f"{message.get('role')}: {' '.join(str(part) for part in parts if part)}"
