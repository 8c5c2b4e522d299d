"""LoRA, through peft."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from peft import LoraConfig, PeftModel, get_peft_model
from peft.tuners.lora import LoraLayer
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D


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
    return get_peft_model(model, config)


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
