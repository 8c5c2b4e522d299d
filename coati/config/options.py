"""Dataclass fields that carry their help text and their bounds. Flags and validation both come from these."""

import inspect
import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import MISSING, Field, dataclass, field, fields, replace
from pathlib import Path
from types import UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin

from coati.config.trl_names import UnknownArgument, hint
from coati.errors import SETTINGS, UserError

OptionsT = TypeVar("OptionsT", bound="Options")


def option(
    default: Any,
    help: str,
    *,
    choices: Sequence[str] | None = None,
    least: float | None = None,
    above: float | None = None,
    most: float | None = None,
) -> Any:
    bounds = {"least": least, "above": above, "most": most}
    return field(default=default, metadata={"help": help, "choices": choices, **bounds})


def required(help: str) -> Any:
    return option(MISSING, help)


def positional(help: str, name: str = "FILE") -> Any:
    """A required argument without a flag, shown as `name`. A `tuple[str, ...]` field takes one or more."""
    return field(metadata={**required(help).metadata, "positional": name})


def secret(help: str) -> Any:
    """An optional setting that may hold credentials, so that a printed config leaves it out."""
    return field(default=None, repr=False, metadata=option(None, help).metadata)


def could_be_hub_name(location: object) -> bool:
    """NAME or OWNER/NAME. Anything else that is not on disk is a mistyped path."""
    return re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", str(location)) is not None


def kind_of(setting: Field[Any]) -> type:
    """What a flag's text is converted to."""
    kinds = get_args(setting.type) or (setting.type,)
    return next((kind for kind in (bool, int, float) if kind in kinds), str)


def words_of(setting: Field[Any]) -> list[str]:
    """What a numeric setting takes besides numbers, such as "auto"."""
    return [word for kind in get_args(setting.type) if get_origin(kind) is Literal for word in get_args(kind)]


def takes_several(setting: Field[Any]) -> bool:
    """A field of type `tuple[X, ...]` always holds a tuple. One of `X | Sequence[X]` holds a lone value as it is."""
    return any(get_origin(kind) in (tuple, Sequence) for kind in (setting.type, *get_args(setting.type)))


def each(value: Any) -> tuple[Any, ...]:
    """The values of a setting that takes several."""
    if value is None:
        return ()
    return tuple(value) if isinstance(value, list | tuple) else (value,)


def name_of(setting: Field[Any]) -> str:
    """A setting as the command line spells it."""
    return setting.metadata.get("positional") or f"--{setting.name}"


@dataclass(frozen=True, kw_only=True)
class Options:
    """The base of every config. It holds exactly what the user gave, so `dataclasses.replace` is always safe."""

    def __init_subclass__(cls) -> None:
        SETTINGS.update(name for name, value in vars(cls).items() if isinstance(value, Field))

    def __new__(cls, *_: Any, **given: Any) -> Any:
        """Refuse an unknown setting with its right name, before `__init__` would without."""
        settings = cls.__dataclass_fields__
        if unknown := [name for name in given if name not in settings and not _takes(cls, name)]:
            sentences = (f"has no setting {name}. {hint(name, settings) or ''}".strip() for name in unknown)
            raise UnknownArgument(f"{cls.__name__} {' It '.join(sentences)}")
        if "model" in settings and hasattr(given.get("model"), "config"):
            raise UserError("--model names a family. A loaded model goes in --pretrain.")
        return super().__new__(cls)

    def __post_init__(self) -> None:
        for setting in fields(self):
            value = getattr(self, setting.name)
            if takes_several(setting):
                value = _checked_several(setting, each(value))
            elif value is not None or setting.default is not None:
                value = _checked(setting, value)
            object.__setattr__(self, setting.name, value)

    def defaults(self) -> dict[str, Any]:
        """The defaults that depend on other settings, such as those that `--algorithm` chooses."""
        return {}

    def with_defaults(self: OptionsT) -> OptionsT:
        """A copy in which `defaults` fill the settings that were left out."""
        return replace(self, **{name: value for name, value in self.defaults().items() if getattr(self, name) is None})


def _takes(kind: type, name: str) -> bool:
    """A user's subclass may have arguments that are no fields."""
    parameters = inspect.signature(kind.__init__).parameters  # type: ignore[misc]
    return name in parameters or any(each.kind is each.VAR_KEYWORD for each in parameters.values())


def _checked_several(setting: Field[Any], values: tuple[Any, ...]) -> Any:
    if not values and setting.default is MISSING:
        raise UserError(f"{name_of(setting)} is empty, but must be given a value.")
    values = tuple(_checked(setting, value) for value in values)
    if get_origin(setting.type) is tuple or len(values) > 1:
        return values
    return values[0] if values else None


def _checked(setting: Field[Any], value: Any) -> Any:
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if isinstance(value, str) and value.startswith("~/") and setting.name not in ("input", "system", "stop"):
        value = os.path.expanduser(value)
    if wanted := _unmet(setting, value):
        shown = f"{value!r:.200}" if setting.repr or not value else f"a {type(value).__name__}"  # it may be a secret
        raise UserError(f"{name_of(setting)} is {shown}, but must be {wanted}.")
    return value


def _unmet(setting: Field[Any], value: Any) -> str | None:
    kind, rules = kind_of(setting), setting.metadata
    if rules["choices"] and value not in rules["choices"]:
        return "one of: " + ", ".join(rules["choices"])
    if kind is str:
        if value is None or (isinstance(value, str) and not value):
            return "given a value"
        return _unmet_type(setting.type, value)
    if kind is bool:
        return None if isinstance(value, bool) else "True or False"
    if isinstance(value, str) and value in words_of(setting):
        return None
    if kind is int and (isinstance(value, bool) or not isinstance(value, int)):
        return "a whole number"
    if isinstance(value, bool) or not isinstance(value, int | float) or not math.isfinite(value):
        return " or ".join(["a finite number", *words_of(setting)])
    if rules["least"] is not None and value < rules["least"]:
        return f"at least {rules['least']}"
    if rules["above"] is not None and value <= rules["above"]:
        return f"above {rules['above']}"
    if rules["most"] is not None and value > rules["most"]:
        return f"at most {rules['most']}"
    return None


def _unmet_type(annotation: Any, value: Any) -> str | None:
    """Data sets, models and functions are checked where they are opened. Text, a path or a mapping is checked here."""
    kinds = {str, Path, dict, Mapping, type(None)}
    named = _classes_in(annotation)
    if not named <= kinds or isinstance(value, str | Mapping if named & {dict, Mapping} else str):
        return None
    return "a path" if Path in named else "text"


def _classes_in(annotation: Any) -> set[Any]:
    """Those of a single value."""
    origin = get_origin(annotation)
    if origin in (Union, UnionType, Sequence, tuple):
        return {kind for part in get_args(annotation) if part is not Ellipsis for kind in _classes_in(part)}
    return {origin or annotation}
