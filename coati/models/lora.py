"""LoRA through peft: which layers get an adapter, and how it is added, switched off and merged."""

import copy
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from peft.tuners.lora import LoraLayer
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import AuxiliaryTrainingWrapper
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from coati.deferred import Deferred, defer, deferred, read
from coati.errors import UserError, brief
from coati.models.towers import ParkedTower, has_parked_towers, tower_names

_KEEP_THE_BASE = (True, "gaussian", "orthogonal")  # values of init_lora_weights
_SPLIT_THE_BASE = ("pissa", "olora")
ALL_LINEAR = "all-linear"  # peft's word
_ROUTER = re.compile(r"(^|\.)(gate|router|shared_expert_gate)(\.|$)")
_EXPERT_LAYERS = ("gate_proj", "up_proj", "down_proj", "w1", "w2", "w3")  # peft finds these in fused experts


def adapt(model: PreTrainedModel, config: LoraConfig, task: str | None, heads: list[str]) -> PeftModel:
    """Freeze `model` except for `heads`, and add a new adapter. `config` stays as it is."""
    config = copy.deepcopy(config)
    config.task_type, config.inference_mode, config.base_model_name_or_path = task, False, None
    config.modules_to_save = list(dict.fromkeys([*(config.modules_to_save or ()), *heads])) or None
    config.fan_in_fan_out = any(isinstance(module, Conv1D) for module in model.modules())
    if model.device.type == "meta":
        config.init_lora_weights = True
    try:
        adapted = get_peft_model(model, config)
    except ValueError as error:
        cure = "Name its layers with --lora_targets, or train without LoRA"
        raise UserError(f"peft cannot add LoRA to this model: {brief(error)}. {cure}.") from None
    if has_parked_towers(model) and config.exclude_modules is None:  # for when peft loads it on the whole model
        adapted.active_peft_config.exclude_modules = rf"(.*\.)?({'|'.join(map(re.escape, tower_names(model)))})\..*"
    return adapted


def check_new(config: LoraConfig) -> None:
    """A new adapter must start as the model itself, and come out the same each time that it is built."""
    if not isinstance(config, LoraConfig):
        raise UserError(f"lora must be a peft.LoraConfig, not {type(config).__name__}.")
    if config.init_lora_weights not in (*_KEEP_THE_BASE, *_SPLIT_THE_BASE):
        raise UserError(
            f"lora has init_lora_weights={config.init_lora_weights!r}, which coati cannot repeat. "
            "Call peft.get_peft_model yourself, and give the model that it returns."
        )


def check_trainable(model: PeftModel) -> None:
    """Refuse before training what could not be merged after it."""
    config = model.active_peft_config
    if not isinstance(config, LoraConfig):
        raise UserError(f"A {config.peft_type.value} adapter can only be merged. Leave --continue_adapter out.")
    for setting in ("alora_invocation_tokens", "arrow_config", "layer_replication", "megatron_config"):
        if getattr(config, setting, None):
            raise UserError(f"coati cannot train an adapter with {setting}. Leave that out of its LoraConfig.")
    layers = [layer.get_base_layer() for layer in model.modules() if isinstance(layer, LoraLayer)]
    if config.lora_bias and any(getattr(layer, "bias", None) is None for layer in layers):
        raise UserError("lora_bias cannot be merged into layers that have no bias. Leave it out of the LoraConfig.")


def leaves_base_alone(config: LoraConfig) -> bool:
    """Whether switching a new adapter off gives the starting model, however long it has been trained."""
    trains_more = config.modules_to_save or config.trainable_token_indices or config.bias != "none"
    is_variant = config.use_dora or getattr(config, "kasa_config", None)
    return config.init_lora_weights in _KEEP_THE_BASE and not trains_more and not is_variant


