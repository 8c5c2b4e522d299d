"""Open a run's folder, which must hold nothing that the run reads."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from coati.config import RunConfig
from coati.config.options import Options, each
from coati.data.sources import files_of
from coati.distributed.world import World
from coati.runs.folder import RunFolder

_FILES = ("pretrain", "model_path", "rm_path", "rm_pretrain", "teacher", "plugin", "placement")
_DATA = ("dataset", "eval_dataset", "prompt_dataset", "pretrain_dataset")


def open_folder(
    config: RunConfig, command: str, world: World, inputs: Sequence[tuple[str, Path]] = ()
) -> tuple[RunFolder | None, Path]:
    """The first rank's folder, and its path on every rank. `inputs` are beside those that the config names."""
    folder = None
    with world.sync_errors():
        if world.is_main:
            folder = RunFolder(config.save_path, command, config.overwrite, [*_named_inputs(config), *inputs])
    return folder, world.from_main(folder and folder.path)


def _named_inputs(config: Options) -> Iterator[tuple[str, Path]]:
    for task in getattr(config, "tasks", ()):
        yield from _named_inputs(task)
    for name in (*_FILES, *_DATA):
        for value in each(getattr(config, name, None)) if name in _FILES else [getattr(config, name, None)]:
            if isinstance(value, str):
                files = files_of(value, getattr(config, "subset", None)) if name in _DATA else []
                yield from ((f"--{name} {value}", path) for path in (Path(value), *files))
            elif name in _DATA:
                yield from ((f"--{name} {path}", path) for path in files_of(value))
