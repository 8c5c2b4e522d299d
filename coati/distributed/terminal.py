"""The terminal that a process writes to."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from typing import TextIO

CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # all but the tab and the newline

_results: list[TextIO] = []  # the true stdout, while `only_results_on_stdout` holds it


def harmless(text: str) -> str:
    """Replace control characters, so that text from a file, a model or a server cannot drive the terminal."""
    return CONTROL.sub("\ufffd", text.replace("\r", ""))


def print_result(text: str) -> None:
    """Print on the true stdout. A terminal gets the text made harmless, and a program gets it unchanged."""
    stream = _results[-1] if _results else sys.stdout
    print(harmless(text) if stream.isatty() else text, file=stream, flush=True)


@contextmanager
def only_results_on_stdout(until_exit: bool) -> Iterator[None]:
    """Send to stderr all but `print_result`: what users' code prints, and what libraries and child processes do.

    With `until_exit` that goes on after the block, for threads and exit handlers.
    """
    sys.stdout.flush()
    with ExitStack() as stack:
        stream, original = sys.stdout, os.dup(1)
        stack.callback(os.close, original)
        if sys.stdout is sys.__stdout__:  # else the caller has redirected it already
            stream = open(original, "w", encoding=stream.encoding, errors=stream.errors, closefd=False)  # noqa: SIM115
            stack.callback(_close, stream)
        os.dup2(2, 1)
        if not until_exit:
            stack.callback(os.dup2, original, 1)
            if sys.__stdout__:
                stack.callback(sys.__stdout__.flush)
        _results.append(stream)
        stack.callback(_results.pop)
        with redirect_stdout(sys.stderr):
            yield


def _close(stream: TextIO) -> None:
    with suppress(BrokenPipeError):  # as after `| head`
        stream.close()


def say(message: str) -> None:
    print(f"coati: {harmless(message)}", file=sys.stderr, flush=True)


def leave_closed_terminal() -> None:
    """Discard output if the terminal has hung up. A write would fail, and end the run before it has saved."""
    for descriptor in (1, 2):
        try:
            os.write(descriptor, b"")
        except OSError:
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), descriptor)
