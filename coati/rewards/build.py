"""Settings -> the rewards that are no models: functions and servers."""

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
from coati.rewards.function import SIGNATURE, FunctionReward
from coati.rewards.remote import RemoteReward, parse_url
from coati.rewards.user import SubclassReward

FUNCTION_SECONDS = 600  # for one call, which scores all the samples of a rank
SERVER_SECONDS = 180  # of silence, after which a server is asked again


def time_limit(config: RewardOptions) -> float:
    """--reward_timeout, or its default."""
    return config.reward_timeout or (FUNCTION_SECONDS if config.reward_fn else SERVER_SECONDS)


def functions_and_servers(
    config: RewardOptions, tokenizer: PreTrainedTokenizerBase, columns: Iterable[str], context: RewardContext
) -> Iterator[tuple[str, Reward]]:
    """Each with its name, in the order of --reward_weights. It holds no collective."""
    columns, timeout = list(columns), time_limit(config)
    for given in each(config.reward_fn):
        name, label, function = _opened(given, context.imported)
        if isinstance(function, Reward):
            yield name, SubclassReward(function, label, context.world, timeout)
        else:
            yield name, FunctionReward(function, label, columns, context, timeout)
    for url in each(config.reward_url):
        yield "remote", RemoteReward(url, tokenizer, context.world, timeout, config.reward_retries)


def check_addresses(config: RewardOptions) -> None:
    """The form of --reward_fn and --reward_url. It reads no file and asks no server."""
    for function in each(config.reward_fn):
        if isinstance(function, str) and function not in CHECKS:
            _split_address(function)
    for url in each(config.reward_url):
        parse_url(url)


def reward_files(config: RewardOptions) -> list[Path]:
    """The files that --reward_fn names, each once."""
    files = (function.rpartition(":")[0] for function in each(config.reward_fn) if isinstance(function, str))
    return list(dict.fromkeys(Path(file) for file in files if file))


def _opened(given: Any, imported: dict[str, ModuleType]) -> tuple[str, str, Callable[..., Any]]:
    """One value of --reward_fn -> its name for metrics, its label for messages, and what to call."""
    if isinstance(given, str):
        name, label = given.rpartition(":")[2], f"--reward_fn {given}"
        function = CHECKS.get(given) or _load(given, label, imported)
    elif callable(given):
        named = getattr(given, "func", given)  # inside a functools.partial
        name = getattr(named, "__name__", type(named).__name__)
        label, function = f"--reward_fn {name}", given
    else:
        raise UserError(f"--reward_fn is {given!r:.80}, but must be a function or the name of one.")
    if inspect.isclass(function) and issubclass(function, Reward):
        raise UserError(f"{label} is a class. Give an instance of it, such as `reward = {name}()`.")
    return name, label, function


def _split_address(address: str) -> tuple[str, str]:
    file, _, name = address.rpartition(":")
    if not file or not name.isidentifier():
        forms = f"{', '.join(CHECKS)} or FILE.py:NAME"
        raise UserError(f"--reward_fn {without_secrets(address)} must be {forms}. Put spaces between several.")
    return file, name


def _load(address: str, label: str, imported: dict[str, ModuleType]) -> Callable[..., Any]:
    """Functions that share `imported` run their file once, and share what it sets up."""
    file, name = _split_address(address)
    module = imported[file] = imported.get(file) or import_file(file, label)
    if not callable(getattr(module, name, None)):
        raise UserError(f"{label}: {file} has no function {name!r}. Define it as {SIGNATURE}.")
    return getattr(module, name)
