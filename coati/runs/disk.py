"""Small helpers for files. They stand apart from the checkpoints, so that reading a run needs no torch."""

import fcntl
import os
from contextlib import suppress
from pathlib import Path
from typing import IO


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
