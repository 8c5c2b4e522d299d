"""A file -> blocks of bytes -> blocks of text."""

import codecs
import gzip
import io
import logging
import math
import re
import zlib
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from coati.data import limits
from coati.data.record import Broken
from coati.errors import UserError, brief

log = logging.getLogger(__name__)

BLOCK = 1 << 16
CURE = "Save the file as UTF-8, or set --encoding"
UNDECODED = Broken(f"this has bytes that are no text in the file's encoding. {CURE}.")

_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
_SAMPLE = 1 << 16
# Ends before a byte that starts a character in all of those encodings.
_WHOLE_CHARACTERS = re.compile(rb"(?s)(?:....)*(?=[^\x80-\xbf\xdc-\xdf][^\xdc-\xdf])|")

_BAD_BYTE = "\udcff"  # no decoder gives a lone surrogate
codecs.register_error("coati.mark", lambda error: (_BAD_BYTE, error.end))


def bytes_of(path: Path, label: str) -> Iterator[bytes]:
    """Unpacked, if the file is gzipped."""
    try:
        with open(path, "rb") as file:
            stream = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
            while block := stream.read(BLOCK):
                yield block
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"{label} cannot be read: {brief(error)}. Check that the file is whole and readable.") from None


def text_of(blocks: Iterator[bytes], label: str, encoding: str | None) -> Iterator[str]:
    """Every line end is a newline. A bad byte leaves a mark, for `is_undecoded` to find in its row."""
    line_ends, line, blank = io.IncrementalNewlineDecoder(None, translate=True), 1, 0
    try:
        texts = _decoded(blocks, label, encoding)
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


def _decoded(blocks: Iterator[bytes], label: str, encoding: str | None) -> Iterator[str]:
    start = next(blocks, b"")
    if encoding is None:
        while start and start.isascii():  # which says nothing about the encoding yet
            yield start.decode()
            start = next(blocks, b"")
        while len(start) <= _SAMPLE and (more := next(blocks, b"")):
            start += more
        encoding = _detected(start, label) if start else "ascii"
    decoder = codecs.getincrementaldecoder(encoding)("coati.mark")
    for block in chain([start], blocks, [b""]):
        yield decoder.decode(block, final=not block)


def _detected(sample: bytes, label: str) -> str:
    from charset_normalizer import from_bytes

    if len(sample) > _SAMPLE and (whole := _WHOLE_CHARACTERS.match(sample)):
        sample = whole[0]
    # What decodes counts, not how usual it looks: by looks, French is refused and odd UTF-8 passes as Windows-1252.
    matches = from_bytes(sample, cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False)
    if not matches:
        raise UserError(f"{label} is not UTF-8, UTF-16, UTF-32 or Windows-1252 text. {CURE}.")
    encoding = min((name for match in matches for name in match.could_be_from_charset), key=_ENCODINGS.index)
    if encoding == "cp1252":
        cure = "If its letters come out wrong, set --encoding (to utf-8, if it is only damaged)"
        log.warning("%s is not UTF-8, so it is read as Windows-1252. %s.", label, cure)
    return encoding
