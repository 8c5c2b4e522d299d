"""Checkpoints: the engines' state as files. One is written under another name, and renamed when it is whole."""

import json
import logging
import os
import re
import shutil
import uuid
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from coati.distributed.janitor import scratch
from coati.distributed.world import World
from coati.errors import TrainingError, UserError, brief
from coati.migration import FORMAT, check_format, upgraded_checkpoint
from coati.models import Network, export
from coati.runs.disk import flush
from coati.strategies import Handle, TrainingEngine
from coati.strategies.spec import ModelSpec
from coati.strategies.state import gathered_weights, load_state, named_state

log = logging.getLogger(__name__)

FILE_BYTES = 2**25  # a rank holds so much in host memory, or one larger tensor, and again as the bytes of a file
READERS = 8  # threads that check the files before a resume
WRITE_ERRORS = (OSError, SafetensorError)


class NotWritten(TrainingError):
    """A checkpoint could not be written. The earlier ones are as they were."""


class Checkpoint:
    """One checkpoint on disk. Opening it raises `OSError` or `ValueError` unless every file is as it was written."""

    def __init__(self, path: Path) -> None:
        self.path = path
        manifest = json.loads((path / "manifest.json").read_bytes())
        check_format(manifest, path)
        checksums = manifest.get("crc32")
        if not isinstance(checksums, dict) or "state.json" not in checksums:
            raise ValueError("manifest.json is incomplete")
        self.files = sorted(checksums)
        with ThreadPoolExecutor(READERS) as pool:
            found = list(pool.map(_crc32, [path / Path(name).name for name in self.files]))
        for name, checksum in zip(self.files, found, strict=True):
            if checksum != checksums[name]:
                raise ValueError(f"{name} has changed")
        self.state = upgraded_checkpoint(json.loads((path / "state.json").read_bytes()))

    def tensor(self, name: str) -> Tensor:
        """Read one tensor. Its file is opened anew, because what has been read counts as memory while it is mapped."""
        if name not in self._holders:
            raise UserError(f"--resume: {self.path} has no {name}. Resume with the model that the run started from.")
        return safe_open(self._holders[name], "pt").get_tensor(name)

    @cached_property
    def _holders(self) -> dict[str, Path]:
        files = [self.path / Path(name).name for name in self.files if name.endswith(".safetensors")]
        return {name: file for file in files for name in safe_open(file, "pt").keys()}  # noqa: SIM118


class Checkpoints:
    def __init__(self, run: Path) -> None:
        self.folder = run / "checkpoints"

    def newest(self) -> Checkpoint | None:
        """The newest checkpoint that is whole. Damaged ones are reported."""
        for path in reversed(self._paths()):
            try:
                return Checkpoint(path)
            except (OSError, ValueError) as error:
                log.warning("The checkpoint %s is damaged (%s); looking for an earlier one.", path, brief(error))
        return None

    def set_aside_after(self, step: int) -> None:
        """Rename the checkpoints after the one that was resumed. They are damaged, and must not displace whole ones."""
        for path in self._paths():
            if _step_of(path) > step:
                shutil.rmtree(damaged := path.with_suffix(".damaged"), ignore_errors=True)
                path.rename(damaged)

    def begin(self, step: int) -> Path:
        """A new folder for `write_tensors`. Its name is unique, so a host that has it shares this very folder."""
        for leftover in self.folder.glob("step-*.partial"):
            shutil.rmtree(leftover, ignore_errors=True)
        partial = self.folder / f"step-{step:06d}.{uuid.uuid4().hex[:12]}.partial"
        partial.mkdir(parents=True)
        return partial.absolute()

    def finish(self, partial: Path, state: Mapping[str, Any], checksums: Mapping[str, int], keep: int) -> Path:
        """Make a checkpoint of `partial`, whose files have these `checksums`. Then keep the newest `keep`.

        One whose `state` is `timed` was written by the clock. It lasts until the next, and displaces no other kind.
        """
        checksums = {**checksums, "state.json": _write(partial / "state.json", _as_json(state))}
        manifest = {"crc32": dict(sorted(checksums.items())), **FORMAT}
        _write(partial / "manifest.json", _as_json(manifest | ({"timed": True} if state.get("timed") else {})))
        flush(partial)
        path = partial.rename(self.folder / partial.name.partition(".")[0])
        flush(self.folder)
        lasting = [saved for saved in self._paths() if not _is_timed(saved)][-keep:]
        for old in self._paths():
            if old != path and old not in lasting:
                _remove(old)
        return path

    def remove_timed(self) -> None:
        """Remove what --save_minutes wrote, so that what a finished run leaves does not depend on the clock."""
        with suppress(OSError):
            for path in filter(_is_timed, self._paths()):
                _remove(path)
            self.folder.rmdir()

    def _paths(self) -> list[Path]:
        return sorted(
            (path for path in self.folder.glob("step-*") if re.fullmatch(r"step-\d+", path.name)), key=_step_of
        )


def write_tensors(tensors: Iterator[tuple[str, Tensor]], world: World, partial: Path, first: int) -> dict[str, int]:
    """Collective: all ranks bring the same `tensors`, and each that sees the folder writes a share of them.

    Files are numbered from `first`. Every rank returns the CRC-32 of every file, or raises `NotWritten`.
    """
    writers = [rank for rank, sees in enumerate(world.gather(os.access(partial, os.W_OK))) if sees]
    checksums: dict[str, int] = {}
    with world.sync_errors():
        if not writers:
            raise NotWritten(f"the workers of a model cannot reach {partial.parent}")
    for busy, held in _rounds(tensors, writers, world.rank):
        written = {}
        with world.sync_errors(), as_not_written():
            if held:
                name = f"tensors-{first + len(checksums) + busy.index(world.rank):03d}.safetensors"
                written[name] = _write(partial / name, save(held))
        for part in world.gather(written):
            checksums |= part
    return checksums


