"""Clean up after a process however it ends, even by `kill -9` or the out-of-memory killer."""

import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from subprocess import DEVNULL, Popen

# `read` returns when the pipe closes, which the system does for a process that has died.
_WAIT = 'trap "" HUP INT TERM; read -r _'
_pipes: set[int] = set()


class Watcher:
    """A small process that runs a shell script with these arguments once this process has died, unless it is closed."""

    def __init__(self, script: str, *arguments: str) -> None:
        reading, self.pipe = os.pipe()
        _pipes.add(self.pipe)
        self.process: Popen[bytes] | None = None
        command = ["/bin/sh", "-c", f"{_WAIT}; {script}", "coati-janitor", *arguments]
        with suppress(OSError):  # if no process can be started, the run goes on without one
            self.process = Popen(command, stdin=reading, stdout=DEVNULL, stderr=DEVNULL, start_new_session=True)
        os.close(reading)

    def close(self) -> None:
        if self.process:
            self.process.kill()
            self.process.wait()
        _close(self.pipe)


class Janitor(Watcher):
    """A watcher that removes `path`, and then those of `folders` that are empty."""

    def __init__(self, path: Path, folders: Sequence[Path] = ()) -> None:
        super().__init__('rm -rf -- "$1"; shift; rmdir -- "$@"', *(str(item.absolute()) for item in (path, *folders)))
        self.path, self.folders, self.is_dismissed = path, folders, False

    def clean_up(self) -> None:
        """Remove the files now, unless the janitor has been dismissed."""
        if not self.is_dismissed:
            shutil.rmtree(self.path, ignore_errors=True)
            with suppress(OSError):
                self.path.unlink(missing_ok=True)
                for folder in self.folders:
                    folder.rmdir()
            self.dismiss()

    def dismiss(self) -> None:
        """End the janitor, and keep the files."""
        if not self.is_dismissed:
            self.is_dismissed = True
            self.close()


@contextmanager
def scratch(path: Path, folders: Sequence[Path] = ()) -> Iterator[Path]:
    """Remove `path` after the block, unless the block has renamed it. Also remove those `folders` that are empty."""
    janitor = Janitor(path, folders)
    try:
        yield path
    finally:
        janitor.clean_up()


@contextmanager
def scratch_folder(prefix: str, parent: Path | None = None) -> Iterator[Path]:
    """Make a folder that is removed after the block, in `parent` or else among the system's temporary files."""
    with scratch(Path(tempfile.mkdtemp(prefix=prefix, dir=parent))) as folder:
        yield folder


def _close(*pipes: int) -> None:
    for pipe in _pipes.intersection(pipes):
        _pipes.remove(pipe)
        os.close(pipe)


# A forked child that kept a pipe open would put the removal off, perhaps until another command uses the same path.
os.register_at_fork(after_in_child=lambda: _close(*_pipes))
