"""The two ways to reach an MCP server: a command that coati starts, and a URL."""

import os
import re
import shlex
import shutil
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any
from urllib.parse import SplitResult, unquote
from urllib.request import getproxies, proxy_bypass

import anyio
import httpx2
from mcp.client.stdio import StdioServerParameters, stdio_client
from mcp.client.streamable_http import streamable_http_client

from coati.config.secrets import from_environment, without_secrets
from coati.errors import UserError, brief
from coati.rewards.remote import basic_authorization, parse_url
from coati.rewards.waiting import in_thread

FLAG = "--mcp_server"
LONGEST_LINE = 300  # bytes that are quoted from a server's stderr
LARGEST_EVENT = 64 * 2**20  # bytes; the package's own limit is too small for a photograph
IDLE_SECONDS = 1.0  # an idle connection is closed before the server closes it, which could lose a call

# The package ends a server only when it is asked to. This script leaves a watcher in the server's process group, which
# kills the group once coati or the server has gone. It then becomes the server, whose words no shell interprets.
_WATCHED = """
( (while kill -0 $PPID && kill -0 $$; do sleep 1; done; kill -s KILL 0) </dev/null >/dev/null 2>&1 & )
exec "$@"
"""


class Command:
    """A server that runs as a child process, and speaks on its stdin and stdout."""

    cure = "Check that the command runs by itself"

    def __init__(self, text: str) -> None:
        """Leading words of the form NAME=VALUE are the server's variables, as in a shell."""
        try:
            self.words = shlex.split(text)
        except ValueError as error:
            raise UserError(f"{FLAG} cannot be split into words: {brief(error)}. Check its quotes.") from None
        self.variables: dict[str, str] = {}
        while self.words and (variable := re.fullmatch(r"(?s)([A-Za-z_]\w*)=(.*)", self.words[0])):
            self.variables[variable[1]] = from_environment(variable[2], f"{variable[1]} of {FLAG}")
            del self.words[0]
        if not self.words:
            raise UserError(f'{FLAG} names no program. Put the whole command in quotes, as in "python server.py".')
        self.label = f'{FLAG} "{without_secrets(shlex.join(self.words))}"'
        if not shutil.which(self.words[0], path=self.variables.get("PATH")):
            cure = 'Give a URL that begins with http, or a whole command in quotes, as in "python server.py"'
            raise UserError(f"{self.label} names no program that can be run. {cure}.")
        self._last_line = deque[str](maxlen=1)

    @asynccontextmanager
    async def open(self) -> AsyncIterator[Any]:
        """Start the server. Besides its own variables it gets only the package's short list, such as PATH and HOME."""
        arguments = ["-c", _WATCHED, "coati-mcp", *self.words]
        server = StdioServerParameters(command="/bin/sh", args=arguments, env=self.variables)
        self._last_line = deque(maxlen=1)
        reading, writing = os.pipe()
        reader = in_thread(partial(_follow, reading, self._last_line))
        try:
            with open(writing, "w") as stderr:
                async with stdio_client(server, stderr) as streams:
                    yield streams
        finally:
            with anyio.move_on_after(0.2, shield=True):  # its last line may say why it has ended
                while not reader.done():
                    await anyio.sleep(0.01)

    def clue(self) -> str:
        """What may explain a failure, as a sentence or an empty text."""
        return "".join(f" Its last line on stderr: {without_secrets(line)!r}." for line in list(self._last_line))


def _follow(pipe: int, last_line: deque[str]) -> None:
    """Read a server's stderr to its end. It is not shown, because many servers log every call."""
    with open(pipe, "rb") as stderr:
        for line in iter(partial(stderr.readline, 2**16), b""):
            if text := line.strip()[:LONGEST_LINE].decode(errors="replace"):
                last_line.append(text)


class Url:
    """A server that is running already, and speaks streamable HTTP."""

    cure = "Check that the server is running, and the URL's path, which is often /mcp"

    def __init__(self, text: str) -> None:
        self.url = parse_url(text, FLAG)
        self.origin = without_secrets(text)
        self.label = f"{FLAG} {self.origin}"
        self._statuses = deque[int](maxlen=1)

    @asynccontextmanager
    async def open(self) -> AsyncIterator[Any]:
        self._statuses.clear()
        async with (
            httpx2.AsyncClient(transport=_SecretPath(self.url, self._statuses), timeout=None) as http,
            streamable_http_client(
                self.origin, http_client=http, max_sse_event_size=LARGEST_EVENT, keep_open_on_network_error=True
            ) as streams,
        ):
            yield streams

    def clue(self) -> str:
        """What may explain a failure, as a sentence or an empty text."""
        status = max(self._statuses, default=200)
        if status in (401, 403):
            return f" It answered with status {status}. A bearer token is given as https://TOKEN@HOST/PATH."
        return f" It answered with status {status}." if status >= 300 else ""


class _SecretPath(httpx2.AsyncHTTPTransport):
    """Adds the URL's path and credentials as a request leaves. The client knows only the host, so logs no secret."""

    def __init__(self, url: SplitResult, statuses: deque[int]) -> None:
        proxy = getproxies().get("https") if url.scheme == "https" and not proxy_bypass(str(url.hostname)) else None
        super().__init__(proxy=proxy, limits=httpx2.Limits(max_connections=None, keepalive_expiry=IDLE_SECONDS))
        self.target = httpx2.URL(url._replace(netloc=url.netloc.rpartition("@")[2]).geturl())
        self.headers, self.statuses = _credentials(url), statuses

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        response = await self._send(request, self.target)
        if response.status_code in (307, 308):  # as from /mcp to /mcp/
            moved = self.target.join(response.headers.get("location", ""))
            if (moved.scheme, moved.netloc) == (self.target.scheme, self.target.netloc):
                await response.aclose()
                response = await self._send(request, moved)
        with suppress(KeyError):
            del response.headers["location"]  # the client would log it, or follow it
        self.statuses.append(response.status_code)
        return response

    async def _send(self, request: httpx2.Request, target: httpx2.URL) -> httpx2.Response:
        headers, body = request.headers.copy(), await request.aread()
        headers.update(self.headers)
        sent = httpx2.Request(request.method, target, headers=headers, content=body, extensions=request.extensions)
        return await super().handle_async_request(sent)


def _credentials(url: SplitResult) -> dict[str, str]:
    """The header for a URL's USER:PASSWORD@, or for its TOKEN@."""
    if url.username is None:
        return {}
    if url.password is not None:
        return {"Authorization": basic_authorization(url)}
    if not re.fullmatch("[!-~]+", token := unquote(url.username)):
        raise UserError(f"The token in the URL of {FLAG} is empty, or holds a character that no token has. Check it.")
    return {"Authorization": f"Bearer {token}"}


def transport_for(address: str) -> Command | Url:
    return Url(address) if re.match(r"\w+://", address) else Command(address)
