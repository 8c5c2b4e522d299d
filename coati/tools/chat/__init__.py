"""`coati chat`: messages from the terminal or a pipe, and replies on stdout. All else goes to stderr."""

import io
import logging
import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress

from coati.config import ChatConfig
from coati.distributed.terminal import print_result
from coati.distributed.world import World
from coati.runs.console import console
from coati.tools.chat.dialogue import Dialogue, Exchange, TooLong
from coati.tools.chat.views import Columns, Stream

__all__ = ["talk"]

log = logging.getLogger(__name__)

HELP = "/new starts afresh, /retry draws again, /quit ends; \\ continues a line."


def talk(config: ChatConfig) -> None:
    if os.environ.get("RANK", "0") != "0":
        return
    with console(World.alone()):
        dialogue = Dialogue(config)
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
                dialogue.exchanges.clear()
            elif command == "/retry" and dialogue.exchanges:
                _say(dialogue, dialogue.exchanges.pop().message)
            elif re.fullmatch(r"/[a-z]+", command):
                log.info("There is no reply to draw again." if command == "/retry" else HELP)
            elif command:
                _say(dialogue, message)
        except TooLong as error:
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
