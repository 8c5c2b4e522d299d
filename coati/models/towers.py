"""Multimodal checkpoints: a text model in a wrapper, beside towers for images or sound that text never reaches."""

from typing import Any

from torch import nn
from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, PreTrainedConfig, PreTrainedModel

_READ_FOR_TEXT = {"gemma3n": ("embed_vision", "embed_audio")}


class ParkedTower(nn.Module):
    """Keeps a frozen tower out of the model's parameters, so that no engine trains, shards or moves it."""

    def __init__(self, tower: nn.Module) -> None:
        super().__init__()
        self.parked = (tower,)  # torch does not look into a tuple


def is_wrapper(config: PreTrainedConfig) -> bool:
    has_text_model = config.get_text_config() is not config and not getattr(config, "is_encoder_decoder", False)
    return has_text_model and type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING


def tower_names(model: PreTrainedModel) -> list[str]:
    """Among the children of `model.base_model`."""
    if not is_wrapper(model.config):
        return []
    text, children = model.base_model.get_decoder(), dict(model.base_model.named_children())
    if text not in children.values():
        return []
    for_text = _READ_FOR_TEXT.get(model.config.model_type, ())
    return [name for name, child in children.items() if child is not text and name not in for_text]


def park_towers(model: PreTrainedModel) -> None:
    for name in tower_names(model):
        tower = getattr(model.base_model, name)
        if not isinstance(tower, ParkedTower):
            setattr(model.base_model, name, ParkedTower(tower))


def has_parked_towers(model: PreTrainedModel) -> bool:
    return any(isinstance(child, ParkedTower) for child in model.base_model.children())


def restore_towers(model: PreTrainedModel) -> None:
    for name, child in model.base_model.named_children():
        if isinstance(child, ParkedTower):
            setattr(model.base_model, name, child.parked[0])


def towers(model: PreTrainedModel) -> list[nn.Module]:
    return [getattr(model.base_model, name) for name in tower_names(model)]


def towers_alone(model: PreTrainedModel) -> PreTrainedModel:
    """The base of `model`, with its towers back and nothing else in it. It can still give an image's features."""
    base, names = model.base_model, tower_names(model)
    restore_towers(model)
    for name in dict(base.named_children()).keys() - set(names):
        delattr(base, name)
    return base


def unread_layers(model: PreTrainedModel) -> list[nn.Module]:
    """The parts of a tower that no feature depends on: a pooling head, and whatever follows the layer that is read."""
    tower = towers(model)[0]
    parts = {name.rpartition(".")[2]: part for name, part in tower.named_modules()}
    read = getattr(model.config, "vision_feature_layer", None)
    if read is None:
        return [parts["head"]] if "head" in parts else []
    layers: Any = parts["layers"]
    states = range(len(layers) + 1)  # the first is the embeddings'
    last = max(states[index] for index in (read if isinstance(read, list) else [read]))
    return [*layers[last:], *(parts[name] for name in ("post_layernorm", "head") if name in parts)]