def merge(adapted: PeftModel) -> PreTrainedModel:
    """The plain model that computes what `adapted` does. `adapted` is used up."""
    model = adapted.get_base_model()
    for blocks in [module for module in model.modules() if isinstance(module, nn.ModuleList)]:
        _merge_when_read(blocks)
    weights = [id(weight) for _, weight in model.named_parameters(remove_duplicate=False)]
    for layer in [layer.get_base_layer() for layer in model.modules() if isinstance(layer, BaseTunerLayer)]:
        if weights.count(id(getattr(layer, "weight", None))) > 1:  # an adapter changes only one of two tied layers
            layer.weight = nn.Parameter(read(layer.weight, copy=True))
    if not getattr(model.config, "tie_word_embeddings", False):
        return adapted.merge_and_unload()
    model.config.tie_word_embeddings = False  # or peft warns
    model = adapted.merge_and_unload()
    head, embeddings = model.get_output_embeddings(), model.get_input_embeddings()
    if head is not None and head.weight is not embeddings.weight and not head.weight.equal(embeddings.weight):
        model.config.get_text_config().tie_word_embeddings = False
        model.all_tied_weights_keys = {}
        return model
    model.config.tie_word_embeddings = True
    if head is not None:
        head.weight = embeddings.weight
    return model


@contextmanager
def adapters_off(model: nn.Module) -> Iterator[None]:
    """Run the base model. peft's own switch also toggles `requires_grad`, which engines have taken note of."""
    layers = [module for module in model.modules() if isinstance(module, LoraLayer)]
    try:
        for layer in layers:
            layer._disable_adapters = True
        yield
    finally:
        for layer in layers:
            layer._disable_adapters = False


def merged_weights(model: nn.Module, device: torch.device | str = "cpu") -> dict[str, Tensor]:
    """The state dict that `model` would have with its adapters merged and its towers back. It stays as it is.

    A layer is merged only when its weights are read, and that is done on `device`.
    """
    if isinstance(model, ParkedTower):
        return merged_weights(model.parked[0], device)
    if isinstance(model, BaseTunerLayer | AuxiliaryTrainingWrapper):
        plain = model.get_base_layer() if isinstance(model, BaseTunerLayer) else model.original_module
        return {
            name: deferred(partial(_merged_weight, model, name, device), weight.shape, weight.dtype)
            for name, weight in plain.state_dict().items()
        }
    state = {name: tensor for name, tensor in model.state_dict().items() if "." not in name}
    for prefix, child in model.named_children():
        state |= {f"{prefix}.{name}": tensor for name, tensor in merged_weights(child, device).items()}
    return state


def _merge_when_read(parent: nn.Module) -> None:
    """Replace each adapted layer whose weights are still in their file by a plain one, which merges as it is read."""
    for name, layer in list(parent.named_children()):
        if not isinstance(layer, BaseTunerLayer):
            _merge_when_read(layer)
        elif any(isinstance(weight, Deferred) for weight in layer.get_base_layer().parameters()):
            plain = copy.deepcopy(layer.get_base_layer())
            for key, weight in plain.named_parameters():
                defer(weight, partial(_merged_weight, layer, key, "cpu"))
            setattr(parent, name, plain)


def _merged_weight(layer: Any, name: str, device: torch.device | str) -> Tensor:
    """One weight of the plain layer that computes what `layer` does, merged in fp32 in a copy on `device`."""
    copies = {id(weight): nn.Parameter(read(weight, device, torch.float32, copy=True)) for weight in layer.parameters()}
    layer = copy.deepcopy(layer, copies)
    if hasattr(layer, "unload_and_optionally_merge_module"):
        return layer.unload_and_optionally_merge_module(True, safe_merge=False, adapter_names=None).state_dict()[name]
    layer.merge()
    return layer.get_base_layer().state_dict()[name]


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
    weights = {path: layer.weight for path, layer in model.named_modules() if hasattr(layer, "weight")}
    for name in names:
        is_experts = name in _EXPERT_LAYERS and _has_experts(model)
        if not is_experts and not any(f".{path}".endswith(f".{name}") for path in weights):
            matrices = {path.rpartition(".")[2] for path, weight in weights.items() if getattr(weight, "ndim", 0) == 2}
            raise UserError(f"--lora_targets: the model has no layer {name}. It has {', '.join(sorted(matrices))}.")
    return names


def _has_experts(model: PreTrainedModel) -> bool:
    return any(name.endswith(".experts") for name, _ in model.named_modules())
