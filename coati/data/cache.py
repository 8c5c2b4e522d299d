"""A cache of encoded rows. The first process to arrive builds them, and other ranks and later runs map its file."""

import fcntl
import logging
import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO

from filelock import FileLock

from coati.data.store import Store, Writer, private_file
from coati.distributed.janitor import scratch
from coati.errors import brief

log = logging.getLogger(__name__)

MOST_BYTES = 10 * 2**30
MOST_IDLE_SECONDS = 30 * 86400


def cache_folder() -> Path:
    user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("COATI_CACHE") or Path(user_cache, "coati"))


def built_once(key: str | None, build: Callable[[Writer], None]) -> Store:
    """Return the cached store, or build it. `key` must cover all that `build` depends on; None skips the cache."""
    if key is not None:
        try:
            return _shared(cache_folder() / "rows", key, build)
        except (OSError, NotImplementedError) as error:  # the latter from a file system without locks
            problem = f"{cache_folder()} cannot be used ({brief(error)}), so each rank encodes for itself"
            log.warning("%s. Set COATI_CACHE to another folder.", problem)
    with private_file() as file:
        build(Writer(file))
        return Store(file)


def _shared(folder: Path, key: str, build: Callable[[Writer], None]) -> Store:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # tokens give the text away
    path, unfinished = folder / f"{key}.rows", folder / f"{key}.{os.getpid()}.part"
    with FileLock(folder / f"{key[:2]}.lock"):  # a lock file can never be removed safely, so there are only 256
        if store := _existing(path):
            return store
        with scratch(unfinished):
            with open(unfinished, "w+b") as file:
                _hold(file)
                build(Writer(file))
                store = Store(file)
            unfinished.replace(path)
    _prune(folder)
    return store


def _existing(path: Path) -> Store | None:
    try:
        with open(path, "rb") as file:
            _hold(file)
            os.utime(path)
            return Store(file)
    except ValueError:
        log.warning("%s is damaged, so it is built again.", path)
    except FileNotFoundError:
        pass
    return None


def _prune(folder: Path) -> None:
    """Remove old files, and the least recently used while the folder is too large. Files in use stay."""
    entries = []
    for path in (*folder.glob("*.rows"), *folder.glob("*.part")):
        with suppress(FileNotFoundError):
            entries.append((path.stat(), path))
    total = sum(stat.st_size for stat, _ in entries)
    for stat, path in sorted(entries, key=lambda entry: entry[0].st_mtime):
        if total > MOST_BYTES or time.time() - stat.st_mtime > MOST_IDLE_SECONDS:
            with suppress(OSError), open(path, "r+b") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # this fails while a run holds the file
                path.unlink()
                total -= stat.st_size


def _hold(file: IO[bytes]) -> None:
    """Mark a file as in use for as long as it is mapped. On NFS, removing a mapped file would crash its reader."""
    fcntl.flock(file, fcntl.LOCK_SH)
