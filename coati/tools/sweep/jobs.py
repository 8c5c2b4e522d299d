"""A sweep's folder, and the commands that make its runs."""

import json
import os
import re
import shlex
import subprocess
import sys
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from coati.config.secrets import FROM_ENVIRONMENT, may_hold_secret, without_secrets
from coati.distributed.janitor import scratch
from coati.distributed.terminal import CONTROL
from coati.distributed.workers import torchrun_here
from coati.errors import UserError
from coati.migration import FORMAT, check_format, upgraded_sweep
from coati.runs.folder import is_live, read_record
from coati.tools.sweep.suite import Suite, Trial

LONGEST_TAG = 64  # wandb refuses more
NEW_ATTEMPT = "coati: The sweep starts this run.\n"  # a log keeps the earlier attempts
_URL_FLAGS, _PARTIAL = ("--reward_url=", "--judge_url=", "--mcp_server="), "sweep.json.partial"


@dataclass(frozen=True)
class Job:
    trial: Trial
    path: Path
    environment: dict[str, str]  # what it adds to the user's
    secrets: dict[str, str]  # further variables, with the URLs that no command line, script or log may show

    @property
    def log(self) -> Path:
        return self.path.parent / "logs" / f"{self.trial.name}.log"

    @property
    def command(self) -> list[str]:
        ranks = self.trial.processes
        secrets = self.secrets.items()
        hidden = {flag + url: flag + FROM_ENVIRONMENT + name for flag in _URL_FLAGS for name, url in secrets}
        arguments = [hidden.get(argument, argument) for argument in self.trial.arguments]
        launcher = torchrun_here(ranks) if ranks > 1 else []
        return [sys.executable, *launcher, "-m", "coati", *arguments, f"--save_path={self.path}", "--resume=True"]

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
        """Read and check the folder, without changing it."""
        self.path, self.commit = path, _git_commit()
        self.report = path / "report.html"
        self.record = self._read()
        urls = dict.fromkeys(url for trial in suite.trials for url in _secret_urls(trial))
        variables = {url: f"COATI_REWARD_URL_{number}" for number, url in enumerate(urls, 1)}
        self.jobs = []
        for trial in map(self._as_stored, suite.trials):
            secrets = {variables[url]: url for url in _secret_urls(trial)}
            self.jobs.append(Job(trial, path / trial.name, self._environment(suite, trial), secrets))
        for job in self.jobs:
            before = self.record["runs"].get(job.trial.name)
            if before and job.is_finished and (changed := set(before["flags"]) ^ set(_flags(job.trial))):
                raise UserError(
                    f"{job.path} finished with other settings ({', '.join(sorted(changed))}). "
                    "Delete that run, or choose another --save_path."
                )

    def has_changed(self) -> bool:
        """Whether another sweep has written to it since it was read."""
        return self._read() != self.record

    def note(self, starting: list[Job], **facts: Any) -> None:
        self.record["runs"] |= {job.trial.name: {"flags": _flags(job.trial), "commit": self.commit} for job in starting}
        self.record |= facts
        with scratch(self.path / _PARTIAL) as partial:
            partial.write_text(json.dumps(self.record, indent=2) + "\n", "utf-8")
            partial.replace(self.path / "sweep.json")
        (self.path / "logs").mkdir(exist_ok=True)

    def _read(self) -> dict[str, Any]:
        try:
            if not self.path.exists() or all(entry.name in ("sweep.lock", _PARTIAL) for entry in self.path.iterdir()):
                return {**FORMAT, "runs": {}}
            record = json.loads((self.path / "sweep.json").read_text("utf-8"))
            check_format(record, self.path)
            return upgraded_sweep(record)
        except (OSError, ValueError, KeyError, TypeError, AttributeError):
            raise UserError(f"--save_path {self.path} is neither empty nor a sweep. Choose another folder.") from None

    def _as_stored(self, trial: Trial) -> Trial:
        """A run that is on record under its undisguised name keeps that folder."""
        undisguised = replace(trial, variant=trial.undisguised_variant)
        return undisguised if undisguised.name in self.record["runs"] else trial

    def _environment(self, suite: Suite, trial: Trial) -> dict[str, str]:
        tags = [*os.environ.get("WANDB_TAGS", "").split(","), suite.name, self.commit]
        variables = {
            "WANDB_RUN_GROUP": os.environ.get("WANDB_RUN_GROUP") or suite.name,
            "WANDB_JOB_TYPE": trial.variant[-LONGEST_TAG:],
            "WANDB_TAGS": ",".join(filter(None, tags)),
        }
        if trial.processes > 1:  # torchrun kills its ranks 30 seconds after a signal, but Slurm gives five minutes
            variables["TORCH_ELASTIC_SHUTDOWN_TIMEOUT"] = os.environ.get("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "300")
        return variables


def quoted(words: list[str]) -> str:
    """For a shell. A control character is spelled out, so that the line can be shown as well as run."""

    def spelled_out(control: re.Match[str]) -> str:
        octal = "".join(f"\\{byte:03o}" for byte in control[0].encode())
        return f"'\"$(printf '{octal}')\"'"

    return CONTROL.sub(spelled_out, shlex.join(words))


def _flags(trial: Trial) -> list[str]:
    flags = [*trial.arguments, f"processes={trial.processes}"]
    return [without_secrets(flag) if flag.startswith(_URL_FLAGS) else flag for flag in flags]


def _secret_urls(trial: Trial) -> list[str]:
    urls = (argument.partition("=")[2] for argument in trial.arguments if argument.startswith(_URL_FLAGS))
    return list(filter(may_hold_secret, urls))


def secrets_of(jobs: Iterable[Job]) -> dict[str, str]:
    return {name: url for job in jobs for name, url in job.secrets.items()}


def _git_commit() -> str | None:
    """Of the working directory, with -dirty if tracked files have changed."""
    command = ["git", "describe", "--always", "--dirty", "--abbrev=12", "--exclude=*"]
    try:
        return subprocess.run(command, capture_output=True, text=True).stdout.strip() or None
    except FileNotFoundError:
        return None
