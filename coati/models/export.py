"""Write a trained model as a folder that plain `transformers` loads."""

import json
from collections.abc import Mapping
from pathlib import Path

import torch
from peft import PeftModel
from safetensors.torch import save_file
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel

from coati.models.critic import CriticNetwork
from coati.models.network import Network


def export(fresh: Network, trained: Mapping[str, Tensor], folder: Path) -> None:
    """Save `fresh`, a newly built twin of the live model, with the `trained` weights in it.

    The live model is never touched, so merging LoRA cannot disturb training, and frozen weights stay unrounded.
    """
    parameters = dict(fresh.named_parameters())
    with torch.no_grad():
        for name, weight in trained.items():
            parameters[name].copy_(weight)
    fresh.transformer.config.update(fresh.dropout_rates)
    model = fresh.model
    if isinstance(model, PeftModel):
        if not isinstance(fresh, CriticNetwork):
            _save_adapter(fresh, folder)
        model = model.merge_and_unload()
    _save(model, fresh, folder)
    if isinstance(fresh, CriticNetwork):
        save_file(fresh.value_head.state_dict(), folder / "value_head.safetensors")


def _save_adapter(network: Network, folder: Path) -> None:
    source, base = network.source, network.source.weights
    if source.altered:  # the adapter must name a base that exists
        base = str((folder / "base").resolve())
        _save(source.load(), network, folder / "base")
    network.model.active_peft_config.base_model_name_or_path = base
    network.model.save_pretrained(folder / "adapter", save_embedding_layers=False)
    source.tokenizer.save_pretrained(folder / "adapter")
    if source.classifies:  # what the base's own config.json does not know
        changes = {"num_labels": 1, "pad_token_id": source.config.pad_token_id}
        (folder / "adapter" / "base_config.json").write_text(json.dumps(changes), "utf-8")


def _save(model: PreTrainedModel, network: Network, folder: Path) -> None:
    if model.can_generate():
        _make_saveable(model, sorted(network.source.stop_tokens))
    model.save_pretrained(folder)
    network.source.tokenizer.save_pretrained(folder)


def _make_saveable(model: PreTrainedModel, stops: list[int]) -> None:
    """Make `generate` stop where coati does."""
    try:
        model.generation_config.validate(strict=True)
    except ValueError:  # transformers loads contradictory settings, but refuses to save them
        model.generation_config = GenerationConfig.from_model_config(model.config)
    model.generation_config.eos_token_id = stops if len(stops) > 1 else stops[0]
