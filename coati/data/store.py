"""Keep the bytes of rows in a memory-mapped file."""

import hashlib
import json
import mmap
import struct
import tempfile
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO, Any, TypeVar, overload

import numpy as np

from coati.errors import UserError, brief

T = TypeVar("T")
U = TypeVar("U")

_DIGEST = hashlib.sha256().digest_size
_FOOTER = struct.Struct(f"<qqq{_DIGEST}s")  # rows, bytes of notes, `longest`, and the hash of the rows' bytes alone


class Writer:
    """Writes a store: the rows' bytes, a table of where they end, notes, and a hash of it all."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file, self.hash = file, hashlib.sha256()
        self.ends, self.origins = array("q", [0]), array("q")

    def add(self, blob: bytes, origin: int) -> None:
        """Write a row. `origin` is the index of the data set's row that it was made from."""
        self._write(blob)
        self.ends.append(self.ends[-1] + len(blob))
        self.origins.append(origin)

    def finish(self, notes: Sequence[str] = (), longest: int = 0) -> None:
        """Write all that follows the rows. `longest` is the most tokens in a row, if the rows are encoded."""
        text = json.dumps(notes).encode()
        footer = _FOOTER.pack(len(self.origins), len(text), longest, self.hash.digest())
        for part in (self.ends.tobytes(), self.origins.tobytes(), text, footer):
            self._write(part)
        self.file.write(self.hash.digest())
        self.file.flush()

    def _write(self, data: bytes) -> None:
        self.file.write(data)
        self.hash.update(data)


class Store:
    """The rows that a `Writer` wrote, readable even after `file` is closed. A damaged file raises `ValueError`."""

    def __init__(self, file: IO[bytes]) -> None:
        self.data = data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        if hashlib.sha256(memoryview(data)[:-_DIGEST]).digest() != data[-_DIGEST:]:
            raise ValueError("its content does not match its hash")
        end = len(data) - _DIGEST - _FOOTER.size
        rows, notes, self.longest, digest = _FOOTER.unpack_from(data, end)
        self.digest: str = digest.hex()
        self.notes: list[str] = json.loads(data[end - notes : end])
        table = np.frombuffer(data, np.int64, 2 * rows + 1, end - notes - 8 * (2 * rows + 1))
        self.ends, self.origins = table[: rows + 1], table[rows + 1 :]

    def __getitem__(self, index: int) -> bytes:
        return self.data[self.ends[index] : self.ends[index + 1]]


@dataclass(frozen=True, eq=False)
class Mapped(Sequence[T]):
    """A sequence that builds each item when it is asked for."""

    origins: np.ndarray  # for each item, the index of the row that it was made from
    get: Callable[[int], T]
    fingerprint: str
    offered: int  # how many rows there were to make items from
    longest: int = 0  # of encoded rows: no sequence has more tokens
    has_images: bool = False  # some of the data set's rows have

    def __len__(self) -> int:
        return len(self.origins)

    def __iter__(self) -> Iterator[T]:
        return map(self.get, range(len(self)))

    @overload
    def __getitem__(self, index: int) -> T: ...
    @overload
    def __getitem__(self, index: slice) -> "Mapped[T]": ...
    def __getitem__(self, index: Any) -> Any:
        picked = range(len(self))[index]
        return self.select(np.array(picked, np.int64)) if isinstance(picked, range) else self.get(picked)

    def select(self, indices: np.ndarray) -> "Mapped[T]":
        fingerprint = hashlib.sha256(self.fingerprint.encode() + indices.tobytes()).hexdigest()
        facts = fingerprint, self.offered, self.longest, self.has_images
        return Mapped(self.origins[indices], lambda index: self.get(int(indices[index])), *facts)

    def map(self, change: Callable[[T], U]) -> "Mapped[U]":
        facts = self.fingerprint, self.offered, self.longest, self.has_images
        return Mapped(self.origins, lambda index: change(self.get(index)), *facts)


@contextmanager
def private_file() -> Iterator[IO[bytes]]:
    """Open a temporary file that has no name, so that not even a killed process leaves it behind."""
    try:
        with tempfile.TemporaryFile() as file:
            yield file
    except OSError as error:
        cure = "If the temporary folder is full, make room or set TMPDIR to another"
        raise UserError(f"The rows cannot be read into a temporary file: {brief(error)}. {cure}.") from error


def is_json(value: Any) -> bool:
    if type(value) is dict:
        return all(type(key) is str and is_json(item) for key, item in value.items())
    return all(map(is_json, value)) if type(value) is list else type(value) in (str, int, float, bool, type(None))
