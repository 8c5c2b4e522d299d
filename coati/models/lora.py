"""LoRA, through peft."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from peft import LoraConfig, PeftConfig, PeftModel, get_peft_model
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from coati.errors import UserError, brief


def add_lora(
    model: PreTrainedModel, targets: Sequence[str] | str, rank: int, alpha: float, task: str | None, heads: list[str]
) -> PeftModel:
    """Freeze `model` except for `heads`, and add adapters that change nothing yet."""
    config = LoraConfig(
        r=rank,
        lora_alpha=alpha,
        target_modules=targets if isinstance(targets, str) else list(targets),
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
        modules_to_save=heads or None,
        task_type=task,
    )
    try:
        return get_peft_model(model, config)
    except ValueError as error:
        cure = "Leave --lora_rank out, or name other layers in a family of your own (--plugin)"
        raise UserError(f"peft cannot add LoRA to this model: {brief(error)}. {cure}.") from None


def base_of_adapter(adapter: Path) -> str:
    beside = adapter.resolve().parent / "base"  # where a run keeps a base that exists nowhere else
    named = json.loads((adapter / "adapter_config.json").read_text("utf-8"))["base_model_name_or_path"]
    return str(beside) if Path(named).name == "base" and (beside / "config.json").exists() else named


def merge_adapter(base: PreTrainedModel, adapter: Path) -> tuple[PreTrainedModel, list[str]]:
    """The merged model, and the names of the heads that the adapter brought with it."""
    config = PeftConfig.from_pretrained(adapter)
    config.task_type = None  # a language model's adapter may start a reward model
    adapted = PeftModel.from_pretrained(base, adapter, config=config, torch_device="cpu")
    return adapted.merge_and_unload().requires_grad_(), list(config.modules_to_save or ())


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


def merged_weights(model: nn.Module) -> dict[str, Tensor]:
    """The state dict that `model` would have with its adapters merged. It stays as it is."""
    state = {name.replace(".base_layer.", "."): own for name, own in model.state_dict().items() if "lora_" not in name}
    for name, layer in model.named_modules():
        if isinstance(layer, LoraLayer):
            state[f"{name}.weight"] = state[f"{name}.weight"] + layer.get_delta_weight(layer.active_adapters[0])
    return state
