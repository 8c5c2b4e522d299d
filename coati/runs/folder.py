"""The folder of a run. Nothing in it changes until the run has something to write."""

import importlib.metadata
import json
import logging
import os
import shutil
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

import coati
from coati.errors import UserError, brief

log = logging.getLogger(__name__)

FORMAT_VERSION = 1

# All that --overwrite removes. Whatever else the user keeps in the folder stays.
_OURS = (
    *("metrics.jsonl", "samples.jsonl", "eval_samples.jsonl", "adapter", "base", "critic", "tensorboard"),
    *("checkpoints", "best", "best.earlier", "best.partial"),
    *("config.json", "generation_config.json", "model.safetensors*", "model-*-of-*.safetensors"),
    *("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json", "vocab.txt", "merges.txt"),
    *("special_tokens_map.json", "added_tokens.json", "chat_template.jinja", "additional_chat_templates"),
)
_LOCK, _PARTIAL = ".lock", "run.json.partial"
_PACKAGES = ("torch", "transformers", "peft", "tokenizers", "datasets", "colossalai")


class RunFolder:
    def __init__(self, path: str | Path | None, command: str, overwrite: bool, inputs: Mapping[str, Any]) -> None:
        """Only checks, and locks. `inputs` maps flags to values, so that no run replaces what it still has to read."""
        self.path = Path(path) if path is not None else Path("runs") / f"{command}-{_now()}"
        self.overwrite = overwrite
        self.record: dict[str, Any] = {"format_version": FORMAT_VERSION, "command": command, "status": "running"}
        self.claimed = False
        for candidate in _numbered(self.path):  # two runs that start in one second get a default folder each
            self.path = candidate
            if path is None and candidate.exists():
                continue
            self._check(inputs)
            if self._lock():
                break
            if path is not None:
                raise UserError(f"--save_path {path} is in use by another run. Stop that, or choose another folder.")

    def release(self) -> None:
        """Let other runs have the folder. One that was made for nothing goes."""
        if self.lock.is_locked:
            self.lock.release()
            if not self.claimed:
                self._unmake()

    def carry_over(self, *earlier: Mapping[str, Any]) -> None:
        """What a resumed run keeps of its former run.json and its checkpoint."""
        self.record |= {key: facts[key] for facts in earlier for key in ("wandb_id", "best_episode") if key in facts}

    def claim(self, resumed: bool = False) -> None:
        """Make room for this run, and write run.json."""
        if self.claimed:
            return
        self.claimed = True
        if resumed:
            pass
        elif is_run(self.path) and self.overwrite:
            _remove(entry for pattern in _OURS for entry in self.path.glob(pattern))
        elif is_run(self.path):
            here = self.path.resolve()
            aside = next(p for p in _numbered(here.with_name(f"{here.name}.before-{_now()}")) if not p.exists())
            aside.mkdir()
            shutil.copy(here / "run.json", aside)  # ours replaces it, so that the folder is a run at every moment
            # Not the folder itself, which may be a mount or the working directory.
            for entry in sorted(_contents(here), key=lambda entry: entry.name != "checkpoints"):
                if entry.name != "run.json":
                    shutil.move(entry, aside)
            log.warning("Moved the earlier run in %s to %s.", self.path, aside)
        self.note(versions={"coati": coati.__version__, **_versions()})

    def note(self, **facts: Any) -> None:
        self.record.update(facts)
        if self.claimed:
            try:
                (self.path / _PARTIAL).write_text(json.dumps(self.record, indent=2) + "\n", "utf-8")
                (self.path / _PARTIAL).replace(self.path / "run.json")
            except OSError as error:
                log.warning("%s cannot be written (%s).", self.path / "run.json", brief(error))

    def _unmake(self) -> None:
        with suppress(OSError):
            if self.made:
                (self.path / _LOCK).unlink(missing_ok=True)
            for folder in self.made:
                folder.rmdir()

    def _lock(self) -> bool:
        """The system drops the lock when its process ends, however that happens."""
        self.made = [folder for folder in (self.path, *self.path.parents) if not folder.exists()]
        self.lock = FileLock(self.path / _LOCK, thread_local=False)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=self.path, buffering=0) as probe:
                probe.write(bytes(4096))
            self.lock.acquire(timeout=0.2)  # `is_live` holds it for a moment
        except Timeout:
            return False
        except OSError as error:
            self._unmake()
            problem = f"--save_path {self.path} cannot be written: {brief(error)}"
            raise UserError(f"{problem}. Choose another path.") from None
        return True

    def _check(self, inputs: Mapping[str, Any]) -> None:
        label, here = f"--save_path {self.path}", self.path.resolve()
        nearest = next(folder for folder in (here, *here.parents) if folder.exists())
        if not nearest.is_dir():
            raise UserError(f"{label}: {nearest} is a file, but a run needs a folder. Choose another path.")
        if not os.access(nearest, os.W_OK):
            raise UserError(f"{label}: {nearest} is not writable. Choose another path.")
        if here.exists() and _contents(here) and not is_run(here):
            raise UserError(f"{label} is neither empty nor a coati run. Choose another folder.")
        for flag, value in ((flag, value) for flag, values in inputs.items() for value in _paths_in(values)):
            if os.path.exists(value) and Path(value).resolve().is_relative_to(here):
                raise UserError(f"--{flag} {value} is inside {label}, which this run replaces. Choose another folder.")


def read_record(folder: str | Path) -> dict[str, Any]:
    """A run's run.json, or nothing if the folder is not a coati run."""
    try:
        record = json.loads((Path(folder) / "run.json").read_text("utf-8"))
    except (OSError, ValueError):
        return {}
    return record if isinstance(record, dict) and {"format_version", "command"} <= record.keys() else {}


def is_run(folder: Path) -> bool:
    return bool(read_record(folder))


def is_live(folder: str | Path) -> bool:
    """Whether a process is running in this folder now."""
    if not (lock := Path(folder) / _LOCK).exists():
        return False
    try:
        with FileLock(lock, timeout=0):
            return False
    except OSError as error:
        return isinstance(error, Timeout)


def _contents(folder: Path) -> list[Path]:
    return [entry for entry in folder.iterdir() if entry.name not in (_LOCK, _PARTIAL)]


def _paths_in(setting: object) -> list[str]:
    return [value for value in (setting if isinstance(setting, tuple) else [setting]) if isinstance(value, str)]


def _remove(entries: Iterable[Path]) -> None:
    for entry in list(entries):
        if entry.is_dir() and not entry.is_symlink():
            shutil.rmtree(entry)
        else:
            entry.unlink()


def _now() -> str:
    return time.strftime("%Y%m%d-%H%M%S")


def _numbered(path: Path) -> Iterator[Path]:
    return (path if number == 1 else path.with_name(f"{path.name}-{number}") for number in count(1))


def _versions() -> dict[str, str]:
    found = {name: next(iter(importlib.metadata.distributions(name=name)), None) for name in _PACKAGES}
    return {name: package.version for name, package in found.items() if package is not None}
