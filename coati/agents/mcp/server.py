"""Keep a connection to one MCP server, and call its tools."""

import asyncio
import logging
import math
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import anyio
from mcp import Client, types

from coati.agents.mcp.content import schema_of, value_of
from coati.agents.mcp.transports import Command, Url, transport_for
from coati.config.agents import TimedTool
from coati.config.secrets import without_secrets
from coati.errors import TrainingError, UserError, brief
from coati.rewards.waiting import Fault, call, finished, in_event_loop

log = logging.getLogger(__name__)
log.setLevel(logging.WARNING)  # on every rank, because each has a connection of its own
logging.getLogger("mcp").addHandler(logging.NullHandler())  # it would print a traceback for each stray line

# A longer --tool_timeout takes the place of these two.
START_SECONDS = 60.0  # to start and to list its tools
ANSWER_SECONDS = 5.0  # to show that it still answers
MOST_PAGES = 1000  # in the list of tools


class McpServer:
    """An MCP server's tools, as functions with their schemas. All calls share one connection.

    A call that gets no result casts doubt on the server. If the server then no longer answers, it is started again.
    """

    def __init__(self, address: str, timeout: float, resources: ExitStack) -> None:
        """Start the server, or connect to it. It is closed with `resources`."""
        self.transport, self.timeout = transport_for(address), timeout
        self.label = self.transport.label
        self._connection: _Connection | None = None
        self._client: asyncio.Task[Client] | None = None  # calls wait for this while the server is checked or started
        self._is_closed = False
        resources.callback(lambda: in_event_loop(self._close).result())
        try:
            finished(in_event_loop(self._connected))
        except _Unreachable as error:
            raise UserError(str(error)) from None
        assert self._connection is not None
        tools = self._connection.tools
        if not tools:
            raise UserError(f"{self.label} has no tools. Leave it out.")
        self.schemas: list[dict[str, Any]] = list(map(schema_of, tools))
        self.functions: dict[str, TimedTool] = {tool.name: partial(self._call, tool.name) for tool in tools}

    def require_answering(self) -> None:
        """Stop the run if the server is lost for good, so that the policy does not train on nothing but errors."""
        try:
            finished(in_event_loop(self._connected))
        except _Unreachable as error:
            raise TrainingError(str(error)) from None

    def _call(self, name: str, arguments: Mapping[str, Any]) -> Any:
        """The call's time starts once the server is ready, so that it does not pay for an earlier call's failure."""
        try:
            client = call(self._connected, timeout=None)
        except Fault:
            raise Fault("The tool's server cannot be reached.") from None
        try:
            result = call(lambda: client.call_tool(name, dict(arguments)), self.timeout)
        except Fault:
            in_event_loop(partial(self._doubt, client))  # the loop keeps its order, so whatever comes next waits
            raise
        return value_of(result)

    async def _doubt(self, client: Client) -> None:
        """Have the server checked, unless it is being checked already or `client` has been replaced."""
        if self._is_closed or not self._client or not self._client.done() or self._client.exception():
            return
        if self._client.result() is client:
            self._client = asyncio.create_task(self._checked(client))

    async def _connected(self) -> Client:
        if self._is_closed:
            raise _Unreachable(f"{self.label} has been closed.")
        if self._client is None or (self._client.done() and self._client.exception()):
            self._client = asyncio.create_task(self._connect())
        return await asyncio.shield(self._client)

    async def _checked(self, client: Client) -> Client:
        try:
            await asyncio.wait_for(client.list_tools(cache_mode="bypass"), max(self.timeout, ANSWER_SECONDS))
            return client
        except Exception as error:
            problem = "hangs" if isinstance(error, asyncio.TimeoutError) else "is gone"
            log.warning("%s %s, so coati connects to it anew.%s", self.label, problem, self.transport.clue())
        return await self._connect()

    async def _connect(self) -> Client:
        if self._connection:
            await self._connection.close()
        self._connection = _Connection(self.transport, max(self.timeout, START_SECONDS))
        return await self._connection.client

    async def _close(self) -> None:
        self._is_closed = True
        if self._client:
            self._client.cancel()
            await asyncio.gather(self._client, return_exceptions=True)
        if self._connection:
            await self._connection.close()


class _Unreachable(Exception):
    """No connection could be made. The message names the cause and the cure."""


class _Connection:
    """One session with a server. It lives in a task, because the task that opens a session must also close it."""

    def __init__(self, transport: Command | Url, start_seconds: float) -> None:
        self.transport, self.start_seconds = transport, start_seconds
        self.client: asyncio.Future[Client] = asyncio.get_running_loop().create_future()
        self.tools: list[types.Tool] = []
        self._has_warned = False
        self._scope = anyio.CancelScope(deadline=anyio.current_time() + start_seconds)
        self._task = asyncio.create_task(self._hold())

    async def close(self) -> None:
        self._scope.cancel()  # cancelling the task itself would cut the ending of the server's process short
        await asyncio.shield(self._task)

    async def _hold(self) -> None:
        problem = f"listed no tools within {self.start_seconds:g} s"
        cure = f"{self.transport.cure}, or raise --tool_timeout"
        try:
            with self._scope:
                # The policy reads a result as text, so it need not match the tool's output schema.
                client = Client(self.transport.open(), message_handler=self._hear, validate_tool_results=False)
                async with client:
                    self.tools = await _list_tools(client)
                    self._scope.deadline = math.inf
                    self.client.set_result(client)
                    await anyio.sleep_forever()
        except Exception as error:
            problem, cure = f"cannot be used: {without_secrets(brief(_first_cause(error)))}", self.transport.cure
        if not self.client.done():
            self.client.set_exception(_Unreachable(f"{self.transport.label} {problem}. {cure}.{self.transport.clue()}"))

    async def _hear(self, message: object) -> None:
        if isinstance(message, Exception) and not self._has_warned:
            self._has_warned = True
            warning = "%s sent something that is no MCP message, which is ignored. A server must not print to stdout."
            log.warning(warning, self.transport.label)


async def _list_tools(client: Client) -> list[types.Tool]:
    if client.server_capabilities.tools is None:
        return []
    tools, cursor = list[types.Tool](), None
    for _ in range(MOST_PAGES):
        page = await client.list_tools(cursor=cursor)
        tools += page.tools
        if not (cursor := page.next_cursor):
            return tools
    raise ValueError(f"its list of tools does not end after {MOST_PAGES} pages")


def _first_cause(error: BaseException) -> BaseException:
    """The error inside the exception groups in which the package's tasks wrap it."""
    while inner := getattr(error, "exceptions", None):
        error = inner[0]
    return error
