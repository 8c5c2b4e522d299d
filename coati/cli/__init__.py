"""The command line: flags -> a config -> a recipe. It imports torch only once there is work to do."""

import os
import signal
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NoReturn

from coati.cli.commands import COMMANDS
from coati.cli.parser import parse
from coati.distributed.slurm import is_one_of_several
from coati.errors import CoatiError, naming_flags

__all__ = ["main"]


@naming_flags()
def main(arguments: Sequence[str] | None = None) -> None:
    """Run `coati ARGUMENTS`. A mistake in them ends the process with status 2."""
    try:
        try:
            command, config = parse(sys.argv[1:] if arguments is None else arguments)
        except CoatiError as error:
            error.on_all_ranks = True
            raise
        with _guard():
            output = COMMANDS[command].run(config)
    except CoatiError as error:
        _fail(error)
    except KeyboardInterrupt:
        print("coati: interrupted.", file=sys.stderr)
        sys.exit(130)
    if output is not None and os.environ.get("RANK", "0") == "0":
        print(output)


def _guard() -> AbstractContextManager[None]:
    if not is_one_of_several():
        return nullcontext()
    from coati.distributed.watchdog import watched
    from coati.distributed.world import World

    return watched(World.join())


def _fail(error: CoatiError) -> NoReturn:
    message = f"coati: error: {error}"
    if error.on_all_ranks and is_one_of_several():
        from coati.distributed.world import World

        world = World.join()
        if world.is_main:
            print(message, file=sys.stderr, flush=True)
        # torchrun ends the other ranks as soon as one exits. Wait until it is said, and keep our exit status.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        world.gather(None)
    else:
        print(message, file=sys.stderr)
    sys.exit(error.exit_status)
