"""The folder of a run. Nothing in it changes until the run has something to write."""

import importlib.metadata
import json
import logging
import os
import shutil
import time
from collections.abc import Iterable, Mapping
from itertools import count
from pathlib import Path
from typing import Any

import coati
from coati.errors import UserError

log = logging.getLogger(__name__)

FORMAT_VERSION = 1

# All that --overwrite removes. Whatever else the user keeps in the folder stays.
_OURS = (
    *("metrics.jsonl", "samples.jsonl", "adapter", "base", "critic", "tensorboard"),
    *("config.json", "generation_config.json", "model.safetensors*", "model-*-of-*.safetensors"),
    *("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json", "vocab.txt", "merges.txt"),
    *("special_tokens_map.json", "added_tokens.json", "chat_template.jinja", "additional_chat_templates"),
)
_PACKAGES = ("torch", "transformers", "peft", "tokenizers", "datasets", "colossalai")


class RunFolder:
    def __init__(self, path: str | Path | None, command: str, overwrite: bool, inputs: Mapping[str, Any]) -> None:
        """Only checks. `inputs` maps flags to values, so that no run replaces what it still has to read."""
        self.path = Path(path) if path is not None else _unused(Path("runs") / f"{command}-{_now()}")
        self.overwrite = overwrite
        self.record: dict[str, Any] = {"format_version": FORMAT_VERSION, "command": command, "status": "running"}
        self.claimed = False
        self._check(inputs)

    def claim(self) -> None:
        """Make room for this run, and write run.json."""
        if self.claimed:
            return
        self.claimed = True
        if is_run(self.path) and self.overwrite:
            _remove(entry for pattern in _OURS for entry in self.path.glob(pattern))
        elif is_run(self.path):
            here = self.path.resolve()
            aside = _unused(here.with_name(f"{here.name}.before-{_now()}"))
            aside.mkdir()
            for entry in list(here.iterdir()):  # not the folder itself, which may be a mount or the working directory
                shutil.move(entry, aside)
            log.warning("Moved the earlier run in %s to %s.", self.path, aside)
        self.path.mkdir(parents=True, exist_ok=True)
        self.note(versions={"coati": coati.__version__, **_versions()})

    def note(self, **facts: Any) -> None:
        self.record.update(facts)
        if self.claimed:
            partial = self.path / "run.json.partial"
            partial.write_text(json.dumps(self.record, indent=2) + "\n", "utf-8")
            partial.replace(self.path / "run.json")

    def _check(self, inputs: Mapping[str, Any]) -> None:
        label, here = f"--save_path {self.path}", self.path.resolve()
        nearest = next(folder for folder in (here, *here.parents) if folder.exists())
        if not nearest.is_dir():
            raise UserError(f"{label}: {nearest} is a file, but a run needs a folder. Choose another path.")
        if not os.access(nearest, os.W_OK):
            raise UserError(f"{label}: {nearest} is not writable. Choose another path.")
        if here.exists() and any(here.iterdir()) and not is_run(here):
            raise UserError(f"{label} is neither empty nor a coati run. Choose another folder.")
        for flag, value in inputs.items():
            if isinstance(value, str) and os.path.exists(value) and Path(value).resolve().is_relative_to(here):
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


def _remove(entries: Iterable[Path]) -> None:
    for entry in list(entries):
        if entry.is_dir() and not entry.is_symlink():
            shutil.rmtree(entry)
        else:
            entry.unlink()


def _now() -> str:
    return time.strftime("%Y%m%d-%H%M%S")


def _unused(path: Path) -> Path:
    candidates = (path if number == 1 else path.with_name(f"{path.name}-{number}") for number in count(1))
    return next(candidate for candidate in candidates if not candidate.exists())


def _versions() -> dict[str, str]:
    found = {name: next(iter(importlib.metadata.distributions(name=name)), None) for name in _PACKAGES}
    return {name: package.version for name, package in found.items() if package is not None}
