"""Write a trained model as a folder that plain `transformers` loads."""

import json
import logging
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch
from peft import PeftModel
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedModel

from coati.deferred import defer, read, snapshot
from coati.errors import UserError, brief
from coati.models.lora import merge
from coati.models.network import Network, restore_dropout
from coati.models.origins import Stored, without_adapters
from coati.models.scorers import CriticNetwork
from coati.models.source import Source
from coati.models.towers import is_wrapper, restore_towers
from coati.models.weight_files import save_model

log = logging.getLogger(__name__)

Weights = Mapping[str, Tensor] | Iterable[tuple[str, Tensor]]
SENTENCEPIECE = "tokenizer.model"


def export(fresh: Network, trained: Weights, folder: Path, dtype: torch.dtype = torch.float32) -> None:
    """Save `fresh`, a newly built twin of the live model, with the `trained` weights in it. It is used up.

    The live model is never touched, so merging LoRA cannot disturb training, and frozen weights stay unrounded.
    Weights are read, merged and written a block at a time. `dtype` is that of the model; an adapter and its base stay
    in fp32.
    """
    model, source = fresh.model, fresh.source
    restore_dropout(fresh.transformer.config, source.config)
    trainable = {name: weight for name, weight in fresh.named_parameters() if weight.requires_grad}
    arriving = iter(trained.items() if isinstance(trained, Mapping) else trained)
    restore_towers(fresh.transformer)
    if isinstance(model, PeftModel):
        keeps_adapter = not isinstance(fresh, CriticNetwork)
        if keeps_adapter:
            _name_base(model, source, folder)  # before training is put in, which may have changed biases
        for name, weight in arriving:
            fresh.get_parameter(name).data = read(weight, dtype=torch.float32, copy=True)
        if keeps_adapter:
            _save_adapter(model, source, folder / "adapter")
        model = merge(model)
    else:
        _take_when_read(trainable, arriving)
    _save(model, source, folder, dtype)
    if isinstance(fresh, CriticNetwork):
        head = {name: read(weight) for name, weight in fresh.value_head.named_parameters()}
        save_file(head, folder / "value_head.safetensors")
    _follow_umask(folder)


def _take_when_read(trainable: Mapping[str, nn.Parameter], arriving: Iterator[tuple[str, Tensor]]) -> None:
    """Let each weight take its trained values only when it is written. They arrive in about that order."""
    early: dict[str, Tensor] = {}

    def take(name: str, untrained: Tensor) -> Tensor:
        while name not in early and (item := next(arriving, None)):
            early[item[0]] = item[1]
        return early.pop(name, untrained)

    for name, weight in trainable.items():
        defer(weight, partial(take, name, snapshot(weight)))


def _follow_umask(folder: Path) -> None:
    """safetensors makes files that only their owner can read. Give them the permissions of an ordinary new file."""
    for weights in folder.rglob("*.safetensors"):
        with suppress(OSError):  # some mounts fix the permissions of all their files
            shutil.copymode(folder / "config.json", weights)


def _name_base(model: PeftModel, source: Source, folder: Path) -> None:
    """An adapter must name a base that exists. One that exists nowhere else is written to `base`."""
    config, origin = model.active_peft_config, source.origin
    merged_into_base = source.adapter is not None and not getattr(model, "continues_adapter", False)
    if isinstance(origin, Stored) and not source.altered and not merged_into_base:
        config.base_model_name_or_path, config.revision = origin.name, origin.commit if origin.pinned else None
        return
    base = model.get_base_model()
    _save(base, source, folder / "base", torch.float32)
    config.base_model_name_or_path, config.revision = str((folder / "base").resolve()), None
    if config.init_lora_weights != "gaussian":
        config.init_lora_weights = True  # what PiSSA and its like do to the base is saved with it


def _save_adapter(model: PeftModel, source: Source, folder: Path) -> None:
    brought = getattr(model, "continues_adapter", False) and source.adapter and source.adapter.replaces_embeddings
    model.save_pretrained(folder, save_embedding_layers=bool(brought))
    save_tokenizer(source, folder)
    save_processor(source, folder)
    if source.classifies:  # what the base's own config.json does not know
        changes = {"num_labels": 1, "pad_token_id": source.config.get_text_config().pad_token_id}
        (folder / "base_config.json").write_text(json.dumps(changes), "utf-8")


def _save(model: PreTrainedModel, source: Source, folder: Path, dtype: torch.dtype) -> None:
    """Save `model` without any adapters that it has."""
    if model.can_generate():
        _make_saveable(model, sorted(source.stop_tokens))
    state = without_adapters(model.state_dict(keep_vars=True))
    is_multimodal = is_wrapper(model.config)
    if is_multimodal and model.can_generate() and isinstance(source.origin, Stored):  # such as Qwen3.5's draft head
        patterns = model._keys_to_ignore_on_load_unexpected or ()
        stored = source.origin.tensors()
        state = {name: stored[name] for name in stored if any(re.search(p, name) for p in patterns)} | state
    save_model(model, state, folder, dtype)
    save_tokenizer(source, folder)
    if is_multimodal:
        save_processor(source, folder)


def save_processor(source: Source, folder: Path) -> None:
    """Copy a multimodal model's processor, with the run's image size. It shares the tokenizer's chat template."""
    files = source.processor_files() if source.reads_images else []
    for file in files:
        shutil.copyfile(file, folder / file.name)
    if files and source.max_image_pixels is not None:
        source.processor.save_changes(folder)


def _make_saveable(model: PreTrainedModel, stops: list[int]) -> None:
    """Make `generate` stop where coati does."""
    try:
        model.generation_config.validate(strict=True)
    except ValueError:  # transformers loads contradictory settings, but refuses to save them
        model.generation_config = GenerationConfig.from_model_config(model.config)
    model.generation_config.eos_token_id = stops if len(stops) > 1 else stops[0]


def save_tokenizer(source: Source, folder: Path) -> None:
    """transformers writes only tokenizer.json, but llama.cpp converts Gemma and others from the SentencePiece file."""
    tokenizer = source.tokenizer
    tokenizer.save_pretrained(folder)
    original = _sentencepiece_file(source)
    if original is None:
        return
    shutil.copyfile(original, folder / SENTENCEPIECE)
    # That file lacks the added tokens, and does not say which are control tokens. llama.cpp looks for both here.
    config_file = folder / "tokenizer_config.json"
    config = json.loads(config_file.read_text("utf-8"))
    added = tokenizer.added_tokens_decoder
    config["added_tokens_decoder"] = {index: token.__getstate__() for index, token in added.items()}
    config_file.write_text(json.dumps(config, indent=2, ensure_ascii=False) + "\n", "utf-8")


def _sentencepiece_file(source: Source) -> Path | None:
    """Look for the file where the tokenizer came from, which need not be where the weights came from."""
    try:
        if source.tokenizer_print:
            location = source.tokenizer.name_or_path
            return Stored.find(location, location).file(SENTENCEPIECE) if location else None
        places = filter(None, [source.adapter.stored if source.adapter else None, source.origin])
        return next(filter(None, (place.file(SENTENCEPIECE) for place in places)), None)
    except (UserError, OSError, ValueError) as error:  # a hub that cannot be reached must not cost the trained model
        log.warning("The tokenizer is saved without any %s, which llama.cpp may need: %s.", SENTENCEPIECE, brief(error))
        return None
