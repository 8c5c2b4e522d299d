"""Runs as their folders tell them, whether finished, still going or crashed."""

import json
import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path
from statistics import fmean
from typing import Any, BinaryIO

from coati.errors import UserError, brief
from coati.migration import check_format
from coati.runs.findings import Finding, findings
from coati.runs.folder import is_live, read_record


@dataclass(frozen=True, eq=False)
class LoggedRun:
    path: Path
    name: str
    record: dict[str, Any]  # run.json, with the status "crashed" if its process vanished
    metrics: list[dict[str, float]]  # by step; what was not a finite number is NaN
    damaged_lines: int

    @property
    def command(self) -> str:
        return str(self.record.get("command", "unknown"))

    @property
    def settings(self) -> dict[str, Any]:
        settings = self.record.get("settings")
        return settings if isinstance(settings, dict) else {}

    @property
    def status(self) -> str:
        return str(self.record.get("status", "unknown"))

    @property
    def steps(self) -> int:
        return int(self.metrics[-1]["step"]) if self.metrics else 0

    def start(self, part: str) -> Any:
        """The `metrics` or `samples` of the starting model's evaluation, if the run made one."""
        start = self.record.get("start")
        return start.get(part) if isinstance(start, dict) else None

    def before(self, key: str) -> float | None:
        """The starting model's evaluation, or a training metric's mean over the first tenth of the steps."""
        if not key.startswith("eval/"):
            values = list(self._logged(key).values())
            return fmean(values[: math.ceil(len(values) / 10)]) if len(values) > 1 else None
        value = number(metrics.get(key)) if isinstance(metrics := self.start("metrics"), dict) else math.nan
        return None if math.isnan(value) else value

    def curve(self, key: str) -> dict[float, float]:
        """The starting model's evaluation is step 0."""
        first = self.before(key) if key.startswith("eval/") else None
        return ({} if first is None else {0.0: first}) | self._logged(key)

    def _logged(self, key: str) -> dict[float, float]:
        return {line["step"]: line[key] for line in self.metrics if math.isfinite(line.get(key, math.nan))}

    def result(self, key: str) -> float | None:
        """The last evaluation, or a training metric's mean over the last tenth of the steps."""
        values = list(self._logged(key).values())
        count = 1 if key.startswith("eval/") else math.ceil(len(values) / 10)
        return fmean(values[-count:]) if values else None

    def findings(self) -> list[tuple[int, Finding]]:
        """Each with the step that first raised it, as in the training log."""
        so_far, first = [], {}
        for line in self.metrics:
            so_far.append(line)
            for finding in findings(so_far, self.settings):
                if finding.key not in first:
                    first[finding.key] = (int(line["step"]), finding)
        return list(first.values())


def find_runs(folders: Sequence[str | Path]) -> list[LoggedRun]:
    paths = run_paths(folders)
    root = os.path.commonpath([path.parent for path in paths])
    return [read_run(path, path.relative_to(root).as_posix()) for path in paths]


def run_paths(folders: Sequence[str | Path]) -> list[Path]:
    """The runs in and under `folders`, each once."""
    paths: list[Path] = []
    for folder in folders:
        if not Path(folder).is_dir():
            raise UserError(f"{folder} is not a folder. Give the --save_path of a run, or a folder that holds runs.")
        if not (found := list(_run_paths(Path(folder).resolve()))):
            raise UserError(f"{folder} holds no run that has made a step. Give the --save_path of one.")
        paths += found
    return list(dict.fromkeys(paths))


def read_run(path: Path, name: str) -> LoggedRun:
    was_live, record = is_live(path), read_record(path)
    if record.get("status") == "running" and not was_live and not is_live(path):  # it may end, or start, meanwhile
        record["status"] = "crashed"
    if record:
        check_format(record, path)
    lines = list(json_lines(path / "metrics.jsonl"))
    by_step = {line["step"]: {key: number(value) for key, value in line.items()} for line in lines if line}
    return LoggedRun(path, name, record, [by_step[step] for step in sorted(by_step)], lines.count(None))


def json_lines(file: Path) -> Iterator[dict[str, Any] | None]:
    """A file's rows, with None for a damaged one. A last line that is only half written is left out."""
    with reading(file) as lines:
        for line in lines:
            if (row := parsed_row(line)) or (line.strip() and line.endswith(b"\n")):
                yield row


@contextmanager
def reading(file: Path) -> Iterator[BinaryIO]:
    """Open a log. One that has not been written yet is empty."""
    try:
        with file.open("rb") if file.exists() else BytesIO() as opened:
            yield opened
    except OSError as error:
        raise UserError(f"{file} cannot be read: {brief(error)}. Mend that, or leave this run out.") from None


def _run_paths(folder: Path) -> Iterator[Path]:
    for here, children, files in os.walk(folder):
        path, holds_runs = Path(here), any(read_record(Path(here, child)) for child in children)
        if "metrics.jsonl" in files and "run.json" in files:
            children.clear()
            yield path
        elif read_record(path) and not holds_runs:  # as a demo's folder does
            yield path
        children[:] = sorted(name for name in children if ".before-" not in name and not name.startswith("."))


def parsed_row(line: bytes) -> dict[str, Any] | None:
    try:
        row = json.loads(line)
    except ValueError:
        return None
    return row if isinstance(row, dict) and isinstance(row.get("step"), int) else None


def number(value: Any) -> float:
    return float(value) if isinstance(value, int | float) and math.isfinite(value) else math.nan
