"""Keep rows in a memory-mapped file, as JSON or as integers. Nothing is ever pickled."""

import hashlib
import json
import mmap
import struct
import tempfile
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import IO, Any, TypeVar, overload

import numpy as np

from coati.data.conversation import Conversation, Pair, Prompt, Texts, Turn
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
        origins = self.origins[indices]
        return Mapped(origins, lambda index: self.get(int(indices[index])), fingerprint, self.offered, self.longest)

    def map(self, change: Callable[[T], U]) -> "Mapped[U]":
        return Mapped(self.origins, lambda index: change(self.get(index)), self.fingerprint, self.offered, self.longest)


@contextmanager
def private_file() -> Iterator[IO[bytes]]:
    """Open a temporary file that has no name, so that not even a killed process leaves it behind."""
    try:
        with tempfile.TemporaryFile() as file:
            yield file
    except OSError as error:
        cure = "If the temporary folder is full, make room or set TMPDIR to another"
        raise UserError(f"The rows cannot be read into a temporary file: {brief(error)}. {cure}.") from error


class RowPacker:
    """Column values that JSON would change, such as dates and objects from Python, stay in memory as they are."""

    def __init__(self) -> None:
        self.aside: list[Any] = []

    def pack(self, item: Conversation | Pair | Prompt | Texts) -> bytes:
        parts: list[Any]
        match item:
            case Prompt(conversation, original, columns):
                values = {name: self._value(value) for name, value in columns.items()}
                parts = ["prompt", _plain(conversation), original, values]
            case Texts(where, named):
                parts = ["texts", where, {name: _plain(text) for name, text in named.items()}]
            case Pair():
                parts = ["pair", *map(_plain, item)]
            case _:
                parts = ["conversation", _plain(item)]
        return json.dumps(parts, ensure_ascii=False).encode("utf-8", "surrogatepass")

    def unpack(self, blob: bytes) -> Any:
        match json.loads(blob.decode("utf-8", "surrogatepass")):
            case ["prompt", conversation, original, values]:
                columns = {name: self.aside[place[0]] if place else value for name, (value, *place) in values.items()}
                return Prompt(_conversation(conversation), original, columns)
            case ["texts", where, named]:
                return Texts(where, {name: _conversation(text) for name, text in named.items()})
            case ["pair", *sides]:
                return Pair(*map(_conversation, sides))
            case [_, conversation]:
                return _conversation(conversation)

    def _value(self, value: Any) -> list[Any]:
        """[the value], or [None, its place aside]."""
        if is_json(value):
            return [value]
        self.aside.append(value)
        return [None, len(self.aside) - 1]


def pack_integers(lists: Sequence[Sequence[int]]) -> bytes:
    packed = array("i", [len(lists), *map(len, lists)])
    for numbers in lists:
        packed.extend(numbers)
    return packed.tobytes()


def unpack_integers(blob: bytes) -> list[list[int]]:
    numbers = iter(array("i", blob))
    return [list(islice(numbers, size)) for size in list(islice(numbers, next(numbers)))]


def _plain(conversation: Conversation) -> Iterable[Any]:
    turns = [turn if any(turn[2:]) else turn[:2] for turn in conversation.turns]
    return turns, conversation.style, conversation.tools, conversation.template_kwargs


def _conversation(plain: list[Any]) -> Conversation:
    turns, style, tools, template_kwargs = plain
    return Conversation(tuple(Turn(*turn) for turn in turns), style, tuple(tools), template_kwargs)


def is_json(value: Any) -> bool:
    if type(value) is dict:
        return all(type(key) is str and is_json(item) for key, item in value.items())
    return all(map(is_json, value)) if type(value) is list else type(value) in (str, int, float, bool, type(None))
