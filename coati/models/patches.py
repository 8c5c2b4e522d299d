"""Changes to a loaded model that leave its weights and its eval-mode function as they are."""

import re
from typing import Any

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

_NOISE = re.compile(r"dropout|pdrop|layerdrop|drop_prob|drop_path|jitter")
_TANH_GELUS = ("NewGELUActivation", "FastGELUActivation", "BloomGelu")


def turn_dropout_off(model: PreTrainedModel) -> None:
    """Eval mode would do it too, but also turns gradient checkpointing off."""
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
    for owner in (*model.modules(), model.config, model.config.get_text_config()):
        for name in _rates(owner):
            setattr(owner, name, 0.0)


def restore_dropout(config: PreTrainedConfig, original: PreTrainedConfig) -> None:
    """Put the rates back into a config that is about to be saved."""
    config.update(_rates(original))
    config.get_text_config().update(_rates(original.get_text_config()))


def _rates(owner: object) -> dict[str, Any]:
    return {name: rate for name, rate in vars(owner).items() if isinstance(rate, float) and _NOISE.search(name)}


def fuse_activations(model: PreTrainedModel) -> None:
    """transformers spells these GELUs out in eight passes over memory; torch has the same formula as one."""
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if type(child).__name__ in _TANH_GELUS:
                setattr(parent, name, nn.GELU(approximate="tanh"))
