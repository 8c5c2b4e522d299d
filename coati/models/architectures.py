"""Which class of `transformers` holds a model, and where its heads are."""

import copy
from functools import cache
from typing import Any

import torch
from transformers import (
    MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    MODEL_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.conversion_mapping import get_checkpoint_conversion_mapping, register_checkpoint_conversion_mapping
from transformers.modeling_layers import GenericForSequenceClassification

from coati.models.towers import is_wrapper


def language_model_class(config: PreTrainedConfig, given: type[PreTrainedModel] | None = None) -> Any:
    """`given` is the class of a loaded model, which is kept if it has the right head."""
    if given and given.can_generate() and given.config_class is type(config):
        return given
    saved_as_text = any(name.endswith("ForCausalLM") for name in config.architectures or ())
    # Llama 4's wrapper has no backbone apart from its head.
    whole = is_wrapper(config) and not saved_as_text and config.model_type != "llama4"
    return AutoModelForImageTextToText if whole else AutoModelForCausalLM


def classifier_class(config: PreTrainedConfig, given: type[PreTrainedModel] | None = None) -> Any:
    if given and given.__name__.endswith("SequenceClassification"):
        return given
    is_remote = "AutoModelForSequenceClassification" in getattr(config, "auto_map", {})
    if is_remote or type(config) in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING or type(config) not in MODEL_MAPPING:
        return AutoModelForSequenceClassification
    return _classifier_over(MODEL_MAPPING[type(config)])


@cache
def _classifier_over(backbone: type[PreTrainedModel]) -> type[PreTrainedModel]:
    """What transformers would write for this family: its generic head on the family's base class."""
    family = next(kind for kind in backbone.__mro__ if kind.__name__.endswith("PreTrainedModel"))
    members = {
        "__module__": backbone.__module__,  # transformers reads there which kinds of attention the family takes
        "base_model_prefix": backbone.base_model_prefix or "model",
        "config_class": backbone.config_class,
        "__reduce__": lambda self: (_empty_classifier, (backbone,), self.__getstate__()),  # no module has this class
    }
    stem = backbone.__name__.removesuffix("Model")
    name = f"{stem}ForSequenceClassification"
    if renamings := get_checkpoint_conversion_mapping(f"{stem}ForConditionalGeneration"):  # as for Qwen2.5-VL's files
        register_checkpoint_conversion_mapping(name, renamings, overwrite=True)
    return type(name, (GenericForSequenceClassification, family), members)


def _empty_classifier(backbone: Any) -> PreTrainedModel:
    return object.__new__(_classifier_over(backbone))


def from_config(kind: Any, config: PreTrainedConfig, trust_remote_code: bool) -> PreTrainedModel:
    """A model with random weights in fp32. `kind` is a model's class or an auto class."""
    config = copy.deepcopy(config)
    if issubclass(kind, PreTrainedModel):
        return kind._from_config(config, dtype=torch.float32)
    return kind.from_config(config, dtype=torch.float32, trust_remote_code=trust_remote_code)


def head_names(model: PreTrainedModel) -> list[str]:
    """The modules that sit on top of the backbone's hidden states."""
    names = [
        name
        for name, child in model.named_children()
        if child is not model.base_model and any(True for _ in child.parameters())
    ]
    if getattr(model.base_model, "pooler", None) is not None:
        names.append(f"{model.base_model_prefix}.pooler")
    return names
