"""Which charts a stage gets, and the numbers in them."""

import math
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from coati.runs.findings import task_names
from coati.tools.report.groups import RunGroup

MOST_POINTS = 300
ROUNDING = 1e-6
REWARD_AGAINST_KL = "reward_vs_kl"
TITLES = {
    "reward": "Reward",
    "kl": "KL from the reference, nats a reply",
    REWARD_AGAINST_KL: "Reward against KL",
    "teacher_kl": "KL from the teacher, nats a reply",
    "loss": "Loss",
    "accuracy": "Accuracy",
    "margin": "Margin",
    "policy_loss": "Policy loss",
    "value_loss": "Value loss",
    "ptx_loss": "Pretraining loss",
    "explained_variance": "Variance that the critic explains",
    "entropy": "Entropy, nats a token",
    "response_length": "Reply length, tokens",
    "eos_rate": "Share of replies that end",
    "tied_groups": "Share of groups that are tied",
    "turns": "Turns",
    "tool_calls": "Tool calls",
    "tool_errors": "Tool errors",
    "reward_length_correlation": "Correlation of reward and length",
    "grad_norm": "Gradient norm",
    "time/generate": "Time to generate, seconds",
    "time/score": "Time to score, seconds",
    "time/update": "Time to update, seconds",
}
_BY_TASK = ("response_length", "eos_rate", "tied_groups", "turns", "tool_errors")  # beside the reward and its parts


class Curve(NamedTuple):
    """A group's mean, and its lowest and highest seed."""

    x: list[float]
    mean: list[float]
    low: list[float]
    high: list[float]


def available(groups: Sequence[RunGroup]) -> list[str]:
    lines = (line for group in groups for run in group.runs for line in run.metrics)
    keys = {key for line in lines for key, value in line.items() if math.isfinite(value)} - {"step"}
    return sorted(keys | {REWARD_AGAINST_KL} if {"reward", "kl"} <= keys else keys)


def usual(groups: Sequence[RunGroup]) -> list[str]:
    """Held-out results have no chart of their own: they are drawn over the training curve."""
    keys = available(groups)
    wanted = [*(key for key in TITLES if key in keys), *(key for key in keys if key.startswith("reward/"))]
    drawn = [key for key in wanted if not _is_flat(groups, key)]
    for task in task_names(keys):
        prefix = f"task/{task}/"
        wanted = [*(key for key in keys if key.startswith(prefix + "reward/")), *(prefix + key for key in _BY_TASK)]
        if {f"{prefix}reward", f"eval/{prefix}reward"} & set(keys):  # even a flat one, or the task would seem absent
            drawn.append(f"{prefix}reward")
        drawn += [key for key in wanted if key in keys and not _is_flat(groups, key)]
    return drawn


def task_of(key: str) -> str:
    """The task that a metric is about, or nothing for one of the whole run."""
    return "".join(task_names([key]))


def title_of(key: str) -> str:
    metric = key.removeprefix(f"task/{task_of(key)}/")
    return TITLES.get(key, key) if metric == key else f"{task_of(key)}: {TITLES.get(metric, metric)}"


def _is_flat(groups: Sequence[RunGroup], key: str) -> bool:
    if key == REWARD_AGAINST_KL:
        return _is_flat(groups, "reward") or _is_flat(groups, "kl")
    curves = [run.curve(name) for group in groups for run in group.runs for name in (key, f"eval/{key}")]
    values = [value for points in curves for value in points.values()]
    return len(values) > 1 and max(values) - min(values) < ROUNDING


def curve(group: RunGroup, key: str) -> Curve:
    if key != REWARD_AGAINST_KL:
        return _over_steps(group, key)
    kl, reward = _over_steps(group, "kl"), _over_steps(group, "reward")
    kl_at = dict(zip(kl.x, kl.mean, strict=True))
    return _curve([(kl_at[step], *values) for step, *values in zip(*reward, strict=True) if step in kl_at])


def _over_steps(group: RunGroup, key: str) -> Curve:
    """Long runs are averaged over spans of steps. A seed counts for as far as it got."""
    span = max(1, math.ceil(max(run.steps for run in group.runs) / MOST_POINTS))
    steps: dict[float, list[float]] = defaultdict(list)
    seeds: dict[float, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    for index, run in enumerate(group.runs):
        for step, value in run.curve(key).items():
            steps[(step - 1) // span].append(step)
            seeds[(step - 1) // span][index].append(value)
    means = {place: [fmean(values) for values in seeds[place].values()] for place in sorted(seeds)}
    return _curve([(max(steps[place]), fmean(values), min(values), max(values)) for place, values in means.items()])


def _curve(points: Sequence[Sequence[float]]) -> Curve:
    return Curve(*([point[column] for point in points] for column in range(4)))
