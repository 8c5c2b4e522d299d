"""What a run prints: coati's own messages from the first rank, and little from the libraries."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch
from tqdm import tqdm
from transformers.utils import logging as transformers_logging

from coati.distributed.terminal import harmless
from coati.distributed.world import World
from coati.errors import spelled


class _AboveTheBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        with suppress(OSError):  # stderr may go to a file on a full disk
            tqdm.write(f"coati: {prefix}{harmless(spelled(record.getMessage()))}", file=sys.stderr)


@contextmanager
def console(world: World) -> Iterator[None]:
    """Print coati's messages during the block. A program that has set up the `coati` logger keeps its set-up."""
    logger, handler = logging.getLogger("coati"), _AboveTheBar()
    level, propagate = logger.level, logger.propagate
    if not logger.handlers:
        logger.addHandler(handler)
        logger.propagate = False  # some engines give the root logger a handler when imported
    logger.setLevel((level or logging.INFO) if world.is_main else logging.ERROR)
    # transformers reports every new head as a surprise; coati checks loaded weights itself.
    verbosity, had_bars = transformers_logging.get_verbosity(), transformers_logging.is_progress_bar_enabled()
    transformers_logging.set_verbosity_error()
    transformers_logging.disable_progress_bar()
    # Where DeepSpeed is installed, saving a model imports it, and it would announce its guess on stdout.
    os.environ.setdefault("DS_ACCELERATOR", "cuda" if torch.cuda.is_available() else "cpu")
    # Under Accelerate's FSDP launcher, transformers would leave the weights unread on all ranks but the first.
    os.environ.pop("FSDP_CPU_RAM_EFFICIENT_LOADING", None)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate
        transformers_logging.set_verbosity(verbosity)
        if had_bars:
            transformers_logging.enable_progress_bar()
