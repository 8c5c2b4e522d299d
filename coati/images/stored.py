"""A temporary file for images that came as bytes, so that a data set's images need not stay in memory."""

import os
import tempfile
import weakref
from typing import Any, NamedTuple


class ByteFile:
    """A file without a name, which goes with its last user. It is read and never mapped, so it takes no memory."""

    def __init__(self) -> None:
        self.file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self.file.close)

    def append(self, data: bytes) -> tuple[int, int]:
        """Write the bytes, and give their start and length."""
        start = self.file.tell()
        self.file.write(data)
        self.file.flush()
        return start, len(data)


class Stored(NamedTuple):
    """Bytes that wait in a `ByteFile`. Another process gets the bytes themselves."""

    holder: ByteFile
    start: int
    length: int

    def read_bytes(self) -> bytes:
        return os.pread(self.holder.file.fileno(), self.length, self.start)

    def __reduce__(self) -> tuple[Any, ...]:
        return bytes, (self.read_bytes(),)
