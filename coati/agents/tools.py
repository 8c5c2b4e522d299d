"""Describe the user's tools to the policy, and run the calls that it makes."""

import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Any

from transformers.utils.chat_template_utils import get_json_schema

from coati.agents.loading import name_of
from coati.config.agents import Tool
from coati.errors import UserError, brief
from coati.rewards.waiting import Fault, TimedOut, call, in_thread
from coati.trajectory import CallError, ToolCall

LONGEST_ERROR = 200  # characters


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
    return failed(result.name, "too long", f"The result is too long: {len(result.text)} characters.", result.seconds)


@dataclass(frozen=True)
class Toolbox:
    """The tools that the policy may call in one trajectory: plain functions, and the methods of its environment."""

    schemas: Sequence[Mapping[str, Any]]
    functions: Mapping[str, Tool]
    timeout: float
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
                result = call(lambda: self.functions[name](**arguments), self.timeout)
            else:
                assert self.call_method is not None
                result = self.call_method(lambda environment: getattr(environment, name)(**arguments))
            return ToolCall(name, _text_of(result), time.monotonic() - started)
        except Fault as fault:
            error: CallError = "time-out" if isinstance(fault, TimedOut) else "exception"
            return failed(name, error, str(fault), time.monotonic() - started)


def text_of_parts(value: Any) -> str | None:
    """Join a list of content parts, which TRL's tools and environments may return. Any other value gives None."""
    if not (value and isinstance(value, list) and all(isinstance(part, dict) and "type" in part for part in value)):
        return None
    kinds = [part["type"] for part in value]
    if "image" in kinds:
        raise Fault("The result has an image, but only text can be shown.")
    return "".join(str(part.get("text", "")) for part in value) if all(kind == "text" for kind in kinds) else None


def _text_of(result: Any) -> str:
    if (text := text_of_parts(result)) is not None:
        return text
    try:
        return str(result)
    except Exception as error:  # as for a whole number of over 4300 digits
        raise Fault(f"The result cannot be shown: {brief(error)}.") from error
