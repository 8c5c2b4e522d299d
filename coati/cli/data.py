"""`coati data`: rows on stdout, counts on stderr."""

import io
import json
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from coati.config.data import PreviewConfig
from coati.distributed.terminal import CONTROL, harmless


def print_rows(config: PreviewConfig) -> None:
    from coati.tools.preview import preview

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # as JSON Lines are, whatever the locale
    is_main = os.environ.get("RANK", "0") == "0"
    try:
        with _counts_on_stderr(is_main):
            for row in preview(config):
                if is_main:
                    print(_escaped(json.dumps(row, ensure_ascii=False)))
            sys.stdout.flush()
    except BrokenPipeError:  # as with `| head`; Python would fail again when it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _escaped(text: str) -> str:
    """Control characters as JSON writes them, so that a terminal does not obey them."""
    return CONTROL.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return harmless(super().format(record))


@contextmanager
def _counts_on_stderr(is_main: bool) -> Iterator[None]:
    """The recipes' console would import torch."""
    logger, handler = logging.getLogger("coati"), logging.StreamHandler()
    handler.setFormatter(_Formatter("coati: %(message)s"))
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO if is_main else logging.ERROR)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
