"""The errors that coati raises on purpose. The command line prints them without a traceback."""

import importlib.util
import re
from collections.abc import Iterator
from contextlib import contextmanager

SETTINGS: set[str] = set()  # the fields of all configs
_speaks_of_flags = False


def spelled(message: str) -> str:
    """Messages are written with flags. From Python, `--lr` is the argument `lr`."""
    if _speaks_of_flags:
        return message
    return re.sub(r"(?<![\w-])--(\w+)", lambda flag: flag[1] if flag[1] in SETTINGS else flag[0], message)


@contextmanager
def naming_flags() -> Iterator[None]:
    """For the command line."""
    global _speaks_of_flags
    former, _speaks_of_flags = _speaks_of_flags, True
    try:
        yield
    finally:
        _speaks_of_flags = former


class CoatiError(Exception):
    exit_status = 1
    on_all_ranks = False  # if so, one rank reports it and the others may wait for that

    @classmethod
    def on_every_rank(cls, *arguments: object) -> "CoatiError":
        """For a failure that all ranks find by themselves."""
        error = cls(*arguments)
        error.on_all_ranks = True
        return error

    def __str__(self) -> str:
        return spelled(super().__str__())


class UserError(CoatiError):
    """A mistake in the flags or files. The message names the cause and the cure."""

    exit_status = 2


class TrainingError(CoatiError):
    """Training could not go on. The last sound weights have been saved."""


class OutOfMemory(TrainingError):
    """Memory has run out, and smaller passes would not help. Its message is the allocator's."""


class Interrupted(CoatiError):
    """A signal has ended a wait in the middle of a step. Its one argument is the signal's number."""


def written(error: BaseException) -> str:
    """An error's message with its flags, to put inside another that may travel to the command line's process."""
    return Exception.__str__(error) if isinstance(error, CoatiError) else str(error)


def brief(error: BaseException) -> str:
    """The first line of another library's error, to quote in one of ours."""
    return next(iter(written(error).strip().splitlines()), type(error).__name__).rstrip(".")


def require_extra(name: str, flag: str, *, package: str = "", module: str = "") -> None:
    """Refuse `flag` without the extra `name`. Give `package` and `module` where their names differ from it."""
    package = package or name
    if importlib.util.find_spec(module or package) is None:
        raise UserError(f'{flag} needs {package}. Install it, in coati\'s folder, with: pip install ".[{name}]"')
