"""The user's agent, as a function or as a command. It is started once for each trajectory."""

import inspect
import json
import os
import selectors
import shlex
import shutil
import signal
import tempfile
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import closing, suppress
from functools import partial
from subprocess import PIPE, Popen
from typing import Any, NamedTuple, Protocol

from coati.agents.environments import Broken, row_arguments
from coati.config.plugins import located
from coati.distributed.janitor import Watcher
from coati.distributed.workers import without_launcher
from coati.errors import UserError, brief
from coati.rewards.waiting import Deadline, awaited, in_event_loop, in_thread

MOST_OUTPUT = 16 * 2**20  # bytes that a command may print
KEPT_OUTPUT = 2**16  # the end of it, for the reward or an error's cause


class Running(NamedTuple):
    """An agent at work. Its result is its reward or None, and it raises `Broken` if the agent has failed."""

    result: Future[float | None]
    stop: Callable[[], object]


class Program(Protocol):
    def check(self, row: Mapping[str, Any]) -> None:
        """Refuse a row that the agent cannot be given."""

    def start(self, base_url: str, api_key: str, row: Mapping[str, Any], seed: int) -> Running:
        """Start the agent, and do not wait for it. The samples of a group have the same `seed`."""


class Function:
    """`solve(base_url, api_key, **row)`. Async ones share an event loop, and a plain one gets a thread."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function, self.signature = function, inspect.signature(function)

    def check(self, row: Mapping[str, Any]) -> None:
        try:
            self.signature.bind(**self._arguments("", "", row, 0))
        except TypeError as error:
            given = f"It is called with base_url, api_key and a row's columns ({', '.join(row) or 'none'})"
            raise UserError(f"--agent cannot be called: {error}. {given}.") from None

    def start(self, base_url: str, api_key: str, row: Mapping[str, Any], seed: int) -> Running:
        work = partial(self.function, **self._arguments(base_url, api_key, row, seed))

        async def run_async() -> float | None:
            try:
                return _reward(await work())
            except (Exception, SystemExit) as error:
                raise _raised(error) from None

        def run() -> float | None:
            try:
                return _reward(awaited(work(), Deadline()))
            except BaseException as error:
                raise _raised(error) from None

        result = in_event_loop(run_async) if inspect.iscoroutinefunction(self.function) else in_thread(run)
        return Running(result, result.cancel)

    def _arguments(self, base_url: str, api_key: str, row: Mapping[str, Any], seed: int) -> dict[str, Any]:
        return row_arguments(self.signature, row, seed) | {"base_url": base_url, "api_key": api_key}


def _reward(value: Any) -> float | None:
    try:
        return None if value is None else float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        raise Broken(f"the agent must return a number or None, not {value!r:.80}") from None


def _raised(error: BaseException) -> Broken:
    return error if isinstance(error, Broken) else Broken(f"the agent raised {located(error)}")


class Command:
    """A program that gets a process group for each trajectory. No shell reads its words."""

    def __init__(self, text: str) -> None:
        try:
            self.words = shlex.split(text)
        except ValueError as error:
            raise UserError(f"--agent_command cannot be split into words: {brief(error)}. Check its quotes.") from None
        if not self.words or not shutil.which(self.words[0]):
            cure = 'Give a program and its arguments, as in "python my_agent.py"'
            raise UserError(f"--agent_command starts with no program that can be run: {text!r:.80}. {cure}.")

    def check(self, row: Mapping[str, Any]) -> None:
        try:
            _as_json(row)
        except (TypeError, ValueError) as error:
            raise UserError(f"--agent_command gets each row as JSON, but {brief(error)}. Remove that column.") from None

    def start(self, base_url: str, api_key: str, row: Mapping[str, Any], seed: int) -> Running:
        with tempfile.TemporaryFile() as stdin:  # a pipe would block on an agent that does not read it
            stdin.write(_as_json(row))
            stdin.seek(0)
            variables = _variables(base_url, api_key) | {"COATI_SEED": str(seed)}
            try:
                process = Popen(
                    self.words, stdin=stdin, stdout=PIPE, stderr=PIPE, env=variables, start_new_session=True
                )
            except OSError as error:
                raise Broken(f"the agent could not be started: {brief(error)}") from None
        watcher = Watcher('kill -s KILL -- "-$1"', str(process.pid))
        result = in_thread(partial(_follow, process, watcher))
        return Running(result, lambda: None if result.done() else _end_group(process))


def _as_json(row: Mapping[str, Any]) -> bytes:
    def plain(value: Any) -> Any:
        for method in ("tolist", "isoformat", "data_url"):  # arrays, dates and images
            if hasattr(value, method):
                return getattr(value, method)()
        raise TypeError(f"a column holds a {type(value).__name__}")

    return json.dumps(row, default=plain).encode() + b"\n"


def _variables(base_url: str, api_key: str) -> dict[str, str]:
    """This process's variables, without the user's own keys for OpenAI and for the judge."""
    inherited = without_launcher(os.environ)
    variables = {name: value for name, value in inherited.items() if not name.startswith(("OPENAI_", "COATI_JUDGE_"))}
    variables |= {"OPENAI_BASE_URL": base_url, "OPENAI_API_BASE": base_url, "OPENAI_API_KEY": api_key}
    direct = variables.get("no_proxy") or variables.get("NO_PROXY")  # a proxy cannot reach this host's loopback
    return variables | dict.fromkeys(("no_proxy", "NO_PROXY"), f"{direct},127.0.0.1" if direct else "127.0.0.1")


def _follow(process: Popen[bytes], watcher: Watcher) -> float | None:
    """Wait for the agent's end, and read its reward."""
    with closing(watcher), process:
        try:
            stdout, stderr = _last_lines(process)
        finally:
            _end_group(process)
    if process.returncode:
        raise Broken(f"the agent ended with status {process.returncode}" + f", after: {stderr!r:.200}" * bool(stderr))
    try:
        return float(stdout)
    except ValueError:
        return None


def _last_lines(process: Popen[bytes]) -> list[str]:
    """Read stdout and stderr until the process has ended. Its children may hold them open for longer."""
    ends, printed = {pipe: b"" for pipe in (process.stdout, process.stderr) if pipe}, 0
    with selectors.DefaultSelector() as selector:
        for pipe in ends:
            selector.register(pipe, selectors.EVENT_READ, pipe)
        while selector.get_map():
            if has_ended := process.poll() is not None:
                _end_group(process)
            if not (ready := selector.select(0 if has_ended else 0.1)) and has_ended:
                break
            for key, _ in ready:
                if not (data := os.read(key.fd, KEPT_OUTPUT)):
                    selector.unregister(key.fd)
                ends[key.data], printed = (ends[key.data] + data)[-KEPT_OUTPUT:], printed + len(data)
            if printed > MOST_OUTPUT:
                raise Broken(f"the agent printed more than {MOST_OUTPUT // 2**20} MiB")
    process.wait()
    return [end.decode(errors="replace").strip().rpartition("\n")[2] for end in ends.values()]


def _end_group(process: Popen[bytes]) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
