"""Note the stop signals, which are SIGTERM, SIGHUP and Ctrl-C, so that a run can finish its step and save."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

from coati.distributed.terminal import leave_closed_terminal

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

_listeners: list[list[int]] = []


@contextmanager
def noted_signals(announce: bool = True) -> Iterator[list[int]]:
    """Collect stop signals in a list. A second Ctrl-C stops at once, and a signal that nohup ignores stays ignored."""
    arrived: list[int] = []

    def note(number: int, _: object) -> None:
        if number == signal.SIGINT and number in arrived:
            raise KeyboardInterrupt
        if number == signal.SIGHUP:
            leave_closed_terminal()
        if announce and not arrived and os.environ.get("RANK", "0") == "0":
            with suppress(OSError):
                os.write(2, b"\ncoati: saving after this step. Ctrl-C again stops at once.\n")  # logging takes locks
        arrived.append(number)

    may_listen = threading.current_thread() is threading.main_thread()
    former = {number: signal.getsignal(number) for number in STOP_SIGNALS if may_listen}
    former = {number: handler for number, handler in former.items() if handler not in (None, signal.SIG_IGN)}
    for number in former:
        signal.signal(number, note)
    _listeners.append(arrived)
    try:
        yield arrived
    finally:
        _listeners[:] = [other for other in _listeners if other is not arrived]
        for number, handler in former.items():
            signal.signal(number, handler)


def arrived_signal() -> int | None:
    """Return the first stop signal that `noted_signals` has collected, if any."""
    return next((number for arrived in _listeners for number in arrived), None)


def leave(number: int) -> NoReturn:
    raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)
