"""Read the state-dict files that ColossalChat saves. Only tensors are unpickled, so a file can run no code."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from coati.errors import UserError

# Buffers that older versions of transformers saved, and layers that only a bare backbone has.
_IGNORED = re.compile(r"(\.attn\.bias|\.masked_bias|\.position_ids|\.inv_freq)$|(^|\.)pooler\.")


class StateDictFile:
    """An actor, or a backbone with a `value_head`; whole, or with unmerged `loralib` weights."""

    def __init__(self, path: str | Path, flag: str, lora_alpha: float) -> None:
        self.path, self.label, self.lora_alpha = Path(path), f"{flag} {path}", lora_alpha
        if not os.path.isfile(path):
            raise UserError(f"{self.label}: there is no such file. Check the path.")

    def value_head(self) -> tuple[Tensor, Tensor]:
        """The weight [1, H] and the bias [1]."""
        state = self._read()
        if "value_head.weight" not in state:
            raise UserError(f"{self.label} has no trained head (value_head.weight is missing). Give a reward model.")
        weight = state["value_head.weight"].float()
        if "value_head.lora_A" in state:
            weight = weight + self._update(state, "value_head")
        return weight, state.get("value_head.bias", torch.zeros(1)).float()

    @torch.no_grad()
    def load_into(self, model: PreTrainedModel, backbone_only: bool) -> None:
        state = {key: value for key, value in self._read().items() if not key.startswith("value_head.")}
        target = model.base_model if backbone_only else model
        state = _without_prefix(state, target.state_dict())
        embeddings = next(name for name, part in target.named_modules() if part is target.get_input_embeddings())
        if (saved := state.get(f"{embeddings}.weight")) is not None and len(saved) > model.config.vocab_size:
            model.resize_token_embeddings(len(saved), mean_resizing=False)  # ColossalChat adds a pad token to LLaMA
        expected = target.state_dict()
        state = {key: value for key, value in state.items() if _weight_of(key) in expected or not _IGNORED.search(key)}
        adapted = [key.removesuffix(".lora_A") for key in state if key.endswith(".lora_A")]
        weights = {key: value for key, value in state.items() if not key.endswith((".lora_A", ".lora_B"))}
        misfits = [key for key, value in weights.items() if key not in expected or value.shape != expected[key].shape]
        misfits += [name for name in adapted if f"{name}.weight" not in expected]
        if any(value.ndim > 1 for value in weights.values()) or not adapted:  # else it holds adapters alone
            misfits += [
                name for name, _ in target.named_parameters() if name not in weights and not _IGNORED.search(name)
            ]
        if misfits:
            raise UserError(
                f"{self.label} does not fit the model, at {misfits[0]}. Name the model that it was trained from."
            )
        target.load_state_dict(weights, strict=False)
        for name in adapted:
            self._merge(target, name, self._update(state, name))

    def _merge(self, target: nn.Module, name: str, update: Tensor) -> None:
        layer = target.get_submodule(name)
        update = update.T if isinstance(layer, Conv1D | nn.Embedding) else update
        weight = layer.get_parameter("weight")
        if update.shape != weight.shape:
            raise UserError(f"{self.label}: the LoRA weights of {name} do not fit it. Merge them before saving.")
        if sum(other is weight for _, other in target.named_parameters(remove_duplicate=False)) > 1:
            layer.weight = weight = nn.Parameter(weight.clone())  # an adapter changes only one of two tied layers
            target.config.tie_word_embeddings = False  # type: ignore[union-attr]
        weight.add_(update)

    def _update(self, state: Mapping[str, Tensor], name: str) -> Tensor:
        down, up = state[f"{name}.lora_A"].float(), state.get(f"{name}.lora_B", torch.empty(0, 0)).float()
        if down.ndim != 2 or up.shape[1:] != down.shape[:1]:
            raise UserError(f"{self.label}: the LoRA weights of {name} are of another kind. Merge them before saving.")
        return up @ down * (self.lora_alpha / len(down))

    def _read(self) -> dict[str, Tensor]:
        cure = "Save one with torch.save(model.state_dict(), ...)"
        refusal = UserError(f"{self.label} is not a file of tensors alone. {cure}.")
        try:
            is_safetensors = self.path.suffix == ".safetensors"
            state = load_file(self.path) if is_safetensors else torch.load(self.path, "cpu", weights_only=True)
            if all(isinstance(value, Tensor) for value in state.values()):
                return {key.removeprefix("module."): value for key, value in state.items()}
        except Exception as error:  # what a damaged pickle raises depends on its bytes
            raise refusal from error
        raise refusal


def _without_prefix(state: dict[str, Tensor], expected: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """ColossalChat's classes keep the model in `.model`, and so do some families themselves."""
    candidates = [state, {key.removeprefix("model."): value for key, value in state.items()}]
    return max(candidates, key=lambda keys: sum(_weight_of(key) in expected for key in keys))


def _weight_of(key: str) -> str:
    return re.sub(r"\.lora_[AB]$", ".weight", key)
