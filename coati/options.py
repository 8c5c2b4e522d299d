"""Dataclass fields that carry their help text and their bounds. Flags and validation both come from these."""

import math
import os
import re
from collections.abc import Sequence
from dataclasses import MISSING, Field, dataclass, field, fields
from typing import Any, get_args

from coati.errors import UserError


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


def could_be_hub_name(location: object) -> bool:
    """NAME or OWNER/NAME. Anything else that is not on disk is a mistyped path."""
    return re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", str(location)) is not None


def kind_of(setting: Field[Any]) -> type:
    """What a flag's text is converted to."""
    kinds = get_args(setting.type) or (setting.type,)
    return next((kind for kind in (bool, int, float) if kind in kinds), str)


@dataclass(frozen=True, kw_only=True)
class Options:
    def __post_init__(self) -> None:
        for setting in fields(self):
            value = getattr(self, setting.name)
            if isinstance(value, os.PathLike):
                value = os.fspath(value)
            if isinstance(value, str) and value.startswith("~/") and setting.name != "input":
                value = os.path.expanduser(value)
            object.__setattr__(self, setting.name, value)
            if (value is not None or setting.default is not None) and (wanted := _unmet(setting, value)):
                raise UserError(f"--{setting.name} is {value!r}, but must be {wanted}.")


def _unmet(setting: Field[Any], value: Any) -> str | None:
    kind, rules = kind_of(setting), setting.metadata
    if rules["choices"] and value not in rules["choices"]:
        return "one of: " + ", ".join(rules["choices"])
    if kind is str:
        return "given a value" if value is None or (isinstance(value, str) and not value) else None
    if kind is bool:
        return None if isinstance(value, bool) else "True or False"
    if kind is int and (isinstance(value, bool) or not isinstance(value, int)):
        return "a whole number"
    if isinstance(value, bool) or not isinstance(value, int | float) or not math.isfinite(value):
        return "a finite number"
    if rules["least"] is not None and value < rules["least"]:
        return f"at least {rules['least']}"
    if rules["above"] is not None and value <= rules["above"]:
        return f"above {rules['above']}"
    if rules["most"] is not None and value > rules["most"]:
        return f"at most {rules['most']}"
    return None
