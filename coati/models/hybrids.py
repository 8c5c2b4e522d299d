"""The recurrent layers of hybrid models, written so that a `Recurrence` can keep packed rows apart.

transformers has no plug for these, as it has for attention. So each layer gets a `forward` of coati's, which uses the
layer's own weights, and which a trial holds against the layer's own `forward` before any run relies on it.
"""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.nn.functional import silu, softplus

from coati.models.delta_rule import Tokens
from coati.models.recurrence import Recurrence

# For each model type, what its config calls the recurrent layers.
RECURRENT_LAYERS = {
    **dict.fromkeys(("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"), "linear_attention"),
    **dict.fromkeys(("lfm2", "lfm2_moe"), "conv"),
}


def _gated_delta_net(layer: Any, hidden: Tensor, recurrence: Recurrence) -> Tensor:
    """Qwen's layer: a short convolution, the gated delta rule, and a gated norm. [B, L, H] -> [B, L, H]"""
    if hasattr(layer, "in_proj_qkvz"):  # Qwen3-Next interleaves the projections
        *parts, gate, write, decay = layer.fix_query_key_value_ordering(
            layer.in_proj_qkvz(hidden), layer.in_proj_ba(hidden)
        )
        mixed = torch.cat([part.flatten(2) for part in parts], -1)
    else:
        mixed, gate = layer.in_proj_qkv(hidden), layer.in_proj_z(hidden)
        write, decay = layer.in_proj_b(hidden), layer.in_proj_a(hidden)
    mixed = silu(_convolve(recurrence, mixed.flatten(0, 1), layer.conv1d.weight[:, 0]))
    query, key, value = mixed.split([layer.key_dim, layer.key_dim, layer.value_dim], -1)
    query, key = (part.unflatten(1, (-1, layer.head_k_dim)) for part in (query, key))
    if (group := layer.num_v_heads // layer.num_k_heads) > 1:
        query, key = query.repeat_interleave(group, 1), key.repeat_interleave(group, 1)
    log_decay = -layer.A_log.float().exp() * softplus(decay.flatten(0, 1).float() + layer.dt_bias)
    tokens = Tokens(query, key, value.unflatten(1, (-1, layer.head_v_dim)), log_decay, write.flatten(0, 1).sigmoid())
    output = _delta_rule(recurrence, tokens)
    output = layer.norm(output.reshape(-1, layer.head_v_dim), gate.reshape(-1, layer.head_v_dim))
    return layer.out_proj(output.view(*hidden.shape[:2], -1))


def _short_convolution(layer: Any, hidden: Tensor, recurrence: Recurrence) -> Tensor:
    """LFM2's layer: a short convolution between two gates. [B, L, H] -> [B, L, H]"""
    in_gate, out_gate, inputs = layer.in_proj(hidden).chunk(3, -1)
    mixed = _convolve(recurrence, (in_gate * inputs).flatten(0, 1), layer.conv.weight[:, 0]).view_as(out_gate)
    return layer.out_proj(out_gate * (mixed if layer.conv.bias is None else mixed + layer.conv.bias))


_FORWARDS = {"GatedDeltaNet": _gated_delta_net, "ShortConv": _short_convolution}  # by the end of the class's name


def plug_recurrent_layers(model: nn.Module) -> None:
    """Let these layers take a `coati_recurrence`. Without one they do what they did."""
    for layer in model.modules():
        for ending, forward in _FORWARDS.items():
            if type(layer).__name__.endswith(ending):
                layer.forward = partial(_dispatch, layer, forward)


@contextmanager
def without_gpu_kernels() -> Iterator[None]:
    """For a trial on the CPU. Older versions of transformers call an installed GPU kernel whatever the device is."""
    with ExitStack() as stack:
        families = {kind.removesuffix("_text") for kind in RECURRENT_LAYERS}
        for module in filter(None, (sys.modules.get(f"transformers.models.{n}.modeling_{n}") for n in families)):
            for name in vars(module).keys() & {"torch_chunk_gated_delta_rule", "causal_conv1d_fn"}:
                stack.enter_context(patch.object(module, name, inspect.unwrap(getattr(module, name))))
        yield


def _dispatch(
    layer: nn.Module,
    forward: Callable[..., Tensor],
    hidden_states: Tensor,
    *arguments: Any,
    coati_recurrence: Recurrence | None = None,
    **options: Any,
) -> Tensor:
    if coati_recurrence is None:
        return type(layer).forward(layer, hidden_states, *arguments, **options)
    return forward(layer, hidden_states, coati_recurrence)


@torch.compiler.disable  # so that a compiled block knows nothing of the rows' lengths
def _convolve(recurrence: Recurrence, inputs: Tensor, weight: Tensor) -> Tensor:
    return recurrence.convolve(inputs, weight)


@torch.compiler.disable
def _delta_rule(recurrence: Recurrence, tokens: Tokens) -> Tensor:
    return recurrence.delta_rule(tokens)
