"""A run's early samples beside its late ones."""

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


def early_and_late(run: LoggedRun) -> list[tuple[Sample | None, Sample | None]]:
    """From the first and the last tenth of the steps. Pairs that answer the same prompt come first."""
    file = run.path / "samples.jsonl"
    steps = sorted({row["step"] for row in json_lines(file) if row})
    count = math.ceil(len(steps) / 10)
    first, last = set(steps[:count]), set(steps[1:][-count:])
    early: dict[str, Sample] = {}
    late: dict[str, Sample] = {}
    for row in filter(None, json_lines(file)):
        sample = Sample(row["step"], _text(row.get("prompt")), _text(row.get("completion")), row.get("reward"))
        if sample.step in first:
            early.setdefault(sample.prompt, sample)
        elif sample.step in last:
            late[sample.prompt] = sample
    same = [(early.pop(prompt), late.pop(prompt)) for prompt in list(early) if prompt in late]
    return [*same, *zip_longest(early.values(), sorted(late.values(), key=lambda sample: -sample.step))][:SHOWN]


def _text(value: Any) -> str:
    if isinstance(value, list) and all(isinstance(turn, dict) and "content" in turn for turn in value):
        return "\n".join(f"{turn.get('role')}: {turn['content']}" for turn in value)
    return str(value)
