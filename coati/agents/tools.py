"""Describe the user's tools to the policy, and run the calls that it makes."""

import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Any

from transformers.utils.chat_template_utils import get_json_schema

from coati.agents.loading import name_of
from coati.config.agents import TimedTool, Tool
from coati.data import Turn
from coati.data.parts import IMAGE_PARTS, OTHER_MEDIA, read_message
from coati.errors import UserError, brief
from coati.images.image import is_pil_image
from coati.rewards.waiting import Fault, TimedOut, call, in_thread
from coati.trajectory import CallError, ToolCall

LONGEST_ERROR = 200  # characters


def timed(tool: Tool, timeout: float) -> TimedTool:
    return lambda arguments: call(lambda: tool(**arguments), timeout)


def schemas_of(tools: Sequence[Tool]) -> list[dict[str, Any]]:
    """Make the JSON schema of each tool, from its type hints and its docstring."""
    schemas: dict[str, dict[str, Any]] = {}
    for tool in tools:
        try:
            schema = get_json_schema(tool)
        except Exception as error:  # it raises several kinds, and evaluates the user's type hints
            cure = "Give it type hints, and a docstring with a line for each argument under `Args:`"
            raise UserError(f"The tool {name_of(tool)} cannot be described: {brief(error)}. {cure}.") from None
        if schemas.setdefault(tool.__name__, schema) is not schema:
            raise UserError(f"Two tools are named {tool.__name__}. Rename one.")
    return list(schemas.values())


def failed(name: str, error: CallError, text: str, seconds: float = 0.0) -> ToolCall:
    """Make the result of a call that has failed. The policy reads the error in the form that TRL writes."""
    short = text if len(text) <= LONGEST_ERROR else f"{text[:LONGEST_ERROR]}..."
    return ToolCall(name, str({"error": short}), seconds, error)


def too_long(result: ToolCall) -> ToolCall:
    size = f"{len(result.text) - len(result.images)} characters"
    size += f" and {len(result.images)} images" if result.images else ""
    return failed(result.name, "too long", f"The result is too long: {size}.", result.seconds)


@dataclass(frozen=True)
class Toolbox:
    """The tools that the policy may call in one trajectory: plain functions, and the methods of its environment."""

    schemas: Sequence[Mapping[str, Any]]
    functions: Mapping[str, TimedTool]
    call_method: Callable[..., Any] | None = None  # the environment's `call`

    def run(self, calls: Sequence[Mapping[str, Any]]) -> list[ToolCall]:
        """Run one turn's calls. Functions run side by side, and an environment's methods in the order of the calls."""
        jobs = [(item["function"]["name"], item["function"].get("arguments") or {}) for item in calls]
        started = [in_thread(partial(self._run, *job)) if job[0] in self.functions else job for job in jobs]
        return [job.result() if isinstance(job, Future) else self._run(*job) for job in started]

    def _run(self, name: str, arguments: Mapping[str, Any]) -> ToolCall:
        names, started = [schema["function"]["name"] for schema in self.schemas], time.monotonic()
        if name not in names:
            return failed(name, "unknown tool", f"Tool {name:.40} not found. The tools are: {', '.join(names)}.")
        try:
            if name in self.functions:
                result = self.functions[name](arguments)
            else:
                assert self.call_method is not None
                result = self.call_method(lambda environment: getattr(environment, name)(**arguments))
            shown = _shown(result, f"The result of {name}")
            return ToolCall(name, shown.content, time.monotonic() - started, images=shown.images)
        except Fault as fault:
            error: CallError = "time-out" if isinstance(fault, TimedOut) else "exception"
            return failed(name, error, str(fault), time.monotonic() - started)


def content_of(value: Any, origin: str) -> Turn | None:
    """Read what a tool or an environment gives: a text, a PIL image, or a list of these or of TRL's content parts.

    Any other value is data, and gives None. A list of texts alone is data too.
    """
    items = list(value) if isinstance(value, list | tuple) else [value]
    parts = [{"type": "image", "image": item} if is_pil_image(item) else item for item in items]
    if isinstance(value, list) and value and all(_type_of(part) == "text" for part in parts):
        parts = [str(part.get("text", "")) for part in parts]
    elif not isinstance(value, str) and not any(map(_holds_media, parts)):
        return None
    return read_message({"role": "user", "content": parts}, origin)


def _type_of(part: Any) -> str | None:
    return part["type"] if isinstance(part, dict) and isinstance(part.get("type"), str) else None


def _holds_media(part: Any) -> bool:
    """Data may only speak of media, as {"type": "video", "title": ...} does among the results of a search."""
    if (kind := _type_of(part)) not in (*IMAGE_PARTS, *OTHER_MEDIA):
        return False
    return any(key in part for key in (kind, "image_url", "base64", "data")) or str(part.get("url")).startswith("data:")


def _shown(result: Any, origin: str) -> Turn:
    try:
        return content_of(result, origin) or read_message({"role": "user", "content": str(result)})
    except Exception as error:  # as for a broken image, or a whole number of over 4300 digits
        raise Fault(f"The result cannot be shown: {brief(error)}.") from error
