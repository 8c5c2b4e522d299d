"""The folder of a run. Nothing in it changes until the run has something to write."""

import glob
import importlib.metadata
import json
import logging
import os
import re
import shutil
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

import coati
from coati.distributed.janitor import Janitor, scratch
from coati.errors import UserError, brief
from coati.migration import FORMAT, has_format, upgraded_run
from coati.runs.disk import install, link, missing_folders, rebase_adapters, remove, replace_folder

log = logging.getLogger(__name__)

# All that --overwrite removes. Whatever else the user keeps in the folder stays.
_LOGS = ("metrics.jsonl", "samples.jsonl", "eval_samples.jsonl", "tensorboard", "checkpoints.old")
_MODEL = (
    *("adapter", "base", "critic", "best.old", "best.earlier", "best.partial", "trained_weights.pt"),
    *("config.json", "generation_config.json", "model.safetensors*", "model-*-of-*.safetensors"),
    *("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json", "vocab.txt", "merges.txt"),
    *("special_tokens_map.json", "added_tokens.json", "chat_template.jinja", "additional_chat_templates"),
)
_LOCK, _PARTIAL = ".lock", "run.json.partial"
_PACKAGES = ("torch", "transformers", "peft", "tokenizers", "datasets", "colossalai")


Inputs = Sequence[tuple[str, Path]]  # each with its name for messages


class RunFolder:
    """A run's folder and its run.json. Creating one checks and locks the folder, which must hold none of `inputs`."""

    def __init__(self, path: str | Path | None, command: str, overwrite: bool, inputs: Inputs) -> None:
        self.path = Path(path) if path is not None else Path("runs") / f"{command}-{_now()}"
        self.overwrite = overwrite
        self.record: dict[str, Any] = {**FORMAT, "command": command, "status": "running"}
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
        self.janitor = Janitor(self.path / _LOCK, self.made) if self.made else None  # until the run has begun

    def release(self) -> None:
        """Let other runs have the folder. If it was made for this run, which wrote nothing, it is removed."""
        if self.janitor:
            self.janitor.dismiss()
        if self.lock.is_locked:
            self.lock.release()
            if not self.claimed:
                self._unmake()

    def carry_over(self, earlier: Mapping[str, Any]) -> None:
        """Take over what a resumed run keeps of its former run.json."""
        self.record |= {key: earlier[key] for key in ("wandb_id", "best_episode", "model_files") if key in earlier}

    def claim(self, resumed: bool = False) -> None:
        """Make room for this run, and write run.json. Under --overwrite, an earlier model stays until `install`."""
        if self.claimed:
            return
        if self.janitor:
            self.janitor.dismiss()
        self.claimed, earlier, outdated = True, read_record(self.path), list[Path]()
        if earlier and not resumed:
            if self.overwrite:
                self.record["model_files"] = earlier.get("model_files", [])
            else:
                self._copy_aside()
            # In this order, no kill leaves this run with the other's checkpoints, or a finished one without a model.
            remove([self.path / "checkpoints.old"])
            with suppress(FileNotFoundError):
                (self.path / "checkpoints").rename(self.path / "checkpoints.old")
            outdated = [self.path / name for name in _LOGS] if self.overwrite else _contents(self.path)
        self.note(versions={"coati": coati.__version__, **_versions()})
        remove(entry for entry in outdated if entry.name != "run.json")

    def install(self, staging: Path, **facts: Any) -> None:
        """Make the export in `staging` the folder's model, and then note `facts`."""
        whole = self.path / "export.whole"
        rebase_adapters(staging, staging, self.path)
        replace_folder(staging, whole)
        names = install(whole, self.path)
        former = [
            *_MODEL,
            *(glob.escape(Path(name).name) for name in self.record.get("model_files", ()) if name != ".."),
        ]
        former += ["best"] * ("best_episode" not in self.record)
        remove(
            entry for pattern in filter(None, former) for entry in self.path.glob(pattern) if entry.name not in names
        )
        remove([whole])
        self.note(model_files=sorted(names), **facts)

    def note(self, **facts: Any) -> None:
        self.record.update(facts)
        if self.claimed:
            try:
                (self.path / _PARTIAL).write_text(json.dumps(self.record, indent=2) + "\n", "utf-8")
                (self.path / _PARTIAL).replace(self.path / "run.json")
            except OSError as error:
                log.warning("%s cannot be written (%s).", self.path / "run.json", brief(error))

    def _copy_aside(self) -> None:
        """Keep the earlier run in a folder beside this one, which cannot be renamed if it is a mount or in use."""
        here = self.path.resolve()
        aside = next(path for path in _numbered(here.with_name(f"{here.name}.before-{_now()}")) if not path.exists())
        remove([partial := here.with_name(f".{here.name}.moving")])
        with scratch(partial):
            shutil.copytree(here, partial, True, shutil.ignore_patterns(_LOCK, _PARTIAL), link)
            rebase_adapters(partial, here, aside)
            partial.rename(aside)
        log.warning("Moved the earlier run in %s to %s.", self.path, aside)

    def _unmake(self) -> None:
        with suppress(OSError):
            if self.made:
                (self.path / _LOCK).unlink(missing_ok=True)
            for folder in self.made:
                folder.rmdir()

    def _lock(self) -> bool:
        """Lock the folder, unless another run has. The system drops the lock however the process ends."""
        self.made = missing_folders(self.path)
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

    def _check(self, inputs: Inputs) -> None:
        label = f"--save_path {self.path}"
        try:
            here = self.path.resolve()
            nearest = next(folder for folder in (here, *here.parents) if folder.exists())
        except (OSError, ValueError, RuntimeError) as error:
            raise UserError(f"{label} is no possible path: {brief(error)}. Choose another.") from None
        if not nearest.is_dir():
            raise UserError(f"{label}: {nearest} is a file, but a run needs a folder. Choose another path.")
        if not os.access(nearest, os.W_OK):
            raise UserError(f"{label}: {nearest} is not writable. Choose another path.")
        if here.exists() and _contents(here) and not is_run(here):
            raise UserError(f"{label} is neither empty nor a coati run. Choose another folder.")
        for name, path in inputs:
            if os.path.exists(path) and _lies_in(path, here):
                raise UserError(f"{name} is inside {label}, which this run replaces. Choose another folder.")


