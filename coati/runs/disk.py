"""Write, replace and move files so that a kill at any moment leaves a whole model. Nothing here needs torch."""

import fcntl
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import IO

from coati.distributed.janitor import scratch


def flush(*paths: Path) -> None:
    """Wait until these files and folders would survive a power cut."""
    for path in paths:
        if path.is_file():
            with open(path, "ab") as file:
                os.fsync(file.fileno())
            continue
        with suppress(OSError):  # not every system can do it for a folder
            descriptor = os.open(path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


def missing_folders(path: Path) -> list[Path]:
    """The folders that would have to be made for the folder `path` to exist, the deepest first."""
    return [folder for folder in (path, *path.parents) if not folder.exists()]


def become_only_writer(file: IO[bytes]) -> bool:
    """Lock an open file until it is closed, or the process ends. False if another process holds it."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:  # any other error means that this file system has no locks
        return not isinstance(error, BlockingIOError)
    return True


@contextmanager
def staged(target: Path, is_writer: bool) -> Iterator[Path]:
    """A folder beside `target` to write in first. It is gone after the block."""
    staging = target.with_suffix(".partial")
    remove([staging] * is_writer)
    with scratch(staging) if is_writer else nullcontext():
        yield staging


def replace_folder(new: Path, target: Path) -> None:
    former = target.with_suffix(".old")
    flush(*new.rglob("*"))
    if target.exists():
        remove([former])
        target.rename(former)
    new.rename(target)
    remove([former])


def install(whole: Path, target: Path) -> set[str]:
    """Put the entries of `whole`, which stays whole meanwhile, in place of their namesakes. Gives their names."""
    entries = sorted(whole.iterdir(), key=lambda entry: (entry.is_file(), entry.suffix == ".json"))
    for entry in entries:
        remove([arriving := target / f"{entry.name}.arriving"])
        if entry.is_dir():
            shutil.copytree(entry, arriving, copy_function=link)
            replace_folder(arriving, target / entry.name)
        else:
            link(entry, arriving)
            arriving.replace(target / entry.name)
    flush(target)
    return {entry.name for entry in entries}


def rebase_adapters(folder: Path, old: Path, new: Path) -> None:
    """Adapters in `folder` whose base lies under `old` now name its place under `new`."""
    for file in folder.rglob("adapter_config.json"):
        config = json.loads(file.read_text("utf-8"))
        base = Path(config.get("base_model_name_or_path") or "")
        if base.is_absolute() and base.is_relative_to(old.resolve()):
            config["base_model_name_or_path"] = str(new.resolve() / base.relative_to(old.resolve()))
            file.unlink()  # another folder may share it
            file.write_text(json.dumps(config, indent=2), "utf-8")


def link(source: str | Path, target: str | Path) -> None:
    """A second name for a file, or a copy where the file system has no such thing."""
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)


def remove(entries: Iterable[Path]) -> None:
    for entry in list(entries):
        if entry.is_dir() and not entry.is_symlink():
            shutil.rmtree(entry)
        else:
            entry.unlink(missing_ok=True)
