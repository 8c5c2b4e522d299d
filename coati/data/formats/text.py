"""Bytes -> blocks of text -> lines."""

import codecs
import gzip
import io
import json
import logging
import re
import zlib
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

from coati.data import limits
from coati.data.record import Broken, RawRows
from coati.errors import UserError, brief

log = logging.getLogger(__name__)

BLOCK = 1 << 16
UNDECODED = Broken("this is not UTF-8 text. Save the file as UTF-8.")

_FENCE_ROOM = 100  # for the closing fence and the empty lines after it
_ESCAPED_BYTE = re.compile("[\udc80-\udcff]")
# Never in Windows-1252: its unused bytes, UTF-8's accents, quotes and emoji, and a word in another script.
_NOT_WESTERN = re.compile(rb"[\x81\x8d\x8f\x90\x9d]|[\xc2-\xc5][\x80-\xbf]|\xe2\x80|\xf0\x9f|[\x80-\xff]{5}")


def blocks_of(path: Path, label: str) -> Iterator[str]:
    """Every line end is a newline. Bytes that are not UTF-8 stay in, for `is_undecoded` to find in their row."""
    line_ends, line, blank = io.IncrementalNewlineDecoder(None, translate=True), 1, 0
    try:
        for text in _decoded(_unpacked(path), label):
            text = line_ends.decode(text)
            blank = blank + len(text) if text.isspace() else 0
            if blank > limits.ROW_CHARACTERS:
                raise limits.TooLarge.at(f"{label}, line {line}")
            line += text.count("\n")
            yield text
    except UnicodeError:
        problem = "the text is damaged, or changes its encoding"
        raise UserError(f"{label}, line {line} or soon after: {problem}. Save the file as UTF-8.") from None
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"{label} cannot be read: {brief(error)}. Check that the file is whole and readable.") from None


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


def is_undecoded(text: str) -> bool:
    return not text.isascii() and _ESCAPED_BYTE.search(text) is not None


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


def _unpacked(path: Path) -> Iterator[bytes]:
    with open(path, "rb") as file:
        stream = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
        while block := stream.read(BLOCK):
            yield block


def _decoded(blocks: Iterator[bytes], label: str) -> Iterator[str]:
    """The first bytes tell UTF-16 from UTF-8, and the first that are not ASCII tell that from Windows-1252."""
    head = next(blocks, b"")
    encoding = json.detect_encoding(head)
    decoder = codecs.getincrementaldecoder(encoding)("surrogateescape" if "8" in encoding else "strict")
    is_open, is_western = encoding == "utf-8", False
    for block in chain([head], blocks, [b""]):
        text = decoder.decode(block, final=not block)
        if is_open and not text.isascii():
            is_open, is_western = False, is_undecoded(text) and not _NOT_WESTERN.search(block)
            if is_western:
                log.warning("%s is not UTF-8, so it is read as Windows-1252. Check its accents.", label)
        if is_western:
            raw = text.encode("utf-8", "surrogateescape")
            if _NOT_WESTERN.search(raw):
                raise UnicodeError
            text = raw.decode("cp1252")
        yield text
