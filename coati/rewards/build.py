"""Build the rewards that --reward_fn and --reward_url name. Reward models are built by the trainer."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from transformers import PreTrainedTokenizerBase

from coati.config.options import each
from coati.config.plugins import import_file
from coati.config.rewards import RewardOptions
from coati.config.secrets import without_secrets
from coati.errors import UserError
from coati.rewards.base import Reward, RewardContext
from coati.rewards.checks import CHECKS
from coati.rewards.function import SIGNATURE, FunctionReward, SubclassReward
from coati.rewards.remote import RemoteReward, parse_url
from coati.rewards.waiting import Waiter

FUNCTION_SECONDS = 600  # for one call, which scores all the trajectories of a rank
SERVER_SECONDS = 180  # of silence, after which a server is asked again


def time_limit(config: RewardOptions) -> float:
    """Return --reward_timeout, or its default."""
    return config.reward_timeout or (FUNCTION_SECONDS if config.reward_fn else SERVER_SECONDS)


def functions_and_servers(
    config: RewardOptions, tokenizer: PreTrainedTokenizerBase, columns: Iterable[str], context: RewardContext
) -> Iterator[tuple[str, Reward]]:
    """Yield each reward with its name, in the order of --reward_weights. This does not talk to other ranks."""
    columns, timeout = list(columns), time_limit(config)
    for given in each(config.reward_fn):
        name, function = _named_function(given, context.imported)
        label = f"--reward_fn {given if isinstance(given, str) else name}"
        if inspect.isclass(function) and issubclass(function, Reward):
            raise UserError(f"{label} is a class. Give an instance of it, such as `reward = {name}()`.")
        if type(function).__call__ is Reward.__call__:
            raise UserError(f"{label} is a Reward without a __call__ method. Add one that scores the trajectories.")
        waiter = Waiter(context.world, label, timeout)
        if isinstance(function, Reward):
            yield name, SubclassReward(function, waiter)
        else:
            yield name, FunctionReward(function, columns, context, waiter)
    for url in each(config.reward_url):
        yield "remote", RemoteReward(url, tokenizer, context.world, timeout, config.reward_retries)


def check_addresses(config: RewardOptions) -> None:
    """Check how --reward_fn and --reward_url are written, without reading a file or asking a server."""
    for function in each(config.reward_fn):
        if isinstance(function, str) and function not in CHECKS:
            _split_address(function)
    for url in each(config.reward_url):
        parse_url(url)


def reward_files(config: RewardOptions) -> list[Path]:
    """List the files that --reward_fn names, each once."""
    files = (function.rpartition(":")[0] for function in each(config.reward_fn) if isinstance(function, str))
    return list(dict.fromkeys(Path(file) for file in files if file))


def _named_function(given: Any, imported: dict[str, ModuleType]) -> tuple[str, Callable[..., Any]]:
    """Turn one value of --reward_fn into a function, and the name that its metric gets."""
    if callable(given):
        inner = getattr(given, "func", given)  # inside a functools.partial
        return getattr(inner, "__name__", type(inner).__name__), given
    if not isinstance(given, str):
        raise UserError(f"--reward_fn is {given!r:.80}, but must be a function or the name of one.")
    if given in CHECKS:
        return given, CHECKS[given]
    file, name = _split_address(given)
    module = imported[file] = imported.get(file) or import_file(file, f"--reward_fn {given}")
    if not callable(getattr(module, name, None)):
        raise UserError(f"--reward_fn {given}: {file} has no function {name!r}. Define it as {SIGNATURE}.")
    return name, getattr(module, name)


def _split_address(address: str) -> tuple[str, str]:
    file, _, name = address.rpartition(":")
    if not file or not name.isidentifier():
        forms = f"{', '.join(CHECKS)} or FILE.py:NAME"
        raise UserError(f"--reward_fn {without_secrets(address)} must be {forms}. Put spaces between several.")
    return file, name
