"""The errors that coati raises on purpose. The command line prints them without a traceback."""

import importlib.util


class CoatiError(Exception):
    exit_status = 1
    on_all_ranks = False  # if so, one rank reports it and the others may wait for that


class UserError(CoatiError):
    """A mistake in the flags or files. The message names the cause and the cure."""

    exit_status = 2


class TrainingError(CoatiError):
    """Training could not go on. The last sound weights have been saved."""


def brief(error: BaseException) -> str:
    """The first line of another library's error, to quote in one of ours."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__).rstrip(".")


def require_extra(name: str, flag: str) -> None:
    """For a package whose extra has the same name."""
    if importlib.util.find_spec(name) is None:
        raise UserError(f'{flag} needs {name}. Install it, in coati\'s folder, with: pip install ".[{name}]"')
