from collections.abc import Callable
from typing import Any, NamedTuple

from coati.config.options import Options


class Command(NamedTuple):
    config: type[Options]
    run: Callable[[Any], str | None]
