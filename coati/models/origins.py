"""Where weights are kept: in a folder, on the hub, or in a model that the user has loaded."""

import copy
import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion
from transformers.utils.hub import cached_file, extract_commit_hash

from coati.config.options import could_be_hub_name
from coati.deferred import read
from coati.errors import UserError
from coati.models import fingerprints
from coati.models.weight_files import deferred_copy, deferred_tensors

Report = Mapping[str, Any]  # transformers' list of missing and mismatched weights


@dataclass(frozen=True)
class Stored:
    """A folder, or one commit of a model on the hub."""

    name: str
    commit: str | None = None
    pinned: bool = False  # the user named a revision

    @staticmethod
    def find(location: str | Path, label: str) -> "Stored":
        """`location` is a folder, NAME or NAME@REVISION."""
        path = Path(location)
        if os.path.isfile(path):
            raise UserError(f"{label} is a file. Give the folder that holds config.json and the weights.")
        if os.path.exists(path):
            return Stored(str(path.resolve()))
        name, _, revision = str(location).partition("@")
        if not could_be_hub_name(name) or path.suffix in (".pt", ".bin"):
            raise UserError(f"{label}: there is no such folder. Check the path.")
        if os.path.exists(name):
            raise UserError(f"{label}: a folder has no revisions. Leave @{revision} out.")
        wanted = Stored(name, revision or "main")
        found = wanted.file("config.json") or wanted.file("adapter_config.json")
        found = found or cached_file(name, "config.json", revision=wanted.commit)  # for the hub's own reason
        return Stored(name, extract_commit_hash(str(found), None) or wanted.commit, pinned=bool(revision))

    @property
    def folder(self) -> Path | None:
        return None if self.commit else Path(self.name)

    def file(self, name: str) -> Path | None:
        """A local copy of one of its files, if it has that."""
        if self.folder:
            return self.folder / name if (self.folder / name).is_file() else None
        found = cached_file(self.name, name, revision=self.commit, _raise_exceptions_for_missing_entries=False)
        return Path(found) if found else None

    def read(self, kind: Any, **options: Any) -> Any:
        """`kind` is a class of transformers' with `from_pretrained`."""
        return kind.from_pretrained(self.name, **({"revision": self.commit} if self.commit else {}), **options)

    def tensors(self) -> dict[str, Tensor]:
        """All the tensors in its weight files, which are read when they are needed."""
        for name in ("model.safetensors", "pytorch_model.bin"):
            files = [self.file(name)]
            if not files[0] and (index := self.file(f"{name}.index.json")):
                shards = sorted(set(json.loads(index.read_text("utf-8"))["weight_map"].values()))
                files = [self.file(shard) for shard in shards]
            if all(files):
                return {key: tensor for file in filter(None, files) for key, tensor in deferred_tensors(file).items()}
        return {}

    def fingerprint(self) -> str:
        return fingerprints.of_folder(self.folder) if self.folder else str(self.commit)

    def generation_config(self) -> GenerationConfig | None:
        try:
            return self.read(GenerationConfig)
        except (OSError, ValueError):
            return None

    def load(self, kind: Any, config: PreTrainedConfig, trust_remote_code: bool) -> tuple[PreTrainedModel, Report]:
        if not is_quantized(config) and (tensors := self.tensors()):
            config.name_or_path = self.name
            return _assembled(kind, config, tensors, self.generation_config(), trust_remote_code)
        # transformers unpacks quantized weights itself, and has its own words for files that are missing.
        model, report = self.read(kind, config=config, trust_remote_code=trust_remote_code, **_LOADING)
        for tensor in (*model.parameters(), *model.buffers()):
            if not tensor.untyped_storage().resizable():  # it is mapped from a file, which may be written again
                tensor.data = tensor.data.clone()
        return model, report


@dataclass(frozen=True)
class InMemory:
    """A model of the user's. Its tensors are shared, and only ever read."""

    kind: type[PreTrainedModel]
    config: PreTrainedConfig
    tensors: Mapping[str, Tensor]
    generation: GenerationConfig | None

    @staticmethod
    def of(model: PreTrainedModel, label: str) -> "InMemory":
        if getattr(model, "hf_quantizer", None) is not None:
            raise UserError(f"{label} is quantized. Load it without that, and ask coati for it with --quantize.")
        tensors = without_adapters(model.state_dict())
        if any(tensor.is_meta or type(tensor) is not Tensor for tensor in tensors.values()):
            raise UserError(f"{label} has weights that are offloaded, sharded or empty. Give its name or its folder.")
        config = copy.deepcopy(model.config)
        config._attn_implementation = None  # the user's may need a GPU or half precision
        return InMemory(type(model), config, tensors, copy.deepcopy(getattr(model, "generation_config", None)))

    def file(self, name: str) -> Path | None:
        """One of the files that it was loaded from, if they can still be found."""
        with suppress(UserError, OSError, ValueError):
            return Stored.find(self.config.name_or_path, "").file(name) if self.config.name_or_path else None
        return None

    def fingerprint(self) -> str:
        return fingerprints.digest(fingerprints.of_config(self.config), fingerprints.of_tensors(self.tensors))

    def generation_config(self) -> GenerationConfig | None:
        return self.generation

    def load(self, kind: Any, config: PreTrainedConfig, trust_remote_code: bool) -> tuple[PreTrainedModel, Report]:
        """As if it had been saved and read again."""
        with torch.device("meta"), torch.random.fork_rng(devices=[]):
            twin = self.kind(copy.deepcopy(self.config))
        saved = revert_weight_conversion(twin, dict(self.tensors))
        copies = {name: deferred_copy(tensor) for name, tensor in saved.items()}
        return _assembled(kind, config, copies, copy.deepcopy(self.generation), trust_remote_code)

    def __getstate__(self) -> dict[str, Any]:
        """Another process may lack the device."""
        return {**vars(self), "tensors": {name: tensor.cpu() for name, tensor in self.tensors.items()}}


# With the hub's kernels on, each call of `train` or `eval` resets the layers' `forward`, also where coati has set it.
_LOADING = {"dtype": torch.float32, "output_loading_info": True, "ignore_mismatched_sizes": True, "use_kernels": False}


def without_adapters(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The state dict of the model under peft's layers."""
    added = re.compile(r"\.(lora_|modules_to_save\.|trainable_tokens_)")
    wrapping = re.compile(r"\.(base_layer|original_module|token_adapter)(?=\.)")
    return {wrapping.sub("", name): tensor for name, tensor in state.items() if not added.search(name)}


def is_quantized(config: PreTrainedConfig) -> bool:
    """Whether the files hold quantized weights, which are read whole."""
    return bool(getattr(config, "quantization_config", None))


def _assembled(
    kind: Any,
    config: PreTrainedConfig,
    tensors: dict[str, Tensor],
    generation: GenerationConfig | None,
    trust_remote_code: bool,
) -> tuple[PreTrainedModel, Report]:
    """The model that these tensors of a file make. Its parameters are still deferred."""
    name = config.name_or_path
    if not issubclass(kind, PreTrainedModel):  # an auto class wants a name
        with torch.device("meta"), torch.random.fork_rng(devices=[]):
            empty = kind.from_config(config, trust_remote_code=trust_remote_code)
        kind, config = type(empty), empty.config
    model, report = kind.from_pretrained(
        None, config=config, state_dict=tensors, generation_config=generation, **_LOADING
    )
    model.name_or_path = model.config.name_or_path = name
    for buffer in model.buffers():
        buffer.data = read(buffer)
    return model, report
