"""A reward model behind HTTP."""

import ipaddress
import json
import logging
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from typing import Any

from coati.config.serving import ServeConfig
from coati.data import Conversation
from coati.distributed.terminal import print_result
from coati.distributed.world import World
from coati.errors import UserError, brief
from coati.recipes.builders import open_reward_model, start_strategy
from coati.rewards import ModelReward, protocol
from coati.runs.console import console
from coati.trainer.builders import model_reward, reading_limit

log = logging.getLogger(__name__)


def serve(config: ServeConfig) -> None:
    """Print the URL once the model is ready, and answer until interrupted."""
    with console(World.alone()), open_server(config) as server:
        print_result(server.url)
        server.serve_forever()


@contextmanager
def open_server(config: ServeConfig) -> Iterator["RewardServer"]:
    with RewardServer(config) as server:  # first, so that a port that is taken shows before the weights load
        strategy = start_strategy(config, World.alone())
        source = open_reward_model(config, config.rm_path, base=config.rm_pretrain)
        limit = reading_limit(config.rm_path, source, config.max_len, "--max_len")
        server.reward = model_reward(strategy, source, config.rm_label, limit)
        yield server


class RewardServer(ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True
    request_queue_size = 128  # all ranks ask at the same moment
    reward: ModelReward

    def __init__(self, config: ServeConfig) -> None:
        self.address_family = socket.AF_INET6 if ":" in config.host else socket.AF_INET
        try:
            super().__init__((config.host, config.port), _Handler)
        except (OSError, TypeError) as error:  # the latter for a host that cannot be encoded
            place = f"--host {config.host} --port {config.port}"
            raise UserError(f"Cannot listen on {place}: {brief(error)}. Choose another address or port.") from None
        host, port = self.socket.getsockname()[:2]
        if not ipaddress.ip_address(host).is_loopback:
            log.warning("The server has no password and no encryption: anyone who can reach %s may use it.", host)
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{port}{protocol.PATH}"
        self.most_bytes = int(config.max_request_mb * 10**6)
        self.model_lock = threading.Lock()

    def score(self, conversations: list[Conversation]) -> list[float]:
        with self.model_lock:
            return self.reward.score(conversations, self._encode)

    def _encode(self, conversation: Conversation) -> list[int]:
        """A query that went through a chat template is closed already, even if a newline follows."""
        codec, text = self.reward.codec, conversation.turns[-1].content
        tokens, closing = codec.whole(conversation), codec.tokenizer.decode(codec.closing)
        if closing and conversation.is_bare_text and text != text.rstrip() and text.rstrip().endswith(closing):
            return tokens[: -len(codec.closing)]
        return tokens


class _Handler(BaseHTTPRequestHandler):
    server: RewardServer
    timeout = 60  # seconds that a client may stay silent

    def do_POST(self) -> None:
        with suppress(ConnectionError):  # the client gave up
            self._answer()

    def _answer(self) -> None:
        length = self.headers.get("Content-Length", "")
        if not (length.isdecimal() and len(length) < 20):
            return self._refuse(HTTPStatus.LENGTH_REQUIRED, "it has no Content-Length")
        if (size := int(length)) > self.server.most_bytes:
            self._refuse(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, f"{size} bytes are more than --max_request_mb allows")
            return self._discard(size)
        body = self.rfile.read(size)
        if self.path.partition("?")[0] != protocol.PATH:
            return self._refuse(HTTPStatus.NOT_FOUND, f"the only path is {protocol.PATH}")
        try:
            rewards = self.server.score(protocol.read_request(body))
        except (protocol.Malformed, UserError) as error:
            return self._refuse(HTTPStatus.BAD_REQUEST, brief(error))
        except Exception as error:  # out of memory, say: the next request may be fine
            return self._refuse(HTTPStatus.INTERNAL_SERVER_ERROR, f"{type(error).__name__} ({brief(error)})")
        return self._send(HTTPStatus.OK, protocol.write_reply(rewards))

    def _discard(self, size: int) -> None:
        """A client reads the refusal only once it has sent everything."""
        while size > 0 and (piece := self.rfile.read(min(size, 2**16))):
            size -= len(piece)

    def _refuse(self, status: HTTPStatus, reason: str) -> None:
        log.warning("A request from %s failed: %s.", self.client_address[0], reason)
        self._send(status, {"error": reason})

    def _send(self, status: HTTPStatus, reply: dict[str, Any]) -> None:
        body = json.dumps(reply).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        """A request's first line may hold a secret."""
