"""Save and load the engines' state, and export their models. Tensors are gathered, or handed out, one at a time."""

import logging
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from coati.distributed.janitor import scratch
from coati.errors import TrainingError, UserError, brief
from coati.models import Network, export
from coati.runs.checkpoints import WRITE_ERRORS, Checkpoint, Checkpoints, NotWritten, as_not_written, write_tensors
from coati.strategies import Handle, TrainingEngine
from coati.strategies.spec import ModelSpec
from coati.strategies.state import gathered_weights, load_state, named_state

log = logging.getLogger(__name__)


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
