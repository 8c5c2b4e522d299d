"""An adapter that was trained before: read it, and put it on its base."""

import copy
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftConfig, PeftModel, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
from peft.tuners.tuners_utils import BaseTunerLayer
from safetensors.torch import load_file
from torch import Tensor
from transformers import PreTrainedModel

from coati.errors import UserError
from coati.models import fingerprints
from coati.models.origins import Stored
from coati.models.towers import has_parked_towers, park_towers, restore_towers, tower_names

_PREFIX = "base_model.model."  # peft's, before each name in the model
_HEADS = ("lm_head", "embed_out", "score", "classifier")
_EMBEDDINGS = re.compile(
    r"\.(embed_tokens|embed_in|embed_out|wte|word_embeddings|lm_head)\.(\w+\.)*(?<!lora_[AB]\.)weight$"
)
_SECOND_COPY = ".modules_to_save."  # peft saves these twice along with embeddings


@dataclass(frozen=True)
class Adapter:
    config: PeftConfig
    tensors: Mapping[str, Tensor]  # under the names in peft's files
    stored: Stored | None = None  # None: it came with a loaded model

    @staticmethod
    def read(stored: Stored, label: str) -> "Adapter":
        if file := stored.file("adapter_model.safetensors"):
            tensors = load_file(file)
        elif file := stored.file("adapter_model.bin"):
            tensors = torch.load(file, "cpu", weights_only=True)
        else:
            raise UserError(f"{label} has no adapter_model.safetensors. Save the adapter again.")
        config = stored.read(PeftConfig)
        if config.is_prompt_learning:
            raise UserError(f"{label} is a learned prompt ({config.peft_type.value}). Give a LoRA adapter or a model.")
        if getattr(config, "alora_invocation_tokens", None):
            raise UserError(f"{label} acts only after its invocation tokens (aLoRA). Give a plain LoRA adapter.")
        return Adapter(config, {name: tensor.clone() for name, tensor in tensors.items()}, stored)

    @staticmethod
    def of(model: Any, label: str) -> "Adapter":
        """That of a `PeftModel`, or of a `transformers` model that has loaded one itself."""
        names = list(model.peft_config)
        config = copy.deepcopy(model.peft_config[names[0]])
        if len(names) > 1:
            raise UserError(f"{label} has the adapters {', '.join(names)}. Keep one, with delete_adapter().")
        if not isinstance(config, LoraConfig):
            raise UserError(f"{label} has a {config.peft_type.value} adapter, not LoRA. Call merge_and_unload() first.")
        layers = [layer for layer in model.modules() if isinstance(layer, BaseTunerLayer)]
        if any(layer.merged or layer.disable_adapters for layer in layers):
            raise UserError(f"{label} has its adapter merged or disabled. Undo that, or unload the adapter.")
        if config.init_lora_weights not in (True, "gaussian"):
            config.init_lora_weights = True  # what PiSSA and its like do to the base is done already
        saved = get_peft_model_state_dict(model, adapter_name=names[0], save_embedding_layers=False)
        prefix = "" if isinstance(model, PeftModel) else _PREFIX
        return Adapter(config, {prefix + name: tensor.detach().to("cpu", copy=True) for name, tensor in saved.items()})

    @property
    def base(self) -> str:
        """A folder, NAME or NAME@REVISION."""
        named = self.config.base_model_name_or_path or ""
        if self.stored and self.stored.folder and Path(named).name == "base":
            beside = self.stored.folder.parent / "base"  # where a run keeps a base that exists nowhere else
            if (beside / "config.json").exists():
                return str(beside)
        return f"{named}@{self.config.revision}" if self.config.revision and not Path(named).exists() else named

    @property
    def embeddings(self) -> int | None:
        """The size of the vocabulary, if it brings embeddings."""
        return next((len(tensor) for name, tensor in self.tensors.items() if _EMBEDDINGS.search(name)), None)

    @property
    def replaces_embeddings(self) -> bool:
        """Whether it brings embeddings that it does not train."""
        trained = [*(self.config.modules_to_save or ()), *(getattr(self.config, "modules_to_tie", None) or ())]
        brought = {found[1] for name in self.tensors if (found := _EMBEDDINGS.search(name))}
        return bool(brought - {name.rpartition(".")[2] for name in trained})

    def fingerprint(self) -> str:
        """Where its base is kept does not count."""
        if self.stored and (file := self.stored.file("adapter_config.json")):
            settings = json.loads(file.read_text("utf-8")) | {"base_model_name_or_path": None}
            return fingerprints.digest(sorted(settings.items()), self.stored.fingerprint())
        scale = [getattr(self.config, name) for name in ("r", "lora_alpha", "use_rslora", "alpha_pattern")]
        return fingerprints.digest(scale, fingerprints.of_tensors(self.tensors))

    def base_config(self) -> dict[str, Any]:
        """What the base's own config.json does not know."""
        if self.stored and (file := self.stored.file("base_config.json")):
            return json.loads(file.read_text("utf-8"))
        score = self.tensors.get(f"{_PREFIX}score.weight")
        return {} if score is None else {"num_labels": len(score)}

    def brings(self, name: str) -> bool:
        """Whether it holds the model's weight `name` whole."""
        return _PREFIX + name in self.tensors

    def attach(
        self, model: PreTrainedModel, label: str, task: str | None = None, heads: Sequence[str] = ()
    ) -> PeftModel:
        """`model` with this adapter on it, ready to train. So are `heads`, even if it has none."""
        were_parked = has_parked_towers(model)
        restore_towers(model)
        config, tensors = self._fitted_to(model)
        config.task_type, config.inference_mode, config.base_model_name_or_path = task, False, None
        config.modules_to_save = list(dict.fromkeys([*(config.modules_to_save or ()), *heads])) or None
        new_heads = {
            f"{_PREFIX}{head}.{name}": weight.detach()
            for head in heads
            for name, weight in model.get_submodule(head).named_parameters()
        }
        adapted = get_peft_model(model, config)
        if model.device.type != "meta":
            _load(adapted, new_heads | tensors, label)
        if were_parked:
            park_towers(model)
        adapted.continues_adapter = True  # so its base has no earlier adapter merged into it
        return adapted

    def _fitted_to(self, model: PreTrainedModel) -> tuple[Any, dict[str, Tensor]]:
        """Its config and tensors, for a model that may have another head, or a wrapper around the text model."""
        config: Any = copy.deepcopy(self.config)
        absent = tuple(f"{_PREFIX}{head}." for head in _HEADS if not hasattr(model, head))
        names = [name for name in self.tensors if not name.startswith(absent) and _SECOND_COPY not in name]
        tensors = {name: self.tensors[name] for name in names}
        if getattr(config, "init_lora_weights", True) is False:
            config.init_lora_weights = True  # a layer that the file lacks must change nothing
        if not tower_names(model):
            return config, tensors
        text = model.get_decoder()
        path = next(name for name, module in model.named_modules() if module is text)
        unwrapped = re.compile(rf"^({re.escape(_PREFIX)})?model\.(?=({'|'.join(dict(text.named_children()))})\.)")
        if not isinstance(config.target_modules, str | None):
            config.target_modules = {unwrapped.sub(rf"{path}.", name) for name in config.target_modules}
        return config, {unwrapped.sub(rf"\1{path}.", name): tensor for name, tensor in tensors.items()}


def _load(adapted: PeftModel, tensors: Mapping[str, Tensor], label: str) -> None:
    """peft passes over weights that have no place in the model, and over some adapters whole."""
    cure = "Check that the base named in its adapter_config.json is the one that it was trained on"
    try:
        unplaced = set_peft_model_state_dict(adapted, dict(tensors)).unexpected_keys
    except RuntimeError as error:
        raise UserError(f"{label} does not fit its base: {str(error).splitlines()[-1].strip()} {cure}.") from None
    if unplaced:
        raise UserError(f"{label} has weights for layers that its base lacks, such as {unplaced[0]}. {cure}.")
