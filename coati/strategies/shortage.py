"""Note that a pass has run out of memory, so that its work can be done again in smaller passes."""

import ctypes
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from coati.batch import Row, TokenBatch
from coati.errors import brief

# The CPU's allocator and CUDA's libraries raise a plain RuntimeError.
_SIGNS = ("can't allocate memory", "CUDA error: out of memory", "_STATUS_ALLOC_FAILED")


class Shortage(NamedTuple):
    """A pass that ran out of memory. It holds no error, whose frames would keep the pass's tensors alive."""

    tokens: int
    can_be_split: bool
    cause: str


def is_out_of_memory(error: BaseException) -> bool:
    has_sign = isinstance(error, RuntimeError) and any(sign in str(error) for sign in _SIGNS)
    return has_sign or isinstance(error, MemoryError | torch.OutOfMemoryError)


@contextmanager
def noting(shortages: list[Shortage], batch: TokenBatch[Row] | None = None) -> Iterator[None]:
    """If the block runs out of memory, add that to `shortages` and go on after it."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error) or getattr(error, "is_final", False):
            raise
        tokens, groups = (sum(batch.lengths), len(batch.groups)) if batch else (0, 0)
        shortages.append(Shortage(tokens, groups > 1, brief(error)))


@contextmanager
def among_collectives(communicates: bool = True) -> Iterator[None]:
    """Work that cannot be tried again if it fails halfway, because other ranks are waiting inside it."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if communicates:
            vars(error)["is_final"] = True
        raise


def free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)  # glibc keeps what was freed in pieces of up to 32 MiB
