"""`coati serve`: a reward model behind HTTP."""

import asyncio
import ipaddress
import logging
import socket
from collections.abc import Iterator
from contextlib import contextmanager

from coati.assembly.builders import model_reward, reading_limit
from coati.config.inference import ServeConfig
from coati.data import Conversation
from coati.distributed.terminal import print_result
from coati.distributed.world import World
from coati.errors import UserError, brief
from coati.recipes.builders import open_reward_model, start_strategy
from coati.rewards import ModelReward, remote
from coati.rewards.waiting import JobThread
from coati.runs.console import console

try:
    from aiohttp import web
except ImportError:
    raise UserError('coati serve needs aiohttp. Install it, in coati\'s folder, with: pip install ".[serve]"') from None

log = logging.getLogger(__name__)
_muted = logging.Logger("aiohttp", logging.CRITICAL)  # aiohttp quotes a bad request, whose URL may hold a secret


def serve(config: ServeConfig) -> None:
    """Print the URL once the model is ready, and answer until interrupted."""
    with console(World.alone()), open_server(config) as server:
        print_result(server.url)
        asyncio.run(server.serve_forever())


@contextmanager
def open_server(config: ServeConfig) -> Iterator["RewardServer"]:
    with _listen(config.host, config.port) as listener:  # first, so that a taken port shows before the weights load
        strategy = start_strategy(config, World.alone())
        source = open_reward_model(config, config.rm_path, base=config.rm_pretrain)
        limit = reading_limit(config.rm_path, source, config.max_len, "--max_len")
        yield RewardServer(listener, model_reward(strategy, source, config.rm_label, limit), config.max_request_mb)


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, dualstack_ipv6=host == "::")
    except (OSError, TypeError, ValueError) as error:  # a TypeError is for a host that cannot be encoded
        place = f"--host {host} --port {port}"
        raise UserError(f"Cannot listen on {place}: {brief(error)}. Choose another address or port.") from None
    if not ipaddress.ip_address(address := listener.getsockname()[0]).is_loopback:
        log.warning("The server has no password and no encryption: anyone who can reach %s may use it.", address)
    return listener


class RewardServer:
    """Answers requests for rewards on a socket. The model scores one request at a time."""

    def __init__(self, listener: socket.socket, reward: ModelReward, max_request_mb: float) -> None:
        self.listener, self.reward, self.model_thread = listener, reward, JobThread()
        host, port = listener.getsockname()[:2]
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{port}{remote.PATH}"
        self.application = web.Application(client_max_size=max(1, int(max_request_mb * 10**6)))
        self.application.router.add_post(remote.PATH, self._answer)

    async def serve_forever(self) -> None:
        runner = web.AppRunner(
            self.application, access_log=None, logger=_muted, auto_decompress=False, shutdown_timeout=1
        )
        await runner.setup()
        try:
            await web.SockSite(runner, self.listener).start()
            await asyncio.Event().wait()
        finally:
            await runner.cleanup()

    async def _answer(self, request: web.Request) -> web.Response:
        try:
            conversations = remote.read_request(await request.read())
            scoring = self.model_thread.submit(lambda: self.reward.score(conversations, self._encode))
            return web.json_response(remote.write_reply(await asyncio.wrap_future(scoring)))
        except web.HTTPRequestEntityTooLarge:
            status, reason = 413, "it is larger than --max_request_mb allows"
        except (remote.Malformed, UserError) as error:
            status, reason = 400, brief(error)
        except Exception as error:  # out of memory, say: the next request may be fine
            status, reason = 500, f"{type(error).__name__} ({brief(error)})"
        log.warning("A request from %s failed: %s.", request.remote, reason)
        return web.json_response({"error": reason}, status=status)

    def _encode(self, conversation: Conversation) -> list[int]:
        """Add no closing token to a query that a chat template has closed already, even if a newline follows."""
        codec, text = self.reward.codec, conversation.turns[-1].content
        tokens, closing = codec.whole(conversation), codec.tokenizer.decode(codec.closing)
        if closing and conversation.is_bare_text and text != text.rstrip() and text.rstrip().endswith(closing):
            return tokens[: -len(codec.closing)]
        return tokens
