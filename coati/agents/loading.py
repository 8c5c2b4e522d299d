"""Load the tools and environments that the settings name: as objects, as FILE.py:NAME, or from MCP servers."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from coati.config.agents import EnvironmentOptions, Factory, Tool, ToolOptions
from coati.config.options import each
from coati.config.plugins import import_file
from coati.errors import UserError, require_extra

if TYPE_CHECKING:
    from coati.agents.mcp import McpServer

Imported = dict[str, ModuleType]  # each file is imported once, so its tools, environments and rewards share state


def load_tools(config: ToolOptions, imported: Imported) -> list[Tool]:
    """Load the functions of --tools. One name may stand for a list of them."""
    found = [tool for given in each(config.tools) for tool in each(_resolved(given, "--tools", imported))]
    return [_callable(tool, "--tools", "a function") for tool in found]


def load_agent(config: EnvironmentOptions, imported: Imported) -> Tool:
    return _callable(_resolved(config.agent, "--agent", imported), "--agent", "a function")


def start_servers(config: ToolOptions, resources: ExitStack) -> list["McpServer"]:
    """Start the servers of --mcp_server, or connect to them. They are closed with `resources`."""
    if config.mcp_server is None:
        return []
    require_extra("mcp", "--mcp_server")
    from coati.agents.mcp import McpServer

    return [McpServer(address, config.tool_timeout, resources) for address in each(config.mcp_server)]


def with_served_tools(schemas: Sequence[dict[str, Any]], servers: Sequence["McpServer"]) -> list[dict[str, Any]]:
    """Add the schemas of the servers' tools to those of the user's own. A name that occurs twice is refused."""
    owners = {schema["function"]["name"]: "your Python code" for schema in schemas}
    for server in servers:
        for name in (schema["function"]["name"] for schema in server.schemas):
            if name in owners:
                raise UserError(f"Two tools are named {name}, in {owners[name]} and in {server.label}. Rename one.")
            owners[name] = server.label
    return [*schemas, *(schema for server in servers for schema in server.schemas)]


def load_factories(given: Any, flag: str, imported: Imported) -> dict[str, Factory]:
    """Load environments by the names that the `environment` column uses: a mapping's keys, or else the class names."""
    factories: dict[str, Factory] = {}
    for item in each(given):
        item = _resolved(item, flag, imported)
        named = item if isinstance(item, Mapping) else {name_of(item): item}
        for name, factory in named.items():
            if name in factories:
                raise UserError(f"{flag} has two environments named {name}. Rename one.")
            factories[name] = _callable(factory, flag, "a class, or a function that makes an instance")
    if given is not None and not factories:
        raise UserError(f"{flag} names no environment. Give one, or leave it out.")
    return factories


def agent_files(config: EnvironmentOptions) -> list[tuple[str, Path]]:
    """List the Python files that the settings name, each with its flag."""
    flags = "tools", "environment", "environment_factory", "agent"
    given = [(flag, item) for flag in flags for item in each(getattr(config, flag)) if isinstance(item, str)]
    return [(f"--{flag} {item}", Path(file)) for flag, item in given if (file := item.rpartition(":")[0])]


def name_of(function: Any) -> str:
    inner = getattr(function, "func", function)  # inside a functools.partial
    return getattr(inner, "__name__", type(inner).__name__)


def _resolved(given: Any, flag: str, imported: Imported) -> Any:
    if not isinstance(given, str):
        return given
    file, _, name = given.rpartition(":")
    if not file or not name.isidentifier():
        raise UserError(f"{flag} {given} must be FILE.py:NAME. Put spaces between several.")
    module = imported[file] = imported.get(file) or import_file(file, f"{flag} {given}")
    if getattr(module, name, None) is None:
        raise UserError(f"{flag} {given}: {file} has no {name!r}. Check the name.")
    return getattr(module, name)


def _callable(value: Any, flag: str, wanted: str) -> Any:
    if not callable(value):
        raise UserError(f"{flag} has {value!r:.80}, but must have {wanted}.")
    return value
