"""Multimodal checkpoints: a text model in a wrapper, beside towers for images or sound that text never reaches."""

from torch import nn
from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, PreTrainedConfig, PreTrainedModel

PROCESSOR_FILES = (
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "chat_template.json",
)
_READ_FOR_TEXT = {"gemma3n": ("embed_vision", "embed_audio")}


class ParkedTower(nn.Module):
    """Keeps a tower out of the model's parameters, so that nothing trains it, shards it or moves it to a device."""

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


def restore_towers(model: PreTrainedModel) -> None:
    for name, child in model.base_model.named_children():
        if isinstance(child, ParkedTower):
            setattr(model.base_model, name, child.parked[0])
