"""Rows as bytes, for a store: recognised rows as JSON, and encoded ones as integers. Nothing is ever pickled."""

import json
import os
from array import array
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

from coati.data.conversation import Conversation, Pair, Prompt, Texts, Turn
from coati.data.store import is_json
from coati.images import Image, ImageToken, image_spans
from coati.images.stored import ByteFile, Stored

_REMEMBERED_IMAGES = 1_000  # so many are not written again; a pair has each of its images twice


class RowPacker:
    """Turns recognised rows into JSON and back.

    Bytes, such as those of images, wait in a temporary file. Other column values that JSON would change, such as dates
    and objects from Python, stay in memory as they are.
    """

    def __init__(self) -> None:
        self.aside: list[Any] = []
        self.has_images = False
        self._places: dict[str, tuple[int, int]] = {}  # of the latest images in the file, by their digests

    def pack(self, item: Conversation | Pair | Prompt | Texts) -> bytes:
        parts: list[Any]
        match item:
            case Prompt(conversation, original, columns):
                values = {name: self._value(value) for name, value in columns.items()}
                # A column may hold the images once more, as data: URLs, and what a store maps counts as memory.
                stored = self._file.append(_json(values)) if conversation.images else values
                parts = ["prompt", self._plain(conversation), self._value(original), stored]
            case Texts(where, named):
                parts = ["texts", where, {name: self._plain(text) for name, text in named.items()}]
            case Pair():
                parts = ["pair", *map(self._plain, item)]
            case _:
                parts = ["conversation", self._plain(item)]
        return _json(parts)

    def unpack(self, blob: bytes) -> Any:
        match _parsed(blob):
            case ["prompt", conversation, original, stored]:
                values = stored if isinstance(stored, dict) else _parsed(Stored(self._file, *stored).read_bytes())
                columns = {name: self._restored(value) for name, value in values.items()}
                return Prompt(self._conversation(conversation), self._restored(original), columns)
            case ["texts", where, named]:
                return Texts(where, {name: self._conversation(text) for name, text in named.items()})
            case ["pair", *sides]:
                return Pair(*map(self._conversation, sides))
            case [_, conversation]:
                return self._conversation(conversation)

    def _plain(self, conversation: Conversation) -> Iterable[Any]:
        turns = [
            (*turn[:-1], list(map(self._value, turn.images))) if any(turn[2:]) else turn[:2]
            for turn in conversation.turns
        ]
        return turns, conversation.style, conversation.tools, conversation.template_kwargs

    def _conversation(self, plain: list[Any]) -> Conversation:
        turns, style, tools, template_kwargs = plain
        return Conversation(tuple(map(self._turn, turns)), style, tuple(tools), template_kwargs)

    def _turn(self, plain: list[Any]) -> Turn:
        if len(plain) < len(Turn._fields):
            return Turn(*plain)
        return Turn(*plain)._replace(images=tuple(map(self._restored, plain[-1])))

    def _value(self, value: Any) -> list[Any]:
        """[the value] if it is JSON, and else its kind with what restores it."""
        if is_json(value):
            return [value]
        if isinstance(value, Image):
            self.has_images = True
            return ["image", value.digest, value.size, value.origin, self._place_of(value)]
        if type(value) is bytes:
            return ["bytes", *self._file.append(value)]
        if type(value) is list:
            return ["list", list(map(self._value, value))]
        if type(value) is dict and all(type(key) is str for key in value):
            return ["dict", {key: self._value(item) for key, item in value.items()}]
        self.aside.append(value)
        return ["aside", len(self.aside) - 1]

    def _restored(self, packed: list[Any]) -> Any:
        match packed:
            case [value]:
                return value
            case ["image", digest, size, origin, place]:
                source = Path(place) if isinstance(place, str) else Stored(self._file, *place)
                return Image(digest, tuple(size), source, origin)
            case ["bytes", start, length]:
                return Stored(self._file, start, length).read_bytes()
            case ["list", items]:
                return list(map(self._restored, items))
            case ["dict", items]:
                return {key: self._restored(item) for key, item in items.items()}
            case [_, index]:
                return self.aside[index]

    def _place_of(self, image: Image) -> str | tuple[int, int]:
        """The path of an image's own file, or its place in the temporary one."""
        if isinstance(image.source, Path):
            return os.fspath(image.source)
        if image.digest not in self._places:
            if len(self._places) == _REMEMBERED_IMAGES:
                del self._places[next(iter(self._places))]
            self._places[image.digest] = self._file.append(image.read_bytes())
        return self._places[image.digest]

    @cached_property
    def _file(self) -> ByteFile:
        return ByteFile()


def _json(value: Any) -> bytes:
    return json.dumps(value, ensure_ascii=False).encode("utf-8", "surrogatepass")


def _parsed(blob: bytes) -> Any:
    return json.loads(blob.decode("utf-8", "surrogatepass"))


def pack_tokens(lists: Sequence[Sequence[int]], has_images: bool = False) -> bytes:
    """Lists of integers, followed by the bytes of JSON that says which image stands where, if any does."""
    packed = array("i", [len(lists), *map(len, lists)])
    for numbers in lists:
        packed.extend(numbers)
    if has_images:
        spans = [[(image.digest, span.start, span.stop) for image, span in image_spans(numbers)] for numbers in lists]
        packed.extend(json.dumps(spans).encode())
    return packed.tobytes()


def unpack_tokens(blob: bytes, images: Callable[[], Iterable[Image]]) -> list[list[int]]:
    """`images` gives those of the row that was encoded."""
    numbers = iter(array("i", blob))
    lists = [list(islice(numbers, size)) for size in list(islice(numbers, next(numbers)))]
    if spans := bytes(numbers):
        by_digest = {image.digest: image for image in images()}
        for tokens, of_list in zip(lists, json.loads(spans), strict=True):
            for digest, start, stop in of_list:
                places = [place for place in range(start, stop) if tokens[place] == tokens[start]]
                for index, place in enumerate(places):
                    tokens[place] = ImageToken(tokens[place], by_digest[digest], index)
    return lists
