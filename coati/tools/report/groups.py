"""Runs that differ only by seed, and the settings that tell such groups apart."""

import json
import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from coati.tools.report.runs import LoggedRun

_NO_EFFECT = {
    "save_path",
    "overwrite",
    "resume",
    "save_every",
    "save_minutes",
    "log_with",
    "use_wandb",
    "log_interval",
    "eval_start",
}


@dataclass(frozen=True)
class RunGroup:
    runs: list[LoggedRun]

    @property
    def label(self) -> str:
        """The runs' name, with a star where they differ."""
        names = [run.name for run in self.runs]
        start = os.path.commonprefix(names)  # noqa: RUF071
        end = os.path.commonprefix([name[len(start) :][::-1] for name in names])[::-1]  # noqa: RUF071
        return names[0] if len(names) == 1 else f"{start}*{end}"


class StageRuns(NamedTuple):
    title: str
    groups: list[RunGroup]
    keys: list[str]  # of the metrics to draw


def by_stage(runs: Sequence[LoggedRun]) -> dict[str, list[RunGroup]]:
    """Groups whose curves can share axes, under a title."""
    saved = {run.settings["save_path"]: run for run in runs if isinstance(run.settings.get("save_path"), str)}
    stages = _split(runs, lambda run: "ppo" if run.command in ("grpo", "distill") else run.command)
    return {
        ", ".join(dict.fromkeys(run.command for run in stage)): [
            RunGroup(group)
            for alike in _split(stage, lambda run: _recipe(run, saved))
            for group in _one_per_seed(alike)
        ]
        for stage in stages
    }


def compare_settings(groups: Sequence[RunGroup]) -> tuple[dict[str, list[str]], dict[str, str]]:
    """Those that differ, with a value for each group, and those that all runs share."""
    settings = [[_settings(run) for run in group.runs] for group in groups]
    names = dict.fromkeys(name for group in settings for run in group for name in run)
    table = {
        name: [", ".join(dict.fromkeys(str(run.get(name, "-")) for run in group)) for group in settings]
        for name in names
    }
    differing = {name: values for name, values in table.items() if len(set(values)) > 1}
    return differing, {name: values[0] for name, values in table.items() if name not in differing}


def _settings(run: LoggedRun) -> dict[str, Any]:
    effective = {name: value for name, value in run.settings.items() if name not in _NO_EFFECT}
    versions = {f"{name} version": version for name, version in run.record.get("versions", {}).items()}
    return {"command": run.command, **effective, "processes": run.record.get("world_size", 1), **versions}


def _recipe(run: LoggedRun, saved: dict[str, LoggedRun]) -> str:
    """All but the seed. An earlier stage counts by its own recipe, so that whole pipelines are grouped too."""
    others = {path: other for path, other in saved.items() if other is not run}
    settings = {
        name: _recipe(others[value], others) if isinstance(value, str) and value in others else value
        for name, value in _settings(run).items()
        if name != "seed"
    }
    return json.dumps(settings, sort_keys=True)


def _one_per_seed(runs: list[LoggedRun]) -> list[list[LoggedRun]]:
    """A seed that comes twice is a comparison, such as of two commits: its runs are kept apart, by folder."""

    def repeats(part: list[LoggedRun]) -> bool:
        return len({str(run.settings.get("seed")) for run in part}) < len(part)

    parts = _split(runs, lambda run: run.path.parent) if repeats(runs) else [runs]
    return [group for part in parts for group in ([[run] for run in part] if repeats(part) else [part])]


def _split(runs: Iterable[LoggedRun], key: Callable[[LoggedRun], Hashable]) -> list[list[LoggedRun]]:
    parts = defaultdict(list)
    for run in runs:
        parts[key(run)].append(run)
    return list(parts.values())
