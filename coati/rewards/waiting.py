"""Run the user's code, which may hang, and wait for it. Rewards, tools and environments all wait through `Deadline`.

The code runs in one of three places. A coroutine runs on a shared event loop, and is cancelled when its time is up.
A plain reward runs on the main thread, where a signal can stop it. Anything else runs on a thread that is left behind.
"""

import asyncio
import inspect
import logging
import math
import os
import signal
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import cache, partial
from itertools import count
from queue import SimpleQueue
from typing import Any, TypeVar

import torch.distributed as dist

from coati.distributed.signals import arrived_signal
from coati.distributed.world import World
from coati.errors import CoatiError, Interrupted
from coati.rewards.base import RewardError

log = logging.getLogger(__name__)
log.setLevel(logging.WARNING)  # on every rank, because only the rank that waits knows what for

T = TypeVar("T")

POLL_SECONDS = 0.25
NOTICE_SECONDS = 10.0  # until a slow reward is first named in the log
GRACE_SECONDS = 3.0  # after a stop signal; torchrun kills a rank 30 s later, and saving takes time too

_loop_lock = threading.Lock()  # without it, two tools that start at the same moment would each make an event loop
_wait_numbers = count()  # in step on all ranks


class Fault(Exception):
    """The user's code has failed. Its `__cause__` is what that code raised."""


class TimedOut(Fault):
    """The user's code has given no result within its time limit."""


class _Abandon(BaseException):
    """Stops code on the main thread. It is no `Exception`, so it passes that code's `except Exception`."""


class Deadline:
    """The moment to stop waiting: `timeout` seconds from now, or shortly after `poll` has returned a stop signal."""

    def __init__(self, timeout: float | None = None, poll: Callable[[], int | None] = lambda: None) -> None:
        self.timeout, self.poll = timeout, poll
        self.end = time.monotonic() + (timeout or math.inf)

    def wait(self, future: Future[T]) -> Future[T]:
        """Return `future` once it is done. Otherwise cancel it, and raise `TimedOut` or `Interrupted`."""
        end_of_grace = math.inf
        try:
            while (seconds_left := self.end - time.monotonic()) > 0:
                if wait([future], min(POLL_SECONDS, seconds_left)).done and time.monotonic() < self.end:
                    return future
                if number := self.poll():
                    end_of_grace = min(end_of_grace, time.monotonic() + GRACE_SECONDS)
                    if time.monotonic() >= end_of_grace:
                        raise Interrupted(number)
            raise TimedOut(f"No result in {self.timeout:g} s.")
        finally:
            future.cancel()


class JobThread:
    """A thread that does jobs in order. Unlike a `ThreadPoolExecutor`, it lets the process end while a job hangs."""

    def __init__(self) -> None:
        self._jobs: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()
        self.last_job: Future[Any] | None = None
        threading.Thread(target=self._serve, name="coati-jobs", daemon=True).start()

    def submit(self, work: Callable[[], T]) -> Future[T]:
        self.last_job = future = _running_future()
        self._jobs.put((work, future))
        return future

    def close(self) -> None:
        self._jobs.put(None)

    def _serve(self) -> None:
        for work, future in iter(self._jobs.get, None):
            try:
                future.set_result(work())
            except BaseException as error:  # `sys.exit` too
                future.set_exception(error)


def in_thread(work: Callable[[], T]) -> Future[T]:
    """Start `work` on a new thread."""
    thread = JobThread()
    future = thread.submit(work)
    thread.close()
    return future


def in_event_loop(work: Callable[[], Awaitable[T]]) -> Future[T]:
    """Start async `work` on the one event loop. It is never closed, because the user's clients stay bound to it."""

    async def run() -> T:
        return await work()

    with _loop_lock:
        return asyncio.run_coroutine_threadsafe(run(), _event_loop())


def awaited(result: Any, deadline: Deadline) -> Any:
    """Turn what a function has returned into a plain value, in case the function is async."""
    return deadline.wait(in_event_loop(lambda: result)).result() if inspect.isawaitable(result) else result


def call(work: Callable[[], Any], timeout: float | None, submit: Callable[..., Future[Any]] = in_thread) -> Any:
    """Run `work`, which may be async, on another thread. Whatever it does, this returns in time or raises a `Fault`."""
    deadline = Deadline(timeout)
    future = deadline.wait(submit(lambda: awaited(work(), deadline)))
    if (error := future.exception()) is not None:
        raise Fault(str(error) if isinstance(error, Exception) and str(error) else repr(error)) from error
    return future.result()


