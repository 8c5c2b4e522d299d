"""Rows <-> bytes, as JSON and as integers. Nothing is ever pickled."""

import json
from array import array
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any

from coati.data.conversation import Conversation, Pair, Prompt, Texts, Turn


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
                columns = {name: self.aside[v[1]] if v[1:] else v[0] for name, v in values.items()}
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