def read_record(folder: str | Path) -> dict[str, Any]:
    """A run's run.json, or nothing if the folder is not a coati run."""
    try:
        record = json.loads((Path(folder) / "run.json").read_text("utf-8"))
    except (OSError, ValueError):
        return {}
    return upgraded_run(record) if has_format(record) and "command" in record else {}


def run_to_resume(command: str) -> Path | None:
    """For --resume without --save_path: the command's newest default folder, if its run was cut short."""
    runs = [path for path in Path("runs").glob(f"{command}-*") if re.fullmatch(r"\w+-\d{8}-\d{6}(-\d+)?", path.name)]
    newest = max(filter(is_run, runs), default=None)
    if newest is None or is_live(newest) or read_record(newest).get("status") in ("finished", "stopped"):
        return None
    return newest if any(newest.glob("checkpoints/step-*[0-9]")) else None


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


def _lies_in(path: Path, folder: Path) -> bool:
    """Whether the file, or a link on the way to it, is inside `folder`."""
    places = [
        path.resolve(),
        *(part.parent.resolve() / part.name for part in (path, *path.parents) if part.is_symlink()),
    ]
    return any(place.is_relative_to(folder) for place in places)


def _now() -> str:
    return time.strftime("%Y%m%d-%H%M%S")


def _numbered(path: Path) -> Iterator[Path]:
    return (path if number == 1 else path.with_name(f"{path.name}-{number}") for number in count(1))


def _versions() -> dict[str, str]:
    found = {name: next(iter(importlib.metadata.distributions(name=name)), None) for name in _PACKAGES}
    return {name: package.version for name, package in found.items() if package is not None}
