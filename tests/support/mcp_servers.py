"""MCP servers on the official package: `python mcp_servers.py bench`, `... paged SCHEMAS.json` and `... http PORT`."""

import asyncio
import base64
import json
import os
import socket
import subprocess
import sys
import time

import uvicorn
from mcp import types
from mcp.server import Server
from mcp.server.mcpserver import Image, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.server.stdio import stdio_server


def bench():
    """Tools as users write them, of which some misbehave."""
    server, arrived, cancelled = MCPServer("bench"), [], []

    @server.tool()
    def multiply(a: int, b: int) -> int:
        """Multiply."""
        return a * b

    @server.tool(name="files.get-name")
    def odd_names(self: str, name: str) -> str:
        return self + name

    @server.tool()
    async def meet(count: int) -> str:
        """Return once so many calls are running."""
        arrived.append(None)
        while len(arrived) < count:
            await asyncio.sleep(0.02)
        return "met"

    @server.tool()
    def show(path: str):
        return ["Look:", Image(path)]

    @server.tool()
    def refuse() -> str:
        raise ToolError("Not today.")

    @server.tool()
    async def dawdle() -> str:
        try:
            await asyncio.sleep(1000)
        finally:
            cancelled.append(None)

    @server.tool()
    async def freeze(note: str) -> str:
        """Start a child, write both process ids into a file, and block the whole server."""
        child = subprocess.Popen(["sleep", "1000"])
        with open(note, "w") as file:
            file.write(f"{os.getpid()} {child.pid}\n")
        time.sleep(1000)

    @server.tool()
    async def crash(remove: str = "") -> str:
        if remove:
            os.remove(remove)
        print("Out of cheese.", file=sys.stderr, flush=True)
        os._exit(1)

    @server.tool()
    def state() -> str:
        return json.dumps({"pid": os.getpid(), "argv": sys.argv, "cancelled": len(cancelled), "env": dict(os.environ)})

    return server


def paged(schemas):
    """`add` and `negate` with the schemas in this file, one on each page."""
    with open(schemas) as file:
        functions = json.load(file)

    async def list_tools(context, params):
        page = int(params.cursor or 0) if params else 0
        function = functions[page]
        tool = types.Tool(
            name=function["name"], description=function["description"], input_schema=function["parameters"]
        )
        return types.ListToolsResult(tools=[tool], next_cursor=str(page + 1) if page + 1 < len(functions) else None)

    async def call_tool(context, params):
        import tool_file

        try:
            value = getattr(tool_file, params.name)(**params.arguments)
            text, is_error = str(await value if asyncio.iscoroutine(value) else value), False
        except Exception as error:
            text, is_error = str(error), True
        return types.CallToolResult(content=[types.TextContent(text=text)], is_error=is_error)

    return Server("paged", on_list_tools=list_tools, on_call_tool=call_tool)


async def on_stdio(server):
    async with stdio_server() as streams:
        await server.run(*streams, server.create_initialization_options())


def on_port(port):
    """The bench under a secret path with a slash at its end, for those who show a token or a password."""
    app = bench().streamable_http_app(streamable_http_path="/hidden-path/")
    known = [b"Bearer hidden-token", b"Basic " + base64.b64encode(b"me:hidden/password")]

    async def guarded(scope, receive, send):
        if scope["type"] != "http" or dict(scope["headers"]).get(b"authorization") in known:
            return await app(scope, receive, send)
        await send({"type": "http.response.start", "status": 401})
        await send({"type": "http.response.body"})

    listener = socket.create_server(("127.0.0.1", int(port)), backlog=512)
    print(listener.getsockname()[1], flush=True)
    uvicorn.Server(uvicorn.Config(guarded, log_level="error")).run([listener])


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["bench", *_]:
            bench().run()
        case ["paged", schemas]:
            asyncio.run(on_stdio(paged(schemas)))
        case ["http", port]:
            on_port(port)
