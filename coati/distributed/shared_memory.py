"""Hand tensors to other processes without pickling them."""

import os
import tempfile
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import IO

import numpy as np
import torch
from torch import Tensor

ALIGNMENT = 64


@dataclass(frozen=True)
class Slot:
    """Where a tensor lies among a bucket's bytes."""

    name: str
    shape: torch.Size
    dtype: torch.dtype
    start: int

    @property
    def stop(self) -> int:
        return self.start + self.shape.numel() * self.dtype.itemsize

    def view(self, data: Tensor) -> Tensor:
        return data[self.start : self.stop].view(self.dtype).view(self.shape)


@dataclass(frozen=True)
class Bucket:
    """Named tensors in shared memory. Its pickle holds only their address, which any process on this host can map."""

    slots: list[Slot]
    source: str | np.ndarray  # the path of the shared memory, or the bytes themselves

    def __iter__(self) -> Iterator[tuple[str, Tensor]]:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The given NumPy array is not writable")  # Ray's arrays never are
            data = torch.from_numpy(self._bytes())
        return ((slot.name, slot.view(data)) for slot in self.slots)

    def with_bytes(self) -> "Bucket":
        """Make a bucket that carries the bytes themselves, for another host, where the address means nothing."""
        return replace(self, source=np.asarray(self._bytes()))

    def _bytes(self) -> np.ndarray:
        if isinstance(self.source, np.ndarray):
            return self.source
        return np.memmap(self.source, mode="c", shape=max(1, self.slots[-1].stop))  # a write to it stays private


class SharedMemory:
    """Memory that other processes can map. It grows as needed, and is freed with this object or this process."""

    def __init__(self) -> None:
        self.file = _nameless_file() if hasattr(os, "memfd_create") else tempfile.NamedTemporaryFile()  # noqa: SIM115
        name = self.file.name
        self.path = f"/proc/{os.getpid()}/fd/{name}" if isinstance(name, int) else name
        self.data = torch.empty(0, dtype=torch.uint8)

    def buckets(
        self, tensors: Iterable[tuple[str, Tensor]], limit: float, dtype: torch.dtype | None = None
    ) -> Iterator[Bucket]:
        """Copy `tensors` in, `limit` bytes at a time, or one larger tensor. Each bucket overwrites the one before."""
        slots: list[Slot] = []
        for name, tensor in tensors:
            end = slots[-1].stop if slots else 0
            slot = Slot(name, tensor.shape, dtype or tensor.dtype, end + -end % ALIGNMENT)
            if slots and slot.stop > limit:
                yield Bucket(slots, self.path)
                slots, slot = [], replace(slot, start=0)
            if slot.stop >= len(self.data):
                self.file.truncate(2 * slot.stop + ALIGNMENT)  # a page takes memory only once it is written
                self.data = torch.from_numpy(np.memmap(self.path, mode="r+"))
            slot.view(self.data).copy_(tensor.detach())
            slots.append(slot)
        if slots:
            yield Bucket(slots, self.path)


def _nameless_file() -> IO[bytes]:
    """Open a file in memory. Unlike one in /dev/shm, no kill leaves it behind, and no container limits it to 64 MiB."""
    return open(os.memfd_create("coati"), "r+b")
