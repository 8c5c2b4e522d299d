"""Frozen linear layers in 8 or 4 bits, in the formats of bitsandbytes.

Only weights are rounded. LLM.int8 rounds activations too, by rules under which a row's result depends on its batch.
"""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from coati.deferred import read
from coati.errors import UserError
from coati.strategies.loading import blocks, move_buffers
from coati.strategies.spec import ModelSpec

BLOCK = 64  # weights that share a scale, in 4 bits
SHARDING = ("fsdp", "colossalai_gemini", "deepspeed_zero3")


def check_quantization(strategy: str, frozen_models: str, frozen: bool) -> None:
    _bitsandbytes()
    check_unsharded(strategy, frozen_models, frozen)


def check_unsharded(strategy: str, frozen_models: str, frozen: bool) -> None:
    if frozen and frozen_models == "shard":
        raise UserError("--frozen_models shard cannot split quantized weights. Set it to replicate or offload.")
    if not frozen and strategy in SHARDING:
        cure = "Choose ddp or a ZeRO stage below 3, or leave --quantize out"
        raise UserError(f"--strategy {strategy} cannot split quantized weights. {cure}.")


def build_quantized(model: ModelSpec, width: str, device: torch.device, frozen: bool, is_sent: bool) -> nn.Module:
    """Build `model` with quantized layers. It still builds the exact weights itself, for an export to merge into.

    Each layer goes to `device` as soon as it is quantized, unless the model `is_sent` to other ranks from the host.
    """
    module = model.build()
    for parent, name in _places(module, width, frozen):
        setattr(parent, name, layer := QuantizedLinear(getattr(parent, name), width, device))
        move_buffers(layer, torch.device("cpu") if is_sent else device)
    return module


def packed_bytes(module: nn.Module, width: str, frozen: bool) -> dict[Tensor, int]:
    """The weights that would be quantized, and the bytes of each one's codes and scales."""
    sizes = {}
    for layer in (getattr(parent, name) for parent, name in _places(module, width, frozen)):
        values, rows = layer.weight.numel(), layer.weight.shape[isinstance(layer, Conv1D)]
        sizes[layer.weight] = values + 4 * rows if width == "8bit" else -(-values // BLOCK) * (BLOCK // 2 + 4)
    return sizes


def _places(module: nn.Module, width: str, frozen: bool) -> list[tuple[nn.Module, str]]:
    places = [
        (parent, name)
        for block in blocks(module)
        for parent in block.modules()
        for name, layer in parent.named_children()
        if isinstance(layer, nn.Linear | Conv1D) and (frozen or not layer.weight.requires_grad)
    ]
    if not places:
        raise UserError(f"The model's blocks have no frozen linear layer to hold in {width}. Do not quantize it.")
    return list(dict.fromkeys(places))


class QuantizedLinear(nn.Module):
    """Its codes are buffers, which engines neither round nor optimize."""

    codes: Tensor
    scales: Tensor

    def __init__(self, layer: nn.Linear, width: str, device: torch.device) -> None:
        super().__init__()
        weight = read(layer.weight)
        weight = (weight.T if isinstance(layer, Conv1D) else weight).contiguous()
        self.width, self.shape, self.bias = width, weight.shape, layer.bias
        if width == "8bit":  # on the host, because the GPU's kernel takes only fp16
            codes, scales, _ = _bitsandbytes().int8_vectorwise_quant(weight)
        else:  # in whole blocks, because any other shape misses the CPU's kernel
            flat = nn.functional.pad(weight.to(device).flatten(), (0, -weight.numel() % BLOCK))
            codes, state = _bitsandbytes().quantize_4bit(flat.view(-1, BLOCK), blocksize=BLOCK, quant_type="nf4")
            scales = state.absmax
        self.register_buffer("codes", codes, persistent=False)
        self.register_buffer("scales", scales, persistent=False)

    @property
    def weight(self) -> Tensor:
        """For the few models that read a layer's weight instead of calling it."""
        return self.unpacked(torch.float32)

    def unpacked(self, dtype: torch.dtype) -> Tensor:
        """[out, in]"""
        if self.width == "8bit":  # on a GPU one kernel, which rounds as it writes and makes no fp32 copy
            return torch.mul(self.codes, self.scales[:, None] / 127, out=torch.empty_like(self.codes, dtype=dtype))
        bnb = _bitsandbytes()
        state = bnb.QuantState(self.scales, (len(self.scales), BLOCK), blocksize=BLOCK, quant_type="nf4", dtype=dtype)
        return bnb.dequantize_4bit(self.codes, state).flatten()[: self.shape.numel()].view(self.shape)

    def forward(self, inputs: Tensor) -> Tensor:
        kind = inputs.device.type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else inputs.dtype
        return _Product.apply(inputs.to(dtype), self)


class _Product(torch.autograd.Function):
    """Unpacks the weight again for the backward pass. Autograd would keep every layer's until then."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, layer: QuantizedLinear) -> Tensor:
        ctx.layer = layer
        bias = None if layer.bias is None else layer.bias.to(inputs.dtype)
        return nn.functional.linear(inputs, layer.unpacked(inputs.dtype), bias)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return gradients[0] @ ctx.layer.unpacked(gradients[0].dtype), None


def _bitsandbytes() -> ModuleType:
    try:
        from bitsandbytes import functional
    except ImportError:
        raise UserError("Quantized weights need bitsandbytes. Install it with: pip install bitsandbytes") from None
    return functional
