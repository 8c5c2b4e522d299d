"""Wait for a reward that may hang: say what for, and give up at a time limit or after a signal."""

import logging
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from itertools import count
from typing import TypeVar

import torch.distributed as dist

from coati.distributed.signals import arrived_signal
from coati.distributed.world import World
from coati.errors import CoatiError, Interrupted
from coati.rewards.base import RewardError

log = logging.getLogger(__name__)
log.setLevel(logging.WARNING)  # on every rank: only the one that waits knows what for

T = TypeVar("T")

POLL_SECONDS = 0.25
NOTICE_SECONDS = 10.0
GRACE_SECONDS = 3.0  # after a signal; torchrun kills a rank 30 s later, and saving takes time too

_waits = count()  # the same on all ranks


class _Abandon(BaseException):
    """Passes through the `except Exception` of the code that is abandoned."""


class Waiter:
    """Work for the main thread stays on it, and SIGALRM stays its own: users' code may need both."""

    def __init__(self, world: World, label: str, timeout: float | None = None) -> None:
        self.world, self.label, self.timeout = world, label, timeout
        self.notice = NOTICE_SECONDS  # only ever grows, so that work that is always slow does not fill the log
        self.is_working = False
        self.reason: CoatiError | None = None  # to give up

    def run(self, work: Callable[[], T]) -> T:
        """All ranks call this together. If one raises a `CoatiError`, or gives up, all raise it."""
        self.reason = None
        with self.world.sync_errors(), self._watched():
            try:
                result = self._attempt(work)
            except CoatiError as error:
                self.reason = self.reason or error
            self.world.meet()  # a signal may come to this rank while another hangs
            if self.reason:  # also if the work caught `_Abandon` and made up a result
                raise self.reason
        return result

    def _attempt(self, work: Callable[[], T]) -> T:
        try:
            try:
                self.is_working = True
                return work() if _is_on_main_thread() else self._on_another_thread(work)
            finally:
                self.is_working = False
        except _Abandon:
            raise CoatiError from None  # `reason` says why

    def _on_another_thread(self, work: Callable[[], T]) -> T:
        """A signal can interrupt only the main thread. Any other gets away from work that hangs by not doing it."""
        future = Future[T]()

        def run() -> None:
            try:
                future.set_result(work())
            except BaseException as error:
                future.set_exception(error)

        threading.Thread(target=run, daemon=True).start()
        while not wait([future], POLL_SECONDS).done:
            self._abandon_if_due()
        return future.result()

    @contextmanager
    def _watched(self) -> Iterator[None]:
        number = next(_waits) if self.world.size > 1 else 0
        key = f"coati-{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/signal-{number}"
        finished = threading.Event()
        with _interruptible(self._abandon_if_due) as interrupt:
            watcher = threading.Thread(target=self._watch, args=(key, finished, interrupt), daemon=True)
            watcher.start()
            try:
                yield
            finally:
                finished.set()
                watcher.join()

    def _abandon_if_due(self) -> None:
        if self.is_working and self.reason:
            raise _Abandon

    def _watch(self, key: str, finished: threading.Event, interrupt: Callable[[], None]) -> None:
        started = unsignalled = time.monotonic()
        who = f"Rank {self.world.rank}" if self.world.size > 1 else "The run"
        while not finished.wait(POLL_SECONDS):
            now, number = time.monotonic(), self._signal_on_any_rank(key)
            unsignalled = unsignalled if number else now
            if not self.is_working:
                continue
            if not self.reason and now - unsignalled >= GRACE_SECONDS:
                log.warning("%s waits no longer for %s.", who, self.label)
                self.reason = Interrupted(number)
            if not self.reason and self.timeout and now - started >= self.timeout:
                problem = f"{self.label} gave no result in {self.timeout:g} s"
                self.reason = RewardError(f"{problem}. Fix the function, or raise --reward_timeout.")
            if now - started >= self.notice:
                log.warning("%s has waited %.0f s for %s.", who, now - started, self.label)
                self.notice *= 2
            if self.reason:
                interrupt()

    def _signal_on_any_rank(self, key: str) -> int | None:
        number = arrived_signal()
        if self.world.size == 1:
            return number
        store = dist.distributed_c10d._get_default_store()
        if number:
            store.set(key, str(int(number)))
        return int(store.get(key)) if store.check([key]) else None


def _is_on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


@contextmanager
def _interruptible(handler: Callable[[], None]) -> Iterator[Callable[[], None]]:
    """Yields a function with which another thread has this one run `handler`, even while it sleeps or reads."""
    if not _is_on_main_thread():
        yield lambda: None
        return
    thread = threading.get_ident()
    former = signal.signal(signal.SIGVTALRM, lambda *_: handler())
    # A runaway regular expression lets other threads run only while it handles a signal.
    timer = signal.setitimer(signal.ITIMER_VIRTUAL, 1, 1)
    try:
        yield lambda: signal.pthread_kill(thread, signal.SIGVTALRM)
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, *timer)
        signal.signal(signal.SIGVTALRM, former or signal.SIG_IGN)  # by default, a late one would end the process
