"""The file of generated rows, and the hidden one beside it with which a run goes on after an interruption.

That has a line with the settings and fingerprints, and then the size of the rows' file after each batch.
"""

import json
import logging
import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from datetime import date
from pathlib import Path
from typing import Any

from coati.config.after import EvalConfig, GenerateConfig
from coati.data.sources import files_of
from coati.distributed.janitor import Janitor, scratch
from coati.distributed.world import World
from coati.errors import TrainingError, UserError, brief
from coati.migration import FORMAT, check_format, keeping_rules
from coati.runs.disk import become_only_writer, missing_folders
from coati.runs.settings import conflicts

log = logging.getLogger(__name__)


class Output:
    """The file of generated rows, locked until `resources` end. An earlier file stays until there are new rows."""

    def __init__(self, config: GenerateConfig | EvalConfig, facts: Mapping[str, Any], resources: ExitStack) -> None:
        self.path = Path(config.output or "")
        self.progress = _progress_of(self.path)
        self.header = {**FORMAT, **facts}
        self.label = f"--output {self.path}"
        self._check(config)
        self._has_begun = False
        self._janitor: Janitor | None = None
        self._lock(resources)
        is_new = not self.path.stat().st_size
        resumes = isinstance(config, GenerateConfig) and config.resume
        self.sizes = self._earlier_sizes() if resumes and not is_new else []
        if not (is_new or resumes or config.overwrite):
            to_resume = "--resume to go on with it, or " if isinstance(config, GenerateConfig) else ""
            raise UserError(f"{self.label} exists. Add {to_resume}--overwrite to replace it.")
        if self.sizes:
            log.info("Resuming after batch %d.", self.batches)

    @property
    def batches(self) -> int:
        """How many whole batches the file holds."""
        return len(self.sizes)

    def append(self, rows: Sequence[Mapping[str, Any]]) -> None:
        try:
            if not self._has_begun:
                self._begin()
            with self.path.open("ab") as file:
                file.write(_lines(rows))
                file.flush()
                os.fsync(file.fileno())
                self.sizes.append(file.tell())
            with self.progress.open("ab") as file:
                file.write(_lines(self.sizes[-1:]))
        except OSError as error:
            problem = f"{self.label} cannot be written: {brief(error)}"
            raise TrainingError(f"{problem}. Mend that, and go on with --resume.") from None

    def _begin(self) -> None:
        """Drop what follows the last whole batch."""
        if self._janitor:
            self._janitor.dismiss()
        with self.path.open("ab") as file:
            file.truncate(max(self.sizes, default=0))
        with scratch(self.progress.with_suffix(".partial")) as partial:
            partial.write_bytes(_lines([self.header, *self.sizes]))
            partial.replace(self.progress)
        self._has_begun = True

    def _lock(self, resources: ExitStack) -> None:
        """The lock is on the file itself, which has to be made for that. It goes again if it never gets a row."""
        is_made, folders = not os.path.lexists(self.path), missing_folders(self.path.parent)
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            file = resources.enter_context(self.path.open("ab"))
        except OSError as error:
            raise UserError(f"{self.label} cannot be written: {brief(error)}. Choose another path.") from None
        if not become_only_writer(file):
            raise UserError(f"{self.label} is being written by another command. Wait for it, or choose another path.")
        if is_made and not self.path.stat().st_size:
            self._janitor = Janitor(self.path, folders)
            resources.callback(self._janitor.clean_up)

    def _check(self, config: GenerateConfig | EvalConfig) -> None:
        nearest = next(path for path in (self.path, *self.path.absolute().parents) if path.exists())
        if not (nearest.is_file() if nearest == self.path else nearest.is_dir()) or not os.access(nearest, os.W_OK):
            raise UserError(f"{self.label} is no file that can be written. Choose another path.")
        read = [(task.prompt_dataset, task.subset) for task in config.task_configs().values()]
        read += [(task.eval_dataset, task.subset) for task in config.tasks]
        if nearest == self.path and any(nearest.samefile(file) for dataset in read for file in files_of(*dataset)):
            raise UserError(f"{self.label} is also the --prompt_dataset. Choose another path.")

    def _earlier_sizes(self) -> list[int]:
        try:
            *lines, _ = self.progress.read_bytes().split(b"\n")  # the last is empty, or half written
            before, sizes = json.loads(lines[0]), list(map(int, lines[1:]))
            found = self._changes(before)
        except (OSError, ValueError, LookupError, TypeError):
            found = [f"{self.progress.name}, which belongs beside it, is missing or damaged"]
        if found:
            cure = "Change that back, or give --overwrite instead to start afresh"
            raise UserError(f"--resume cannot go on with {self.label}: {'; '.join(found)}. {cure}.")
        return [size for size in sizes if size <= self.path.stat().st_size]

    def _changes(self, before: Mapping[str, Any]) -> list[str]:
        check_format(before, self.progress)
        now: dict[str, Any] = json.loads(json.dumps(self.header))
        settings = {name: value for name, value in now["settings"].items() if name not in ("output", "batch_size")}
        found = conflicts(settings, before["settings"], 1, 1)
        if (size := now["settings"]["batch_size"]) != (earlier := before["settings"]["batch_size"]):
            found.append(f"--batch_size is {size}, but was {earlier}")
        hashes = {role: model["hash"] for role, model in before["models"].items()}
        changed = [f"{m['name']} has changed" for role, m in now["models"].items() if m["hash"] != hashes.get(role)]
        return found or changed or ["the prompts are not the same"] * (now["data"] != before["data"])


def as_resumed(config: GenerateConfig, world: World) -> tuple[GenerateConfig, str | None]:
    """The config under the rules of the run that it resumes, and the date that this run's template printed.

    With both, the prompts stay the same. All ranks call this.
    """
    header = world.from_main(_stored_header(config) if world.is_main else None)
    with suppress(ValueError, LookupError, TypeError):  # `Output` says what is wrong with the file
        day = header["day"] and date.fromisoformat(header["day"]).isoformat()
        return keeping_rules(config, header["settings"]), day
    return config, None


def _stored_header(config: GenerateConfig) -> Any:
    with suppress(OSError, ValueError):
        if config.resume and config.output is not None and Path(config.output).stat().st_size:
            return json.loads(_progress_of(Path(config.output)).read_bytes().partition(b"\n")[0])
    return {}


def _progress_of(path: Path) -> Path:
    return path.parent / f".{path.name}.progress"


def _lines(values: Sequence[Any]) -> bytes:
    """UTF-8 that people can read. A lone surrogate, which UTF-8 lacks, becomes its JSON escape."""
    return "".join(json.dumps(value, ensure_ascii=False) + "\n" for value in values).encode(errors="backslashreplace")