@contextmanager
def as_not_written() -> Iterator[None]:
    try:
        yield
    except WRITE_ERRORS as error:
        raise NotWritten(brief(error)) from error


def _rounds(
    tensors: Iterator[tuple[str, Tensor]], writers: list[int], rank: int
) -> Iterator[tuple[list[int], dict[str, Tensor]]]:
    """Deal each tensor to the writer that holds least. Yields the ranks that hold any, and this rank's tensors.

    All write at the same moment, because a rank that wrote by itself would hold up the others' next gather.
    """
    sizes, held = Counter[int](), dict[str, Tensor]()
    for name, tensor in tensors:
        writer = min(writers, key=sizes.__getitem__)
        if sizes[writer] and sizes[writer] + tensor.nbytes > FILE_BYTES:
            yield sorted(sizes), held
            sizes.clear()
            held.clear()
        sizes[writer] += tensor.nbytes
        if writer == rank:
            held[name] = tensor.detach().to("cpu", copy=True).contiguous()
    yield sorted(sizes), held


def _write(path: Path, data: bytes) -> int:
    """Write a file so that it would survive a power cut, and return its CRC-32."""
    path.write_bytes(data)
    flush(path)
    return zlib.crc32(data)


def _as_json(value: Mapping[str, Any]) -> bytes:
    return (json.dumps(value, indent=2) + "\n").encode()


def _is_timed(path: Path) -> bool:
    try:
        return json.loads((path / "manifest.json").read_bytes())["timed"] is True
    except (OSError, ValueError, LookupError, TypeError):
        return False


def _remove(path: Path) -> None:
    shutil.rmtree(path.rename(path.with_suffix(".partial")))  # so that no half of one keeps its name


def _step_of(path: Path) -> int:
    return int(path.name.removeprefix("step-"))


def _crc32(path: Path) -> int:
    checksum = 0
    with open(path, "rb") as file:
        while block := file.read(2**24):
            checksum = zlib.crc32(block, checksum)
    return checksum


def save_checkpoint(
    engines: Mapping[str, Handle],
    checkpoints: Checkpoints,
    step: int,
    state: Mapping[str, Any],
    keep: int,
    flush_logs: Callable[[], None] = lambda: None,
) -> Path | None:
    """Write a checkpoint, on all ranks together. If that fails, the run goes on: the next one may find room."""
    world, partial, path = next(iter(engines.values())).world, None, None
    cleanup = ExitStack()
    try:
        with world.sync_errors(), as_not_written():
            if world.is_main:
                flush_logs()
                partial = cleanup.enter_context(scratch(checkpoints.begin(step)))
        folder, checksums = world.from_main(partial), dict[str, int]()
        for role, engine in engines.items():
            checksums |= engine.submit(_save, role, folder, len(checksums))()
        with world.sync_errors(), as_not_written():
            if partial:
                path = checkpoints.finish(partial, state, checksums, keep)
    except NotWritten as error:
        if world.is_main:
            log.warning("Step %d has NO checkpoint (%s). Earlier ones are whole. Free some disk.", step, error)
    finally:
        cleanup.close()
    return world.from_main(path)


def _save(engine: TrainingEngine, role: str, folder: Path, first: int) -> dict[str, int]:
    tensors = ((f"{role}/{name}", tensor) for name, tensor in named_state(engine))
    return write_tensors(tensors, engine.world, folder, first)


def load_checkpoint(engines: Mapping[str, Handle], state: Mapping[str, Any], checkpoint: Checkpoint | None) -> None:
    """Load every engine's state, on all ranks together. Only the first rank has the `checkpoint`."""
    for role, engine in engines.items():
        engine.submit(_load, role, state["engines"][role], checkpoint)()


def _load(engine: TrainingEngine, role: str, saved: Mapping[str, Any], checkpoint: Checkpoint | None) -> None:
    def read(name: str) -> Tensor:
        with engine.world.sync_errors():
            tensor = checkpoint.tensor(f"{role}/{name}") if checkpoint and engine.world.is_main else None
        return engine.world.broadcast(tensor)

    load_state(engine, saved, read)


def can_save(engine: Handle) -> bool:
    return engine.submit(_has_adam)()


def _has_adam(engine: TrainingEngine) -> bool:
    return engine.adam is not None


def export_model(spec: ModelSpec, engine: Handle, folder: Path, dtype: torch.dtype = torch.float32) -> None:
    engine.submit(_export, spec, folder, dtype)()


def _export(engine: TrainingEngine, spec: ModelSpec, folder: Path, dtype: torch.dtype) -> None:
    with gathered_weights(engine) as weights:
        if not engine.world.is_main:
            return
        try:
            fresh = spec.build()
        except UserError as error:  # the starting model was moved or deleted during the run
            folder.mkdir(exist_ok=True)
            torch.save({name: weight.cpu() for name, weight in weights}, rescue := folder / "trained_weights.pt")
            raise TrainingError(f"The export needs the starting model. {error} The weights are in {rescue}.") from None
        assert isinstance(fresh, Network)
        try:
            export(fresh, weights, folder, dtype)
        except WRITE_ERRORS as error:
            raise TrainingError(f"The model cannot be written to {folder}: {brief(error)}. Free some disk.") from error
