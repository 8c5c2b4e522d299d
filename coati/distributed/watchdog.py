"""When one rank fails, end the others at once and tell them why, instead of leaving them in a collective."""

import os
import socket
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import NoReturn

import torch.distributed as dist

from coati.distributed.terminal import harmless, say
from coati.distributed.world import World
from coati.errors import CoatiError, brief

POLL_SECONDS = 0.5
_exit_lock = threading.Lock()  # so that only one thread prints an error


class Watchdog(threading.Thread):
    """A thread that posts this rank's heartbeat. It ends the process if the next rank's stops, or any rank fails."""

    def __init__(self, world: World) -> None:
        super().__init__(daemon=True)
        self.rank, self.next = world.rank, (world.rank + 1) % world.size
        self.hosts = world.gather(socket.gethostname())
        self.patience = float(os.environ.get("COATI_HEARTBEAT_SECONDS", 120))
        address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        connection = dist.TCPStore(*address, is_master=False, timeout=timedelta(seconds=self.patience))
        self.store = dist.PrefixStore(f"coati-{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", connection)
        self.finished = threading.Event()
        self.listener = threading.Thread(target=self._listen, daemon=True)
        self.silence = 0.0  # counted in polls, so that a job that was suspended whole can go on

    def run(self) -> None:
        self.listener.start()
        # The store's own calls can block without end if its host is cut off, so they have a thread to themselves.
        while not self.finished.wait(POLL_SECONDS):
            self.silence += POLL_SECONDS
            if self.silence > self.patience:
                self.fail(f"{self.name_of(self.next)} has been silent for {self.patience:g} s: it died or was cut off")

    def stop(self) -> None:
        """End both threads. One that is still inside the store when Python exits would abort the process."""
        self.finished.set()
        self.join()
        self.listener.join(timeout=10)

    def name_of(self, rank: int) -> str:
        return f"rank {rank} on {self.hosts[rank]}"

    def fail(self, cause: str, status: int = 1) -> NoReturn:
        """Tell the other ranks of a failure, and exit. All report the cause that was posted first."""
        causes = [cause]

        def post() -> None:
            with suppress(RuntimeError):
                causes.append(self.store.compare_set("failure", "", cause).decode())

        threading.Thread(target=post, daemon=True).start()
        time.sleep(3 * POLL_SECONDS)  # the store may go down with this process, so let the others read it
        self._exit(causes[-1], status)

    def _listen(self) -> None:
        beats = 0
        try:
            while not self.finished.wait(POLL_SECONDS):
                self.store.add(f"beats-{self.rank}", 1)
                if self.store.check(["failure"]):
                    self.fail(self.store.get("failure").decode())
                if beats != (beats := self.store.add(f"beats-{self.next}", 0)):
                    self.silence = 0.0
        except RuntimeError as error:
            if not self.finished.wait(4 * POLL_SECONDS):  # unless the first rank was only quicker to finish
                self._exit(f"lost {self.name_of(0)} ({brief(error)})", 1)

    def _exit(self, cause: str, status: int) -> NoReturn:
        with _exit_lock:
            say(f"error: {cause}.")
            os._exit(status)  # a normal exit would wait for the collective that never ends


@contextmanager
def watched(world: World) -> Iterator[None]:
    watchdog = Watchdog(world)
    watchdog.start()
    try:
        yield
        world.gather(None)  # so that no heartbeat stops while another rank still listens
    except Exception as error:
        if isinstance(error, CoatiError) and error.on_all_ranks:
            raise
        if isinstance(error, CoatiError):
            watchdog.fail(f"{watchdog.name_of(world.rank)}: {brief(error)}", error.exit_status)
        print(harmless(traceback.format_exc()), end="", file=sys.stderr)
        if "Timed out waiting" in str(error):
            cure = "If one of them is only slow, raise --distributed_timeout"
            watchdog.fail(f"{watchdog.name_of(world.rank)} waited too long for the other ranks. {cure}")
        lost_a_peer = "closed by peer" in str(error) or "reset by peer" in str(error)
        what = "lost another rank, which died" if lost_a_peer else f"raised {type(error).__name__}"
        watchdog.fail(f"{watchdog.name_of(world.rank)} {what}: {brief(error)}")
    finally:
        watchdog.stop()
