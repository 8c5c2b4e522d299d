"""Check what a trainer is given, and join the objects' settings with the config's. A contradiction is refused."""

import os
from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any, TypeVar

from torch import Tensor

from coati.config import TrainConfig
from coati.config.options import each
from coati.config.secrets import without_secrets
from coati.errors import UserError
from coati.models import Model
from coati.strategies import Strategy, StrategyOptions

ConfigT = TypeVar("ConfigT", bound=TrainConfig)


def require_type(value: object, kind: type, name: str, cure: str = "") -> None:
    if not isinstance(value, kind):
        article = "an" if kind.__name__[0] in "AEIOU" else "a"
        raise UserError(f"{name} must be {article} {kind.__name__}, not {type(value).__name__}. {cure}".strip())


def require_model(value: object, kind: type[Model], name: str) -> None:
    if not isinstance(value, Model):
        require_type(value, kind, name, f"Wrap it: coati.models.{kind.__name__}(model, tokenizer).")
    if not isinstance(value, kind):
        raise UserError(f"{name} must be a coati.models.{kind.__name__}, not {type(value).__name__}.")


def require_shape(values: object, like: Tensor, hook: str) -> Tensor:
    """Check what a subclass's `hook` returned. A mean or a broadcast would silently change how tokens are weighed."""
    if not isinstance(values, Tensor) or values.shape != like.shape:
        got = f"shape {list(values.shape)}" if isinstance(values, Tensor) else type(values).__name__
        raise UserError(f"{hook} must return a tensor of shape {list(like.shape)}, not {got}. Do not reduce it.")
    return values


def with_settings(config: ConfigT, settings: Mapping[str, Any], owner: str) -> ConfigT:
    """A copy of the config with the `settings` of the object `owner`. A different value in the config is an error."""
    for name, value in settings.items():
        given = getattr(config, name)
        if given is not None and not _same(given, value):
            problem = f"config.{name} is {_shown(given)}, but {owner} has {_shown(value)}"
            raise UserError(f"{problem}. Leave {name} out of the config.")
    return replace(config, **settings)


def with_strategy(config: ConfigT, strategy: Strategy) -> ConfigT:
    if config.strategy not in (strategy.name, strategy.asked_name):
        config = with_settings(config, {"strategy": strategy.name}, "the strategy")
    settings = {}
    for setting in fields(StrategyOptions):
        actual, given = getattr(strategy.asked_options, setting.name), getattr(config, setting.name)
        if actual != setting.default and given not in (setting.default, actual):
            problem = f"config.{setting.name} is {given}, but the strategy has {actual}"
            raise UserError(f"{problem}. Leave {setting.name} out of one of them.")
        settings[setting.name] = given if actual == setting.default else actual
    return replace(config, **settings)


def check_lora(config: TrainConfig, model: Model, role: str) -> None:
    if (lora := model.lora) is None:
        return
    for name, given, actual in (
        ("lora_rank", config.lora_rank, lora.r),
        ("lora_alpha", config.lora_alpha, lora.lora_alpha),
        ("lora_targets", set(each(config.lora_targets)), lora.target_modules),
    ):
        if given and given != actual:
            problem = f"config.{name} is {given}, but the {role}'s LoraConfig has {actual}"
            raise UserError(f"{problem}. Leave {name} out of the config.")


def _same(first: Any, second: Any) -> bool:
    if first is second:
        return True
    if isinstance(first, str | os.PathLike) and isinstance(second, str | os.PathLike):
        return os.path.realpath(os.path.expanduser(first)) == os.path.realpath(os.path.expanduser(second))
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(_same, first, second))
    return isinstance(first, str | int | float | dict) and isinstance(second, type(first)) and first == second


def _shown(value: Any) -> str:
    if value is None:
        return "none"
    if isinstance(value, str | int | float | os.PathLike):
        return without_secrets(str(value))
    return getattr(value, "__name__", None) or f"a {type(value).__name__}"