def finished(future: Future[T]) -> T:
    """Wait for a result on the thread that trains. A stop signal cuts the wait short, so that the run can save."""
    return Deadline(poll=arrived_signal).wait(future).result()


class Waiter:
    """Runs one reward on all ranks. It says what a slow rank waits for, and a stop signal on any rank ends the wait."""

    def __init__(self, world: World, label: str, timeout: float | None = None) -> None:
        self.world, self.label, self.timeout = world, label, timeout
        self.who = f"Rank {world.rank}" if world.size > 1 else "The run"
        self.notice_seconds = NOTICE_SECONDS  # it only grows, so that a reward that is always slow fills no log

    def run(self, work: Callable[[], T]) -> T:
        """All ranks call this together. If one raises a `CoatiError`, or stops waiting, all raise that error."""
        stop_signal = partial(_shared_signal, next(_wait_numbers)) if self.world.size > 1 else arrived_signal
        watch, failure = partial(self._watch, stop_signal), None
        with self.world.sync_errors():
            try:
                is_main_thread = threading.current_thread() is threading.main_thread()
                result = _run_watched(work, watch) if is_main_thread else watch(in_thread(work)).result()
            except CoatiError as error:
                failure = error
            self.world.meet(lambda: arrived_signal() and stop_signal())  # another rank may hang, and must hear of it
            if failure:
                raise failure
        return result

    def _watch(self, stop_signal: Callable[[], int | None], future: Future[T]) -> Future[T]:
        started = time.monotonic()

        def poll() -> int | None:
            if (waited := time.monotonic() - started) >= self.notice_seconds:
                log.warning("%s has waited %.0f s for %s.", self.who, waited, self.label)
                self.notice_seconds *= 2
            return stop_signal()

        try:
            return Deadline(self.timeout, poll).wait(future)
        except Interrupted:
            log.warning("%s waits no longer for %s.", self.who, self.label)
            raise
        except TimedOut:
            problem = f"{self.label} gave no result in {self.timeout:g} s"
            raise RewardError(f"{problem}. Fix the function, or raise --reward_timeout.") from None


def _run_watched(work: Callable[[], T], watch: Callable[[Future[None]], object]) -> T:
    """Run `work` on the main thread while another thread waits for it. If `watch` raises, stop `work` and raise that.

    The work is stopped with SIGVTALRM, because the user's code may need SIGALRM for itself.
    """
    main_thread, ended = threading.get_ident(), _running_future()
    is_working = has_given_up = False

    def abandon_if_due(*_: object) -> None:
        if is_working and has_given_up:
            raise _Abandon

    def watch_and_stop() -> None:
        nonlocal has_given_up
        try:
            watch(ended)
        finally:
            has_given_up = True
            while not ended.done():
                signal.pthread_kill(main_thread, signal.SIGVTALRM)
                wait([ended], POLL_SECONDS)

    former_handler = signal.signal(signal.SIGVTALRM, abandon_if_due)
    # A runaway regular expression lets other threads run only while it handles a signal, so it gets one each second.
    former_timer = signal.setitimer(signal.ITIMER_VIRTUAL, 1, 1)
    watcher = in_thread(watch_and_stop)
    try:
        try:
            is_working = True
            return work()
        finally:
            is_working = False
    finally:
        ended.set_result(None)
        error = watcher.exception()
        signal.setitimer(signal.ITIMER_VIRTUAL, *former_timer)
        signal.signal(signal.SIGVTALRM, former_handler or signal.SIG_IGN)  # by default, a late one ends the process
        if error:  # even if the work has caught `_Abandon` and made up a result
            raise error from None


def _shared_signal(wait_number: int) -> int | None:
    """Post this rank's stop signal, if it has one, and return the signal that any rank has posted during this wait."""
    store = dist.distributed_c10d._get_default_store()
    key = f"coati-{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/signal-{wait_number}"
    if number := arrived_signal():
        store.set(key, str(int(number)))
    return int(store.get(key)) if store.check([key]) else None


def _running_future() -> Future[Any]:
    """Make a future for work that cannot be cancelled."""
    future = Future[Any]()
    future.set_running_or_notify_cancel()
    return future


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()

    def run() -> None:
        while True:
            with suppress(SystemExit, KeyboardInterrupt):  # these stop the loop, but reach the task's caller too
                loop.run_forever()

    threading.Thread(target=run, name="coati-async", daemon=True).start()
    return loop
