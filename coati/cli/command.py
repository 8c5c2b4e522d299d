from collections.abc import Callable
from typing import NamedTuple

from coati.config.options import Options


class Command(NamedTuple):
    config: type[Options]
    run: Callable[..., str | None]  # takes the config, and returns what to print


class Launcher(Command):
    """A command that starts others. Its `run` also gets the function that turns their arguments into a config."""
