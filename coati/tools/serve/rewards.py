"""A reward model behind HTTP."""

import asyncio
import logging
import socket

from coati.assembly.builders import model_reward, reading_limit
from coati.config.inference import ServeConfig
from coati.data import Conversation
from coati.distributed.world import World
from coati.endpoint.server import address_of, is_loopback, serve_application, web
from coati.errors import UserError, brief
from coati.recipes.builders import open_reward_model, start_strategy
from coati.rewards import remote
from coati.rewards.waiting import JobThread

log = logging.getLogger(__name__)


class RewardServer:
    """Answers requests for rewards on a socket. The model scores one request at a time."""

    def __init__(self, config: ServeConfig, listener: socket.socket) -> None:
        assert config.rm_path is not None
        if not is_loopback(address := listener.getsockname()[0]):
            log.warning("The server has no password and no encryption: anyone who can reach %s may use it.", address)
        strategy = start_strategy(config, World.alone())
        source = open_reward_model(config, config.rm_path, base=config.rm_pretrain)
        limit = reading_limit(config.rm_path, source, config.max_len, "--max_len")
        self.reward, self.model_thread = model_reward(strategy, source, config.rm_label, limit), JobThread()
        self.listener, self.url = listener, address_of(listener) + remote.PATH
        self.application = web.Application(client_max_size=max(1, int(config.max_request_mb * 10**6)))
        self.application.router.add_post(remote.PATH, self._answer)

    def run(self) -> None:
        asyncio.run(self.serve_forever())

    async def serve_forever(self) -> None:
        await serve_application(self.application, self.listener, until=asyncio.Event())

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
