"""Load the tools and environments that the settings name, as objects or as FILE.py:NAME."""

from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from coati.config.agents import EnvironmentOptions, Factory, Tool, ToolOptions
from coati.config.options import each
from coati.config.plugins import import_file
from coati.errors import UserError

Imported = dict[str, ModuleType]  # each file is imported once, so its tools, environments and rewards share state


def load_tools(config: ToolOptions, imported: Imported) -> list[Tool]:
    """Load the functions of --tools. One name may stand for a list of them."""
    found = [tool for given in each(config.tools) for tool in each(_resolved(given, "--tools", imported))]
    return [_callable(tool, "--tools", "a function") for tool in found]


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
    flags = "tools", "environment", "environment_factory"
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
