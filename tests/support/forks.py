"""Ranks that start in a moment, because they fork from a process that has imported everything, and can be killed."""

import multiprocessing
import os
import signal
import sys
from multiprocessing.connection import wait

from coati.cli import main
from tests.support.runs import free_port

_forks = multiprocessing.get_context("forkserver")
_forks.set_forkserver_preload(["tests.support.preloaded"])


class Ranks:
    """`work(*arguments)` in each of `ranks` processes, as a launcher would start them."""

    def __init__(self, ranks, work, *arguments):
        place = {"WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
        self.processes = []
        for rank in range(ranks):
            launched = {**place, "RANK": rank, "LOCAL_RANK": rank} if ranks > 1 else {}
            environment = {**os.environ, **{name: str(value) for name, value in launched.items()}}
            self.processes.append(_forks.Process(target=_start, args=(environment, work, arguments)))
            self.processes[-1].start()

    def wait(self, timeout=1200):
        """Each rank's exit status. One that is killed takes the others with it, as when a machine goes down."""
        try:
            while alive := [process.sentinel for process in self.processes if process.exitcode is None]:
                if any(process.exitcode == -signal.SIGKILL for process in self.processes):
                    break
                assert wait(alive, timeout), "a rank hangs"
        finally:
            for process in self.processes:
                process.kill()
                process.join()
        return [process.exitcode for process in self.processes]


def on_ranks(ranks, work, *arguments):
    assert Ranks(ranks, work, *arguments).wait() == [0] * ranks


def run_commands(commands):
    for command in commands:
        main(command)


def run_until_killed(command, where, lines, counted_in=None):
    """SIGKILL the first rank before it runs its `lines`-th line in files whose path holds `where`.

    Counting starts with the first training step. A run that survives writes its count to the file `counted_in`.
    """
    count, has_started = 0, False

    def on_line(frame, event, argument):
        nonlocal count
        count += event == "line"
        if count == lines:
            os.kill(os.getpid(), signal.SIGKILL)
        return on_line

    def on_call(frame, event, argument):
        nonlocal has_started
        has_started = has_started or frame.f_code.co_name == "train_step"
        return on_line if has_started and where in frame.f_code.co_filename else None

    if is_first := os.environ.get("RANK", "0") == "0":
        sys.settrace(on_call)
    main(command)
    if is_first and counted_in:
        counted_in.write_text(str(count))


def _start(environment, work, arguments):
    os.environ.clear()
    os.environ.update(environment)
    work(*arguments)
