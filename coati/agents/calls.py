"""Run the user's code beside decoding. Whatever it does, the caller gets a value or a `Fault`, and in time."""

import asyncio
import inspect
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from queue import SimpleQueue
from typing import Any, TypeVar

from coati.distributed.signals import arrived_signal
from coati.errors import Interrupted
from coati.rewards.event_loop import in_background
from coati.rewards.waiting import GRACE_SECONDS

T = TypeVar("T")
Start = Callable[[Callable[[], Any]], Future[Any]]


class Fault(Exception):
    """The user's code has failed. Its `__cause__` is what it raised."""


class TimedOut(Fault):
    pass


class Lane:
    """A thread that does jobs in order. Unlike an executor's, it does not keep the process from ending."""

    def __init__(self) -> None:
        self._jobs: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()
        self._newest: Future[Any] | None = None
        threading.Thread(target=self._serve, name="coati-agents", daemon=True).start()

    def start(self, work: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        self._newest = future
        self._jobs.put((work, future))
        return future

    @property
    def is_busy(self) -> bool:
        return self._newest is not None and not self._newest.done()

    def close(self) -> None:
        self._jobs.put(None)

    def _serve(self) -> None:
        for work, future in iter(self._jobs.get, None):
            try:
                future.set_result(work())
            except BaseException as error:  # `sys.exit` too
                future.set_exception(error)


def in_thread(work: Callable[[], T]) -> Future[T]:
    lane = Lane()
    future = lane.start(work)
    lane.close()
    return future


def call(work: Callable[[], Any], timeout: float | None, start: Start = in_thread) -> Any:
    """The result of `work`, which may be async. Past the limit a coroutine is cancelled; a thread runs on."""
    started = time.monotonic()
    future = start(lambda: _awaited(work(), timeout))
    if not wait([future], timeout).done or (timeout and time.monotonic() - started >= timeout):
        raise TimedOut(f"No result in {timeout:g} s.")
    if (error := future.exception()) is not None:
        raise Fault(str(error) if isinstance(error, Exception) and str(error) else repr(error)) from error
    return future.result()


def finished(future: Future[T]) -> T:
    """For the main thread. After a signal it waits only a little, so that the run can save."""
    while not wait([future], GRACE_SECONDS).done:
        if number := arrived_signal():
            raise Interrupted(number)
    return future.result()


def _awaited(result: Any, timeout: float | None) -> Any:
    return in_background(lambda: asyncio.wait_for(result, timeout))() if inspect.isawaitable(result) else result
