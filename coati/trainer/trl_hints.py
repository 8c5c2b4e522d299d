"""Errors for a trainer that is used as one of TRL's would be. Each names what to write in its place."""

import inspect
from collections.abc import Callable, Mapping
from functools import wraps
from typing import TYPE_CHECKING, Any

from coati.config.trl_names import UnknownArgument, coati_name

_ARGUMENTS = {
    "args": "Give the config as config=.",
    "reward_funcs": "Give the rewards as reward=.",
    "model": "Give the model as actor=coati.models.Actor(model).",
    "processing_class": "Give the tokenizer to coati.models.Actor(model, tokenizer).",
    "tokenizer": "Give the tokenizer to coati.models.Actor(model, tokenizer).",
    "peft_config": "Give it to coati.models.Actor(model, lora=...).",
    "ref_model": "Leave it out: the reference is the model that the run starts from.",
}
_METHODS = {"train": "Call fit().", "save_model": "fit() saves the model to config.save_path."}


class TRLHints:
    """A base of `Trainer` that answers TRL's argument and method names with coati's."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if inspect.isfunction(fit := vars(cls).get("fit")):
            cls.fit = _with_hints(fit)  # type: ignore[attr-defined]

    def __new__(cls, *arguments: Any, **named: Any) -> Any:
        trainer = super().__new__(cls)
        if named and (hints := _unknown(trainer, cls.__init__, named)):
            raise UnknownArgument(f"{cls.__name__} {hints} {_shortest_way(cls)}")
        if isinstance(named.get("model"), str) and not arguments and "strategy" not in named:
            raise UnknownArgument(f"{cls.__name__} needs a strategy and a model object. {_shortest_way(cls)}")
        return trainer

    if not TYPE_CHECKING:  # or any misspelt attribute would pass the type checker

        def __getattr__(self, name: str) -> Any:
            if name in _METHODS:
                raise AttributeError(f"{type(self).__name__} has no {name}(). {_METHODS[name]}")
            return object.__getattribute__(self, name)


def _with_hints(fit: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(fit)
    def checked(trainer: Any, *arguments: Any, **named: Any) -> Any:
        if hints := _unknown(trainer, fit, named):
            raise UnknownArgument(f"fit() {hints}")
        return fit(trainer, *arguments, **named)

    return checked


def _unknown(trainer: Any, method: Callable[..., Any], named: Mapping[str, Any]) -> str:
    """Sentences on the arguments that `method` does not take, if there are any."""
    parameters = inspect.signature(method).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return ""
    return " It ".join(f"takes no {name}. {_cure(trainer, name)}".strip() for name in named if name not in parameters)


def _cure(trainer: Any, name: str) -> str:
    settings = trainer.config_class.__dataclass_fields__
    ours = name if name in settings else coati_name(name, settings)
    if name in _ARGUMENTS or ours is None:
        return _ARGUMENTS.get(name, "")
    is_data = ours in inspect.signature(trainer.fit).parameters
    return f"Give it as fit({ours}=...)." if is_data else f"Set config.{ours}."


def _shortest_way(kind: Any) -> str:
    recipe = "train_reward_model" if kind.command == "reward" else f"train_{kind.command}"
    return f"Or train a model by its name: coati.{recipe}(coati.{kind.config_class.__name__}(pretrain=NAME, ...))."
