"""What the page opens with: each run's main measure, before training and after."""

from collections.abc import Sequence
from typing import NamedTuple

from coati.tools.report.groups import RunGroup, StageRuns

# The first that a run has logged is its main one.
_MEASURES = {
    "eval/reward": "held-out reward",
    "eval/teacher_kl": "held-out KL from the teacher",
    "eval/accuracy": "held-out accuracy",
    "eval/loss": "held-out loss",
    "reward": "training reward",
    "teacher_kl": "training KL from the teacher",
    "loss": "training loss",
}


class Answer(NamedTuple):
    """Each list has a value for every seed that has one."""

    label: str
    measure: str
    is_held_out: bool
    before: list[float]
    after: list[float]
    changes: list[float]


def answers(stages: Sequence[StageRuns]) -> list[Answer]:
    """Rewards come first."""
    groups = [(key, group) for stage in stages for group in stage.groups if (key := _main_key(group))]
    return [_answer(group, key) for key, group in sorted(groups, key=lambda pair: list(_MEASURES).index(pair[0]))]


def _main_key(group: RunGroup) -> str | None:
    return next((key for key in _MEASURES if any(run.result(key) is not None for run in group.runs)), None)


def _answer(group: RunGroup, key: str) -> Answer:
    seeds = [(run.before(key), after) for run in group.runs if (after := run.result(key)) is not None]
    paired = [(before, after) for before, after in seeds if before is not None]
    before, changes = [before for before, _ in paired], [after - before for before, after in paired]
    return Answer(group.label, _MEASURES[key], key.startswith("eval/"), before, [after for _, after in seeds], changes)
