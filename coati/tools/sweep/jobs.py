"""A sweep's folder, and the commands that make its runs."""

import json
import os
import re
import shlex
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from coati.distributed.terminal import CONTROL
from coati.distributed.workers import torchrun_here
from coati.errors import UserError
from coati.runs.folder import is_live, read_record
from coati.tools.sweep.suite import Suite, Trial

FORMAT_VERSION = 1
LONGEST_TAG = 64  # wandb refuses more
NEW_ATTEMPT = "coati: The sweep starts this run.\n"  # a log keeps the earlier attempts


@dataclass(frozen=True)
class Job:
    trial: Trial
    path: Path
    environment: dict[str, str]  # what it adds to the user's

    @property
    def log(self) -> Path:
        return self.path.parent / "logs" / f"{self.trial.name}.log"

    @property
    def command(self) -> list[str]:
        ranks = self.trial.processes
        arguments = [*self.trial.arguments, f"--save_path={self.path}", "--resume=True"]
        return [sys.executable, *torchrun_here(ranks) * (ranks > 1), "-m", "coati", *arguments]

    @property
    def shell_line(self) -> str:
        return quoted(["env", *(f"{name}={value}" for name, value in self.environment.items()), *self.command])

    @property
    def is_finished(self) -> bool:
        return read_record(self.path).get("status") in ("finished", "stopped")

    @property
    def is_due(self) -> bool:
        return not self.is_finished and not is_live(self.path)


class SweepFolder:
    """sweep.json remembers how each run was started, so that an old result never passes for a new one."""

    def __init__(self, path: Path, suite: Suite) -> None:
        """Only checks."""
        self.path, self.commit = path, _git_commit()
        self.report = path / "report.html"
        self.record = self._read()
        self.jobs = [
            Job(trial, path / trial.name, self._wandb(suite, trial) | _time_to_save(trial)) for trial in suite.trials
        ]
        for job in self.jobs:
            before = self.record["runs"].get(job.trial.name)
            if before and job.is_finished and (changed := set(before["flags"]) ^ set(_flags(job.trial))):
                raise UserError(
                    f"{job.path} finished with other settings ({', '.join(sorted(changed))}). "
                    "Delete that run, or choose another --save_path."
                )

    def commit_of(self, job: Job) -> str | None:
        return self.record["runs"].get(job.trial.name, {}).get("commit")

    def note(self, starting: list[Job], **facts: Any) -> None:
        self.record["runs"] |= {job.trial.name: {"flags": _flags(job.trial), "commit": self.commit} for job in starting}
        self.record |= facts
        partial = self.path / "sweep.json.partial"
        partial.write_text(json.dumps(self.record, indent=2) + "\n", "utf-8")
        partial.replace(self.path / "sweep.json")
        (self.path / "logs").mkdir(exist_ok=True)

    def _read(self) -> dict[str, Any]:
        try:
            if not self.path.exists() or all(entry.name == "sweep.lock" for entry in self.path.iterdir()):
                return {"format_version": FORMAT_VERSION, "runs": {}}
            record = json.loads((self.path / "sweep.json").read_text("utf-8"))
            if (version := record["format_version"]) > FORMAT_VERSION:
                raise UserError(
                    f"{self.path} has format {version}, but this coati reads {FORMAT_VERSION}. Upgrade coati."
                )
            return {**record, "runs": dict(record["runs"])}
        except (OSError, ValueError, KeyError, TypeError):
            raise UserError(f"--save_path {self.path} is neither empty nor a sweep. Choose another folder.") from None

    def _wandb(self, suite: Suite, trial: Trial) -> dict[str, str]:
        tags = [*os.environ.get("WANDB_TAGS", "").split(","), suite.name, self.commit]
        return {
            "WANDB_RUN_GROUP": os.environ.get("WANDB_RUN_GROUP") or suite.name,
            "WANDB_JOB_TYPE": trial.variant[-LONGEST_TAG:],
            "WANDB_TAGS": ",".join(filter(None, tags)),
        }


def _time_to_save(trial: Trial) -> dict[str, str]:
    """torchrun passes a signal on, but kills its ranks 30 seconds later. Slurm warns five minutes ahead."""
    name = "TORCH_ELASTIC_SHUTDOWN_TIMEOUT"
    return {name: os.environ.get(name, "300")} if trial.processes > 1 else {}


def quoted(words: list[str]) -> str:
    """For a shell. A control character is spelled out, so that the line can be shown as well as run."""

    def spelled_out(control: re.Match[str]) -> str:
        octal = "".join(f"\\{byte:03o}" for byte in control[0].encode())
        return f"'\"$(printf '{octal}')\"'"

    return CONTROL.sub(spelled_out, shlex.join(words))


def _flags(trial: Trial) -> list[str]:
    return [*trial.arguments, f"processes={trial.processes}"]


def _git_commit() -> str | None:
    """Of the working directory, with -dirty if tracked files have changed."""
    command = ["git", "describe", "--always", "--dirty", "--abbrev=12", "--exclude=*"]
    try:
        return subprocess.run(command, capture_output=True, text=True).stdout.strip() or None
    except FileNotFoundError:
        return None
