"""Blocks of text -> lines."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain

from coati.data import limits
from coati.data.formats.decoding import UNDECODED, is_undecoded
from coati.data.record import RawRows

_FENCE_ROOM = 100  # for the closing fence and the empty lines after it


def unfenced(blocks: Iterator[str]) -> Iterator[str]:
    """Without a Markdown fence around the whole text, as a chat model writes it. Line numbers stay."""
    held, fences = re.subn(r"\A(\s*)```\w*(?=\n)", r"\1", next(blocks, ""))
    if not fences:
        yield from chain([held], blocks)
        return
    for block in blocks:
        held += block
        yield held[:-_FENCE_ROOM]
        held = held[-_FENCE_ROOM:]
    yield held.rstrip().removesuffix("\n```")


def lines_of(blocks: Iterable[str], label: str) -> Iterator[str]:
    # Not `splitlines`, which also cuts at characters that may stand inside a row.
    unfinished: list[str] = []
    size, line = 0, 1
    for block in chain(blocks, "\n"):
        first, *others = block.split("\n")
        unfinished.append(first)
        if (size := size + len(first)) > limits.ROW_CHARACTERS:
            raise limits.TooLarge.at(f"{label}, line {line}")
        if others:
            yield from ("".join(unfinished), *others[:-1])
            unfinished, size, line = others[-1:], len(others[-1]), line + len(others)


def text_rows(blocks: Iterable[str], label: str) -> RawRows:
    for number, line in enumerate(lines_of(blocks, label), 1):
        if text := line.lstrip("\ufeff").strip():
            yield f"{label}, line {number}", UNDECODED if is_undecoded(text) else text
