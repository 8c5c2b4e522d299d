"""Two ways to show replies on the screen while they grow."""

import os
import shutil
import sys
import textwrap
import unicodedata
from itertools import zip_longest

from coati.data.conversation import common_start
from coati.distributed.terminal import harmless
from coati.tools.chat.dialogue import Exchange

_GAP = " | "


class Stream:
    """A view of one reply. It only appends, so it streams into a pipe too."""

    def __init__(self) -> None:
        self.replies = [""]

    def show(self, number: int, reply: str) -> None:
        if reply.startswith(shown := self.replies[number]):
            _write(harmless(reply.removeprefix(shown)))
            self.replies[number] = reply

    def finish(self, exchange: Exchange) -> None:
        [reply] = exchange.replies
        rest = reply[common_start(self.replies[0], reply) :]
        _write("\n".join([harmless(rest), *map(_scored, exchange.scores), ""]))


class Columns:
    """A view of two replies side by side. A terminal sees them grow, and a pipe gets them once."""

    def __init__(self, titles: list[str]) -> None:
        self.titles, self.replies = titles, [""] * len(titles)
        self.is_live = sys.stdout.isatty() and os.environ.get("TERM") != "dumb"

    def show(self, number: int, reply: str) -> None:
        self.replies[number] = reply
        if self.is_live:
            most = max(1, shutil.get_terminal_size().lines - 1)  # the cursor cannot go back to what has scrolled away
            rows = self._rows([])[-most:]
            # The cursor waits at the top, so that the next drawing, or a warning, takes this one's place.
            self._draw(rows, then=f"\x1b[{len(rows)}A")

    def finish(self, exchange: Exchange) -> None:
        self.replies = exchange.replies
        self._draw(self._rows(exchange.scores), then="\n")

    def _draw(self, rows: list[str], then: str) -> None:
        _write("\r\x1b[J" * self.is_live + "".join(f"{row}\n" for row in rows) + then)

    def _rows(self, scores: list[float]) -> list[str]:
        width = max(8, (shutil.get_terminal_size().columns - len(_GAP)) // 2)
        rows = []
        for cells in (self.titles, ["-" * (width - 1)] * 2, self.replies, map(_scored, scores)):
            for lines in zip_longest(*(_wrapped(cell, width) for cell in cells), fillvalue=""):
                rows.append(_GAP.join(line + " " * (width - _width(line)) for line in lines).rstrip())
        return rows


def _wrapped(text: str, width: int) -> list[str]:
    # textwrap counts characters, so a wide one gets a filler. A break between the two costs the spare column.
    filled = "".join(character + "\0" * (_width(character) == 2) for character in harmless(text))
    lines = (line for paragraph in filled.splitlines() for line in textwrap.wrap(paragraph, width - 1) or [""])
    return [line.replace("\0", "") for line in lines]


def _width(text: str) -> int:
    return sum(0 if unicodedata.combining(c) else 2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in text)


def _scored(score: float) -> str:
    return f"[reward {score:.3f}]"


def _write(text: str) -> None:
    print(text, end="", flush=True)
