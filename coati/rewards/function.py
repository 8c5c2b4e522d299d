"""A reward that is the user's own function, called as TRL calls it."""

import inspect
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from coati.distributed import World
from coati.errors import UserError
from coati.plugins import import_file, located
from coati.rewards.base import Completion, Reward

_SIGNATURE = "fn(prompts, completions, **other_columns)"


class FunctionReward(Reward):
    def __init__(self, function: str | Callable[..., Any], columns: Iterable[str], world: World) -> None:
        self.label = f"--reward_fn {getattr(function, '__name__', function)}"
        self.function = _load(function, self.label) if isinstance(function, str) else function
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

    def __call__(self, completions: Sequence[Completion]) -> list[float]:
        with self.world.together():
            rewards = self._checked(completions) if completions else []
        return rewards

    def _call(self, function: Callable[..., Any], completions: Sequence[Completion]) -> Any:
        prompts = [completion.source.prompt for completion in completions]
        values: dict[str, list[Any]] = {name: [prompt.columns.get(name) for prompt in prompts] for name in self.names}
        given: dict[str, list[Any]] = {
            "prompts": [prompt.original for prompt in prompts],
            "completions": [_like_its_prompt(completion) for completion in completions],
            "completion_ids": [list(completion.tokens) for completion in completions],
        }
        values = {name: given.get(name, column) for name, column in values.items()}
        if not self.positional:
            return function(**values)
        others = {name: column for name, column in values.items() if name not in ("prompts", "completions")}
        return function(given["prompts"], given["completions"], **others)

    def _checked(self, completions: Sequence[Completion]) -> list[float]:
        try:
            result = self._call(self.function, completions)
        except Exception as error:
            raise UserError(f"{self.label} raised {located(error)}. Fix the function.") from error
        try:
            rewards = [math.nan if reward is None else float(reward) for reward in result]
        except (TypeError, ValueError):
            raise UserError(f"{self.label} must return a list of numbers, not {result!r:.80}.") from None
        if len(rewards) != len(completions):
            counts = f"{len(rewards)} rewards for {len(completions)} completions"
            raise UserError(f"{self.label} returned {counts}. Return one number for each.")
        return rewards


def _like_its_prompt(completion: Completion) -> str | list[dict[str, str]]:
    if isinstance(completion.source.prompt.original, str):
        return completion.text
    return [{"role": "assistant", "content": completion.text}]


def _load(address: str, label: str) -> Callable[..., Any]:
    file, _, name = address.rpartition(":")
    if not file or not name.isidentifier():
        raise UserError(f"{label} must have the form FILE.py:NAME.")
    module = import_file(file, label)
    if not callable(getattr(module, name, None)):
        raise UserError(f"{label}: {file} has no function {name!r}. Define it as {_SIGNATURE}.")
    return getattr(module, name)
