"""The command line. It turns flags into a config, and imports torch only once there is work to do."""

import errno
import os
import signal
import sys
import threading
import traceback
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import NoReturn

from coati.cli.commands import COMMANDS
from coati.cli.parser import parse
from coati.distributed.slurm import is_one_of_several
from coati.distributed.terminal import harmless, only_results_on_stdout, print_result, say
from coati.errors import CoatiError, UserError, naming_flags

__all__ = ["main"]

_NO_SUCH_PATH = (errno.ENAMETOOLONG, errno.ELOOP, errno.ENOTDIR)
EXIT_SECONDS = 10.0


def main(arguments: Sequence[str] | None = None) -> None:
    """Run `coati ARGUMENTS`. A mistake in them ends the process with status 2."""
    if arguments is not None:
        return _main(arguments, owns_process=False)
    sys.excepthook = lambda *error: sys.stderr.write(harmless("".join(traceback.format_exception(*error))))
    try:
        return _main(sys.argv[1:], owns_process=True)
    except SystemExit as ending:
        if isinstance(ending.code, int) and ending.code:
            _exit_despite_threads(ending.code)
        raise


@naming_flags()
def _main(arguments: Sequence[str], owns_process: bool) -> None:
    try:
        try:
            name, config = parse(arguments)
        except CoatiError as error:
            error.on_all_ranks = True
            raise
        command = COMMANDS[name]
        parsers = [lambda others: parse(others)[1]] if command.starts_others else []
        with only_results_on_stdout(owns_process) if command.has_result else nullcontext():
            with _guard(getattr(config, "distributed_timeout", None)):
                output = command.run(config, *parsers)
            if command.has_result and output is not None and os.environ.get("RANK", "0") == "0":
                with suppress(BrokenPipeError):  # as with `| head`
                    print_result(str(output))
    except CoatiError as error:
        _fail(error)
    except OSError as error:
        if error.errno not in _NO_SUCH_PATH:
            raise
        _fail(UserError(f"The path {error.filename!r:.200} cannot exist: {error.strerror}. Check it."))
    except KeyboardInterrupt:
        say("interrupted.")
        sys.exit(130)


def _guard(timeout: float | None) -> AbstractContextManager[None]:
    if not is_one_of_several():
        return nullcontext()
    from coati.distributed.watchdog import watched
    from coati.distributed.world import World

    return watched(World.join(timeout))


def _exit_despite_threads(status: int) -> None:
    """Python waits for all threads before it exits, and a reward function may have left one that hangs."""

    def leave() -> None:
        if any(not thread.daemon and thread is not threading.main_thread() for thread in threading.enumerate()):
            os._exit(status)

    timer = threading.Timer(EXIT_SECONDS, leave)
    timer.daemon = True
    timer.start()


def _fail(error: CoatiError) -> NoReturn:
    message = f"error: {error}"
    if error.on_all_ranks and is_one_of_several():
        from coati.distributed.world import World

        world = World.join()
        if world.is_main:
            say(message)
        # torchrun ends the other ranks as soon as one exits. Wait until it is said, and keep our exit status.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        world.gather(None)
    else:
        say(message)
    sys.exit(error.exit_status)
