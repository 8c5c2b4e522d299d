"""Numbers whose default depends on another setting. `clip_range=0.2` reads like the default, but is never replaced."""

from typing import Any, TypeVar, cast

Number = TypeVar("Number", int, float)


class _Float(float):
    def __reduce__(self) -> Any:
        return float, (float(self),)  # a copy, as from `dataclasses.asdict`, is a plain number


class _Int(int):
    def __reduce__(self) -> Any:
        return int, (int(self),)


def left_out(default: Number) -> Number:
    """A default that can be told from the same number when that is given."""
    return cast(Number, _Int(default) if isinstance(default, int) else _Float(default))


def is_left_out(value: object) -> bool:
    return value is None or isinstance(value, _Float | _Int)


def fill_in(config: object, **defaults: float) -> None:
    """They still count as left out, so that `dataclasses.replace` fills them in afresh."""
    for name, default in defaults.items():
        if is_left_out(getattr(config, name)):
            object.__setattr__(config, name, left_out(default))
