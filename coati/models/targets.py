"""Which layers get a new adapter."""

import re
from collections.abc import Sequence

from torch import nn
from transformers import PreTrainedModel

from coati.errors import UserError

ALL_LINEAR = "all-linear"  # peft's word
_ROUTER = re.compile(r"(^|\.)(gate|router|shared_expert_gate)(\.|$)")
_EXPERT_LAYERS = ("gate_proj", "up_proj", "down_proj", "w1", "w2", "w3")  # peft finds these in fused experts


def without_routers(model: PreTrainedModel, targets: Sequence[str] | str) -> Sequence[str] | str:
    """In a mixture of experts, peft counts the routers among "all-linear"."""
    if targets != ALL_LINEAR or not _has_experts(model):
        return targets
    backbone = set(model.base_model.modules())
    linear = [name for name, layer in model.named_modules() if isinstance(layer, nn.Linear) and layer in backbone]
    return [*(name for name in linear if not _ROUTER.search(name)), *_EXPERT_LAYERS]


def checked_targets(model: PreTrainedModel, asked: Sequence[str]) -> Sequence[str] | str:
    """peft passes over a mistyped name if another one matches."""
    names = [name.strip() for several in asked for name in several.split(",") if name.strip()]
    if names == [ALL_LINEAR]:
        return ALL_LINEAR
    layers = [name for name, layer in model.named_modules() if hasattr(layer, "weight")]
    for name in names:
        is_experts = name in _EXPERT_LAYERS and _has_experts(model)
        if not is_experts and not any(f".{layer}".endswith(f".{name}") for layer in layers):
            matrices = {layer.rpartition(".")[2] for layer in layers if _is_matrix(model.get_submodule(layer))}
            raise UserError(f"--lora_targets: the model has no layer {name}. It has {', '.join(sorted(matrices))}.")
    return names


def _has_experts(model: PreTrainedModel) -> bool:
    return any(name.endswith(".experts") for name, _ in model.named_modules())


def _is_matrix(layer: nn.Module) -> bool:
    return getattr(layer.weight, "ndim", 0) == 2
