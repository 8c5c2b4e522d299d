"""A reward that is the user's own function, called as TRL calls it."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any

from coati.config.plugins import import_file, located
from coati.distributed.world import World
from coati.errors import UserError
from coati.rewards.base import Reward
from coati.rewards.checks import CHECKS
from coati.trajectory import Trajectory

_SIGNATURE = "fn(prompts, completions, **other_columns)"


class FunctionReward(Reward):
    def __init__(
        self, function: str | Callable[..., Any], columns: Iterable[str], world: World, imported: dict[str, ModuleType]
    ) -> None:
        """Functions that share `imported` run their file once, and share what it sets up."""
        if isinstance(function, str):
            self.name, self.label = function.rpartition(":")[2], f"--reward_fn {function}"
            function = _load(function, self.label, imported)
        elif callable(function):
            named = getattr(function, "func", function)  # inside a functools.partial
            self.name = getattr(named, "__name__", type(named).__name__)
            self.label = f"--reward_fn {self.name}"
        else:
            raise UserError(f"--reward_fn is {function!r:.80}, but must be a function or the name of one.")
        self.function = function
        self.world = world
        signature = inspect.signature(self.function)
        takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values())
        columns = sorted(set(columns) - {"prompts", "completions", "completion_ids"})
        self.names = [
            name for name in ("prompts", "completions", *columns) if takes_all or name in signature.parameters
        ]
        self.names += ["completion_ids"] * ("completion_ids" in signature.parameters)
        # A function may call its first two parameters what it likes.
        self.positional = not {"prompts", "completions"} & signature.parameters.keys()
        try:
            self._call(signature.bind, [])
        except TypeError as error:
            found = ", ".join(columns) or "none"
            raise UserError(f"{self.label} must be {_SIGNATURE}: {error}. The data's other columns: {found}.") from None

    def __call__(self, completions: Sequence[Trajectory]) -> list[float | None]:
        with self.world.sync_errors():
            rewards = self._checked(completions) if completions else []
        return rewards

    def _call(self, function: Callable[..., Any], completions: Sequence[Trajectory]) -> Any:
        prompts = [completion.source.prompt for completion in completions]
        values: dict[str, list[Any]] = {name: [prompt.columns.get(name) for prompt in prompts] for name in self.names}
        given: dict[str, list[Any]] = {
            "prompts": [prompt.original for prompt in prompts],
            "completions": [_like_its_prompt(completion) for completion in completions],
            "completion_ids": [list(completion.completion_ids) for completion in completions],
        }
        values = {name: given.get(name, column) for name, column in values.items()}
        if not self.positional:
            return function(**values)
        others = {name: column for name, column in values.items() if name not in ("prompts", "completions")}
        return function(given["prompts"], given["completions"], **others)

    def _checked(self, completions: Sequence[Trajectory]) -> list[float | None]:
        try:
            result = self._result(completions)
        except Exception as error:
            culprit = next((item for item in completions if self._fails_alone(item, error)), None)
            where = f"for {_described(culprit)}" if culprit else _batch_of(completions)
            raise UserError(f"{self.label} raised {located(error)}, {where}. Fix the function.") from error
        try:
            values = list(result)
        except TypeError:
            values = None
        if values is None or isinstance(result, str | Mapping):
            raise UserError(
                f"{self.label} must return a list of numbers, not {result!r:.80}, {_batch_of(completions)}."
            )
        if len(values) != len(completions):
            counts = f"{len(values)} rewards for {len(completions)} completions, {_batch_of(completions)}"
            raise UserError(f"{self.label} returned {counts}. Return one number for each.")
        return list(map(self._number, values, completions))

    def _result(self, completions: Sequence[Trajectory]) -> Any:
        result = self._call(self.function, completions)
        return list(result) if isinstance(result, Iterator) else result  # a generator fails only when it is read

    def _fails_alone(self, completion: Trajectory, error: Exception) -> bool:
        try:
            self._result([completion])
        except Exception as again:
            return located(again) == located(error)
        return False

    def _number(self, value: Any, completion: Trajectory) -> float | None:
        try:
            return None if value is None else float(value)
        except (TypeError, ValueError, OverflowError, RuntimeError):
            problem = f"{self.label} must return a list of numbers, but gave {value!r:.80}"
            raise UserError(f"{problem} for {_described(completion)}. Fix the function.") from None


def _described(completion: Trajectory) -> str:
    return f"the prompt {completion.prompt!r:.200} and the completion {completion.text!r:.200}"


def _batch_of(completions: Sequence[Trajectory]) -> str:
    return f"in the batch that starts with {_described(completions[0])}"


def _like_its_prompt(completion: Trajectory) -> str | list[dict[str, str]]:
    if isinstance(completion.prompt, str):
        return completion.text
    return [{"role": "assistant", "content": completion.text}]


def _load(address: str, label: str, imported: dict[str, ModuleType]) -> Callable[..., Any]:
    file, _, name = address.rpartition(":")
    if not file or not name.isidentifier():
        raise UserError(f"{label} must be {', '.join(CHECKS)} or FILE.py:NAME. Put spaces between several.")
    module = imported[file] = imported.get(file) or import_file(file, label)
    if not callable(getattr(module, name, None)):
        raise UserError(f"{label}: {file} has no function {name!r}. Define it as {_SIGNATURE}.")
    return getattr(module, name)
