"""The HTTP server. It has a thread of its own, and hands each call to the decoder's thread through a queue."""

import asyncio
import hashlib
import ipaddress
import json
import logging
import resource
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any

from coati.endpoint.calls import Completion, Delta, Event, Refusal
from coati.endpoint.chat_completions import Answer, error_body, read_call
from coati.endpoint.session import Job, Session
from coati.errors import UserError
from coati.rewards.waiting import in_thread

try:
    from aiohttp import web
except ImportError:
    cure = 'Install it, in coati\'s folder, with: pip install ".[serve]"'
    raise UserError(f"coati serve, --agent and --agent_command need aiohttp. {cure}") from None

_muted = logging.Logger("aiohttp", logging.CRITICAL)  # aiohttp quotes a bad request, which may hold a secret

BACKLOG = 4096  # all of an episode's agents connect at once


def address_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://{f'[{host}]' if ':' in host else host}:{port}"


def is_loopback(host: str | None) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host or "").is_loopback
    return host == "localhost"


async def serve_application(application: web.Application, listener: socket.socket, until: asyncio.Event) -> None:
    """A handler is cancelled when its client hangs up."""
    options: dict[str, Any] = {"access_log": None, "logger": _muted, "auto_decompress": False}
    runner = web.AppRunner(application, handler_cancellation=True, shutdown_timeout=1, **options)
    await runner.setup()
    try:
        await web.SockSite(runner, listener, backlog=BACKLOG).start()
        await until.wait()
    finally:
        await runner.cleanup()


class Endpoint:
    """An OpenAI-compatible server, in which each key stands for a session."""

    def __init__(self, listener: socket.socket, model: str, max_request_mb: float) -> None:
        self.base_url, self.model, self.max_request_mb = f"{address_of(listener)}/v1", model, max_request_mb
        self.keyless: Session | None = None  # if there is one, it takes the calls of every key
        self.is_closed = False
        self._sessions: dict[bytes, Session] = {}
        self._inbox: SimpleQueue[Job | None] = SimpleQueue()
        application = web.Application(client_max_size=max(1, int(max_request_mb * 10**6)))
        application.middlewares.append(web.middleware(lambda request, handler: self._guarded(request, handler)))
        application.router.add_post("/v1/chat/completions", self._complete)
        application.router.add_get("/v1/models", self._models)
        application.router.add_get("/v1/models/{name:.+}", self._model)
        _allow_many_connections()
        # Not the loop that users' coroutines share, because one of those may block it with a call to this server.
        self._loop, self._closing = asyncio.new_event_loop(), asyncio.Event()
        serving = serve_application(application, listener, self._closing)
        self._serving = in_thread(lambda: self._loop.run_until_complete(serving))

    def open(self, key: str, session: Session) -> None:
        self._sessions[_digest(key)] = session

    def revoke(self, key: str) -> None:
        """End a key, and wake the thread that waits for calls. Any thread may do this."""
        self._sessions.pop(_digest(key), None)
        self._inbox.put(None)

    def arrivals(self, timeout: float = 0) -> list[Job]:
        """The calls that have come since the last look. It waits up to `timeout` seconds for the first."""
        arrived = []
        with suppress(Empty):
            arrived.append(self._inbox.get(timeout=max(0, timeout)))
            while True:
                arrived.append(self._inbox.get_nowait())
        return [job for job in arrived if job]

    def close(self) -> None:
        self.is_closed = True
        self._loop.call_soon_threadsafe(self._closing.set)
        self._serving.result()
        self._loop.close()

    async def _guarded(
        self, request: web.Request, handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
    ) -> web.StreamResponse:
        try:
            self._session_of(request)
            return await handler(request)
        except Refusal as error:
            refusal = error
        except web.HTTPRequestEntityTooLarge:
            refusal = Refusal(f"The request is larger than {self.max_request_mb:g} MB.", status=413)
        except web.HTTPException as error:
            refusal = Refusal("Only POST /v1/chat/completions and GET /v1/models are served.", status=error.status)
        return web.json_response(error_body(refusal), status=refusal.status)

    def _session_of(self, request: web.Request) -> Session:
        if self.keyless:
            # A web page can make its visitor's browser call a port on loopback, and the browser then names the page.
            if "Origin" in request.headers or not is_loopback(request.url.host):
                raise Refusal("Without a key, only programs on this host are served. Set --api_key.", status=403)
            return self.keyless
        key = request.headers.get("Authorization", "").removeprefix("Bearer ")
        if (session := self._sessions.get(_digest(key))) is None:
            raise Refusal.of_key()
        return session

    async def _complete(self, request: web.Request) -> web.StreamResponse:
        body = _parsed(await request.read())
        call, events = read_call(body), asyncio.Queue[Event]()
        answer = Answer(body, self.model)

        def send(event: Event) -> None:
            with suppress(RuntimeError):  # the server has been closed
                self._loop.call_soon_threadsafe(events.put_nowait, event)

        self._inbox.put(job := Job(self._session_of(request), call, send))
        try:
            if isinstance(event := await events.get(), Refusal):
                raise event
            if isinstance(event, Completion):
                return web.json_response(answer.whole(event))
            response = web.StreamResponse(headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"})
            await response.prepare(request)
            await response.write(answer.streamed(event))
            while isinstance(event, Delta):
                await response.write(answer.streamed(event := await events.get()))
            return response
        finally:
            job.is_cancelled = True  # which changes nothing once it has been answered

    async def _models(self, request: web.Request) -> web.Response:
        return web.json_response({"object": "list", "data": [_model_entry(self.model)]})

    async def _model(self, request: web.Request) -> web.Response:
        return web.json_response(_model_entry(request.match_info["name"]))


def _model_entry(name: str) -> dict[str, Any]:
    return {"id": name, "object": "model", "created": 0, "owned_by": "coati"}


def _parsed(data: bytes) -> Any:
    try:
        body = json.loads(data)
        json.dumps(body, ensure_ascii=False).encode()  # a tokenizer refuses half of a surrogate pair
    except (ValueError, RecursionError):
        raise Refusal("The request must be JSON, with valid Unicode and without deep nesting.") from None
    return body


def _digest(key: str) -> bytes:
    """Keys are looked up by their hash, so that the time that this takes tells nothing of them."""
    return hashlib.sha256(key.encode(errors="replace")).digest()


def _allow_many_connections() -> None:
    """Each agent takes a few file descriptors, and the usual limit is 1024, or 256 on a Mac."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65536) if hard > 0 else 10240), hard))
