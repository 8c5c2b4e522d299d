"""Every random choice of a run is a function of the seed and of what is being chosen, never of the rank."""

import hashlib
import random
from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache

import numpy as np
import torch


def derive(*parts: int | str) -> int:
    """A 63-bit seed that stands for `parts`."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little") >> 1


@contextmanager
def seeded(*parts: int | str) -> Iterator[None]:
    """Seed torch's CPU generator inside the block, and leave the caller's as it was."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(derive(*parts))
        yield


@contextmanager
def generators_kept() -> Iterator[None]:
    """Leave the global generators of Python, NumPy and torch on the CPU as they were."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


@lru_cache(maxsize=8)
def permutation(size: int, *parts: int | str) -> Sequence[int]:
    """Eight bytes an index, where a tuple would take forty."""
    return array("q", np.random.default_rng(derive(*parts)).permutation(size).astype(np.int64).tobytes())


def cycled(size: int, start: int, count: int, *parts: int | str) -> list[int]:
    """Items `start` to `start + count` of an endless stream that reshuffles `range(size)` each time round."""
    return [permutation(size, *parts, index // size)[index % size] for index in range(start, start + count)]
