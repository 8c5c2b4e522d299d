"""Processes that hold a model for the trainer, and do one piece of work after another."""

import os
import signal
import subprocess
import sys
import traceback
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from concurrent.futures import TimeoutError as FutureTimeout
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from pickle import dumps, loads
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from coati.errors import CoatiError, TrainingError, brief

if TYPE_CHECKING:  # a sweep needs this module, and no torch
    from coati.distributed.shared_memory import Bucket

T = TypeVar("T")
Pending = Callable[[], T]  # work that has been started: calling it waits for the result
WorkerState = dict[str, Any]  # what a worker keeps from one piece of work to the next

_LAUNCHER = ("RANK", "WORLD_SIZE", "LOCAL_", "MASTER_", "TORCHELASTIC_", "SLURM_", "ACCELERATE_")


class WorkerDied(TrainingError):
    """A worker's process has ended. Unlike an error in its work, this may not happen on a second try."""


class Worker(Protocol):
    def submit(self, work: Callable[..., T], *arguments: Any) -> Future[T]:
        """Start `work(state, *arguments)` in the worker. If it fails, the future raises a `CoatiError`."""

    def share(self, bucket: "Bucket") -> object:
        """Make an argument for `submit` that arrives as `bucket`, in this worker and in the others of its kind."""


def results(futures: Iterable[Future[T]]) -> list[T]:
    """Wait for all results, but raise at the first failure: the other workers may be waiting for the failed one."""
    futures = list(futures)
    for future in wait(futures, return_when=FIRST_EXCEPTION).done:
        future.result()
    return [future.result() for future in futures]


def attempt(name: str, work: Callable[..., T], *arguments: Any) -> T | CoatiError:
    """Run work in a worker. A failure is returned as a `CoatiError`, since other errors may not survive pickling."""
    try:
        return work(*arguments)
    except CoatiError as error:
        return error
    except Exception as error:
        traceback.print_exc()
        return TrainingError(f"{name} raised {type(error).__name__}: {brief(error)}.")


def without_launcher(variables: Mapping[str, str]) -> dict[str, str]:
    """Leave out the variables that would make a child process take itself for a rank of this run."""
    return {name: value for name, value in variables.items() if not name.startswith(_LAUNCHER)}


def environment_alone() -> dict[str, str]:
    """Make the environment for a child process that is no rank of this run, but imports the same coati."""
    return without_launcher(os.environ) | {"PYTHONPATH": os.pathsep.join(sys.path)}


def torchrun_here(ranks: int) -> list[str]:
    """Return the arguments to Python that start so many ranks on this host."""
    return ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc_per_node={ranks}"]


class Subprocess:
    """A worker on this host. It ends when it is closed, or when this process ends."""

    def __init__(self, name: str, variables: Mapping[str, str]) -> None:
        self.name, self.queue = name, ThreadPoolExecutor(1)
        self.connection, theirs = Pipe()
        command = [sys.executable, "-c", f"import coati.distributed.workers as w; w.serve({name!r}, {theirs.fileno()})"]
        environment = environment_alone() | dict(variables)
        with theirs:
            self.process = subprocess.Popen(command, env=environment, pass_fds=[theirs.fileno()], stdout=2)

    def submit(self, work: Callable[..., T], *arguments: Any) -> Future[T]:
        return self.queue.submit(self._ask, dumps((work, arguments)))

    def share(self, bucket: "Bucket") -> object:
        return bucket

    def close(self) -> None:
        try:
            self.queue.submit(self.connection.close).result(timeout=5)
            self.process.wait(timeout=20)
        except (FutureTimeout, subprocess.TimeoutExpired):
            self.process.kill()
            self.process.wait()
        self.queue.shutdown(cancel_futures=True)

    def _ask(self, request: bytes) -> Any:
        try:
            self.connection.send_bytes(request)
            answer = loads(self.connection.recv_bytes())
        except (EOFError, OSError):
            raise WorkerDied(f"{self.name} died with status {self.process.wait()}.") from None
        if isinstance(answer, CoatiError):
            raise answer
        return answer


def serve(name: str, descriptor: int) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):  # the trainer still needs it, to reach its checkpoint
        signal.signal(number, lambda *_: None)
    connection, state = Connection(descriptor), WorkerState()

    def answer(request: bytes) -> Any:
        work, arguments = loads(request)
        return work(state, *arguments)

    with suppress(EOFError, ConnectionError):
        while True:
            connection.send_bytes(dumps(attempt(name, answer, connection.recv_bytes())))
    state.clear()  # while Python is still whole
