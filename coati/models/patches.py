"""Changes to a loaded model that leave its weights and its eval-mode function as they are."""

import re
from typing import Any

from torch import nn
from transformers import PreTrainedModel

_NOISE = re.compile(r"dropout|pdrop|layerdrop|drop_prob|drop_path|jitter")
_TANH_GELUS = ("NewGELUActivation", "FastGELUActivation", "BloomGelu")


def turn_dropout_off(model: PreTrainedModel) -> dict[str, Any]:
    """Eval mode would do it too, but also turns gradient checkpointing off. Returns the config's former rates."""
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
        _zero_rates(module)
    return _zero_rates(model.config)


def _zero_rates(owner: object) -> dict[str, Any]:
    rates = {name: rate for name, rate in vars(owner).items() if isinstance(rate, float) and _NOISE.search(name)}
    for name in rates:
        setattr(owner, name, 0.0)
    return rates


def fuse_activations(model: PreTrainedModel) -> None:
    """transformers spells these GELUs out in eight passes over memory; torch has the same formula as one."""
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if type(child).__name__ in _TANH_GELUS:
                setattr(parent, name, nn.GELU(approximate="tanh"))


def checkpoint_blocks(model: PreTrainedModel) -> None:
    # The re-entrant kind gives no gradient to adapters above frozen embeddings.
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable({"use_reentrant": False})
    model.disable_input_require_grads()  # only the re-entrant kind needs that hook
