"""The terminal that a process writes to."""

import os
import re
import sys

CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # all but the tab and the newline


def harmless(text: str) -> str:
    """Text from a file, a model or a server must not drive the terminal."""
    return CONTROL.sub("\ufffd", text.replace("\r", ""))


def print_result(text: str) -> None:
    """A program that reads stdout gets the text as it is."""
    print(harmless(text) if sys.stdout.isatty() else text, flush=True)


def say(message: str) -> None:
    print(f"coati: {harmless(message)}", file=sys.stderr, flush=True)


def leave_closed_terminal() -> None:
    """Each write to a terminal that has hung up fails, which would end a run before it has saved."""
    for descriptor in (1, 2):
        try:
            os.write(descriptor, b"")
        except OSError:
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), descriptor)
