"""SIGTERM and Ctrl-C wait for the end of the step."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn


@contextmanager
def noted_signals(announce: bool = True) -> Iterator[list[int]]:
    """The signals that have arrived. A second Ctrl-C does not wait."""
    arrived: list[int] = []

    def note(number: int, _: object) -> None:
        if number == signal.SIGINT and number in arrived:
            raise KeyboardInterrupt
        if announce and not arrived and os.environ.get("RANK", "0") == "0":
            os.write(2, b"\ncoati: saving after this step. Ctrl-C again stops at once.\n")  # logging takes locks
        arrived.append(number)

    may_listen = threading.current_thread() is threading.main_thread()
    former = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM) if may_listen}
    former = {number: handler for number, handler in former.items() if handler not in (None, signal.SIG_IGN)}
    for number in former:
        signal.signal(number, note)
    try:
        yield arrived
    finally:
        for number, handler in former.items():
            signal.signal(number, handler)


def leave(number: int) -> NoReturn:
    raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)
