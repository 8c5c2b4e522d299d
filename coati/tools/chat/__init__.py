"""`coati chat` reads messages from the terminal or a pipe, and shows replies on stdout. All else goes to stderr."""

import io
import logging
import os
import re
import shutil
import sys
import textwrap
import unicodedata
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from itertools import zip_longest

from coati.config import ChatConfig
from coati.data.conversation import common_start
from coati.distributed.terminal import harmless, print_result
from coati.distributed.world import World
from coati.runs.console import console
from coati.tools.chat.dialogue import Dialogue, Exchange, Unsaid

log = logging.getLogger(__name__)

HELP = "/new starts afresh, /retry draws again, /image FILE adds an image, /quit ends; \\ continues a line."
_GAP = " | "  # between two columns


def talk(config: ChatConfig) -> None:
    if os.environ.get("RANK", "0") != "0":
        return
    with console(World.alone()), ExitStack() as resources:
        dialogue = Dialogue(config, resources)
        if config.input is None:
            _converse(dialogue)
        elif config.compare:
            _say(dialogue, config.input)
        else:  # for scripts: the reply as it is
            exchange = dialogue.say(config.input)
            print_result(exchange.replies[0])
            exchange.warn_if_cut_off()
            for score in exchange.scores:
                log.info("Reward: %.3f", score)


def _converse(dialogue: Dialogue) -> None:
    if at_terminal := sys.stdin.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401  (gives `input` editing and history)
        log.info(HELP)
    for message in _messages(at_terminal):
        command = message.strip()
        if command in ("/quit", "/exit"):
            break
        try:
            if command == "/new":
                dialogue.start_afresh()
            elif command.startswith("/image "):
                dialogue.attach(command.removeprefix("/image ").strip())
            elif command == "/retry" and dialogue.exchanges:
                _say(dialogue, dialogue.take_back())
            elif re.fullmatch(r"/[a-z]+", command):
                log.info("There is no reply to draw again." if command == "/retry" else HELP)
            elif command:
                _say(dialogue, message)
        except Unsaid as error:
            if not at_terminal:
                raise
            log.warning("%s", error)
        except KeyboardInterrupt:
            if not at_terminal:
                raise
            log.info("Stopped. That message and its reply are forgotten.")


def _messages(at_terminal: bool) -> Iterator[str]:
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="replace")  # a stray byte would crash the tokenizer
    lines: list[str] = []
    while True:
        try:
            line = input(("... " if lines else ">>> ") * at_terminal).removesuffix("\r")
        except EOFError:
            print(end="\n" * at_terminal)
            yield "\n".join(lines)
            return
        lines.append(line.removesuffix("\\"))
        if not line.endswith("\\"):
            yield "\n".join(lines)
            lines = []


def _say(dialogue: Dialogue, message: str) -> None:
    config = dialogue.config
    view = Columns([str(config.model_path or config.pretrain), str(config.compare)]) if config.compare else Stream()
    try:
        exchange = dialogue.say(message, view.show)
    except KeyboardInterrupt:
        view.finish(Exchange(message, view.replies, []))
        raise
    view.finish(exchange)
    exchange.warn_if_cut_off()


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
