"""The files of a run's checkpoints. One is written under another name, and renamed when it is whole."""

import json
import logging
import re
import shutil
import zlib
from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from coati.errors import UserError, brief
from coati.runs.disk import flush

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
FILE_BYTES = 2**31  # so much is held in host memory at a time
WRITE_ERRORS = (OSError, SafetensorError)


class Checkpoint:
    def __init__(self, path: Path) -> None:
        """Raises `OSError` or `ValueError` unless every file is as it was written."""
        self.path = path
        match json.loads((path / "manifest.json").read_bytes()):
            case {"format_version": int(version)} if version > FORMAT_VERSION:
                raise UserError(f"--resume: {path} has format {version}, from a later coati. Upgrade to resume it.")
            case {"format_version": 1, "crc32": {"state.json": _} as checksums}:
                self.files = sorted(checksums)
            case _:
                raise ValueError("manifest.json is incomplete")
        for name in self.files:
            if _crc32(path / Path(name).name) != checksums[name]:
                raise ValueError(f"{name} has changed")
        self.state: dict[str, Any] = json.loads((path / "state.json").read_bytes())

    def __getstate__(self) -> dict[str, Any]:
        """Another process opens the files for itself."""
        return {name: value for name, value in vars(self).items() if name != "_holders"}

    def tensor(self, name: str) -> Tensor:
        if name not in self._holders:
            raise UserError(f"--resume: {self.path} has no {name}. Resume with the model that the run started from.")
        return self._holders[name].get_tensor(name)

    @cached_property
    def _holders(self) -> dict[str, Any]:
        opened = [safe_open(self.path / Path(name).name, "pt") for name in self.files if name.endswith(".safetensors")]
        return {name: file for file in opened for name in file.keys()}  # noqa: SIM118


class Checkpoints:
    def __init__(self, run: Path) -> None:
        self.folder = run / "checkpoints"

    def newest(self) -> Checkpoint | None:
        """The newest whole one. Damaged ones are reported."""
        for path in reversed(self._paths()):
            try:
                return Checkpoint(path)
            except (OSError, ValueError) as error:
                log.warning("The checkpoint %s is damaged (%s); looking for an earlier one.", path, brief(error))
        return None

    def set_aside_after(self, step: int) -> None:
        """Later ones than the one resumed from are damaged, and must not count among those that are kept."""
        for path in self._paths():
            if _step_of(path) > step:
                shutil.rmtree(damaged := path.with_suffix(".damaged"), ignore_errors=True)
                path.rename(damaged)

    def write(self, step: int, state: Mapping[str, Any], tensors: Iterable[tuple[str, Tensor]], keep: int) -> Path:
        """Raises one of `WRITE_ERRORS`, and then leaves the earlier checkpoints as they were."""
        path = self.folder / f"step-{step:06d}"
        partial = path.with_suffix(".partial")
        for leftover in self.folder.glob("step-*.partial"):
            shutil.rmtree(leftover, ignore_errors=True)
        try:
            partial.mkdir(parents=True)
            (partial / "state.json").write_text(json.dumps(state, indent=2) + "\n", "utf-8")
            _write_tensors(tensors, partial)
            manifest = {"format_version": FORMAT_VERSION, "crc32": {f.name: _crc32(f) for f in partial.iterdir()}}
            (partial / "manifest.json").write_text(json.dumps(manifest, indent=2, sort_keys=True) + "\n", "utf-8")
            flush(*partial.iterdir(), partial)
            partial.rename(path)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
        flush(self.folder)
        for old in self._paths()[:-keep]:
            shutil.rmtree(old.rename(old.with_suffix(".partial")))  # so that no half of one keeps its name
        return path

    def _paths(self) -> list[Path]:
        return sorted(
            (path for path in self.folder.glob("step-*") if re.fullmatch(r"step-\d+", path.name)), key=_step_of
        )


def _write_tensors(tensors: Iterable[tuple[str, Tensor]], folder: Path) -> None:
    waiting: dict[str, Tensor] = {}
    size = files = 0
    for name, tensor in tensors:
        if size + tensor.nbytes > FILE_BYTES and waiting:
            save_file(waiting, folder / f"tensors-{files:03d}.safetensors")
            waiting, size, files = {}, 0, files + 1
        waiting[name] = tensor.detach().to("cpu", copy=True).contiguous()
        size += tensor.nbytes
    save_file(waiting, folder / f"tensors-{files:03d}.safetensors")


def _step_of(path: Path) -> int:
    return int(path.name.removeprefix("step-"))


def _crc32(path: Path) -> int:
    checksum = 0
    with open(path, "rb") as file:
        while block := file.read(2**24):
            checksum = zlib.crc32(block, checksum)
    return checksum
