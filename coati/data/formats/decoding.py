"""Turn a file into blocks of bytes, those into blocks of text, and those into lines. No file is ever held whole."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

from coati.data import limits
from coati.data.record import Broken, RawRows
from coati.errors import UserError, brief

BLOCK = 1 << 16
CURE = "Save the file as UTF-8, or set --encoding"
UNDECODED = Broken(
    "this has bytes that are no text in the file's encoding, which is UTF-8 unless a byte-order mark or a setting "
    f"names another. {CURE}, such as --encoding cp1252 for the CSV that Excel saves in Western countries."
)

_FENCE_ROOM = 100  # characters at the end of a file, for a closing fence and the empty lines after it
_MARKS = {  # UTF-32 comes first, because its little-endian mark begins with that of UTF-16
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
_BAD_BYTE = "\udcff"  # no decoder gives a lone surrogate
codecs.register_error("coati.mark", lambda error: (_BAD_BYTE, error.end))


def bytes_of(path: Path, label: str) -> Iterator[bytes]:
    """Yield a file's bytes in blocks, unpacked if the file is gzipped."""
    try:
        with open(path, "rb") as file:
            stream = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
            while block := stream.read(BLOCK):
                yield block
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"{label} cannot be read: {brief(error)}. Check that the file is whole and readable.") from None


def text_of(blocks: Iterator[bytes], label: str, encoding: str | None) -> Iterator[str]:
    """Decode the blocks, and make every line end a newline. A bad byte leaves a mark that `is_undecoded` finds."""
    line_ends, line, blank = io.IncrementalNewlineDecoder(None, translate=True), 1, 0
    try:
        texts = _decoded(blocks, encoding)
        for text in chain([next(texts).removeprefix("\ufeff")], texts):
            text = line_ends.decode(text)
            blank = blank + len(text) if text.isspace() else 0
            if blank > limits.ROW_CHARACTERS:
                raise limits.TooLarge.at(f"{label}, line {line}")
            line += text.count("\n")
            yield text
    except UnicodeError as error:
        raise UserError(f"{label} is not {encoding} text: {brief(error)}. Check --encoding.") from None


def is_undecoded(text: str) -> bool:
    return _BAD_BYTE in text


def _decoded(blocks: Iterator[bytes], encoding: str | None) -> Iterator[str]:
    """Decode by the byte-order mark if there is one, because a run has only one --encoding for all its files."""
    start = next(blocks, b"")
    marked = (name for mark, name in _MARKS.items() if start.startswith(mark))
    decoder = codecs.getincrementaldecoder(next(marked, encoding or "utf-8"))("coati.mark")
    for block in chain([start], blocks, [b""]):
        yield decoder.decode(block, final=not block)


def unfenced(blocks: Iterator[str]) -> Iterator[str]:
    """Remove a Markdown fence around the whole text, as a chat model writes it. Lines keep their numbers."""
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
