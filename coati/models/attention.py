"""coati's plug for transformers' `AttentionInterface`, and attention over rows laid end to end."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import accumulate, groupby
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from coati.errors import brief

log = logging.getLogger(__name__)

IMPLEMENTATION = "coati"


@dataclass(frozen=True)
class Scoring:
    """How one layer turns queries and keys into attention weights."""

    scale: float | None = None  # None: one over the root of the head's size
    window: int | None = None  # a query sees so many tokens, its own included
    softcap: float | None = None  # scores become softcap * tanh(scores / softcap)
    sinks: Tensor | None = None  # [heads]: one more score in each softmax, which has no value


# Query [B, heads, L, D], key and value [B, kv heads, L, D] and the scoring -> [B, L, heads, D].
Attend = Callable[[Tensor, Tensor, Tensor, Scoring], Tensor]


@torch.compiler.disable  # so that a compiled block knows nothing of the rows' lengths
def _dispatch(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    attend: Attend | None = options.pop("coati_attend", None)
    if attend is None:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    for feature in ("sliding_window", "softcap", "s_aux", "position_bias"):
        if options.get(feature) is not None:
            raise NotImplementedError(f"its attention uses {feature}")
    # Under autocast, rotary embeddings leave the query and key in fp32.
    return attend(query.to(value.dtype), key.to(value.dtype), value, Scoring(options.get("scaling"))), None


AttentionInterface.register(IMPLEMENTATION, _dispatch)
AttentionMaskInterface.register(IMPLEMENTATION, sdpa_mask)


class PackedAttention:
    """An `Attend` for one packed sequence (B = 1), in which each row sees only itself."""

    def __init__(self, lengths: list[int], causal: bool, device: torch.device) -> None:
        self.lengths = lengths
        self.causal = causal
        self.device = device
        self.runs = [(len(list(rows)), length) for length, rows in groupby(lengths)]

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        scale = scoring.scale
        query, key, value = (tensor.squeeze(0).transpose(0, 1) for tensor in (query, key, value))
        fits_kernel = query.is_cuda and query.dtype != torch.float32 and key.shape == value.shape
        if fits_kernel and kernel_agrees(self.device, query.dtype, query.shape[-1], self.causal):
            return self.in_one_kernel(query, key, value, scale)[None]
        return self.by_length(query, key, value, scale)[None]

    def by_length(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        """[T, heads, D] -> [T, heads, D], with one call for each run of equally long rows."""
        sizes = [rows * length for rows, length in self.runs]
        grouped = query.shape[1] != key.shape[1]
        outputs = []
        for run, *parts in zip(self.runs, query.split(sizes), key.split(sizes), value.split(sizes), strict=True):
            q, k, v = (part.unflatten(0, run).transpose(1, 2) for part in parts)
            output = scaled_dot_product_attention(q, k, v, is_causal=self.causal, scale=scale, enable_gqa=grouped)
            outputs.append(output.transpose(1, 2).flatten(0, 1))
        return torch.cat(outputs)

    def in_one_kernel(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        """The same through flash attention's variable-length kernel."""
        from torch.nn.attention import varlen

        if (group := query.shape[1] // key.shape[1]) > 1:
            key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)
        longest, window = max(self.lengths), (-1, 0 if self.causal else -1)
        output = varlen.varlen_attn(
            query, key, value, self._bounds, self._bounds, longest, longest, scale=scale, window_size=window
        )
        assert isinstance(output, Tensor)
        return output

    @cached_property
    def _bounds(self) -> Tensor:
        return torch.tensor([0, *accumulate(self.lengths)], dtype=torch.int32, device=self.device)


@cache
def kernel_agrees(device: torch.device, dtype: torch.dtype, head_size: int, causal: bool) -> bool:
    """Try the variable-length kernel once, forward and backward: not every card and head size has it."""
    attention = PackedAttention([9, 4, 1], causal, device)
    noise = torch.randn(3, 14, 2, head_size, generator=torch.Generator().manual_seed(0))
    try:
        results = []
        # The hooks keep this trial out of any checkpointed block that happens to surround it.
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved):
            for route in (attention.in_one_kernel, attention.by_length):
                inputs = noise.to(device, dtype).requires_grad_()
                output = route(inputs[0], inputs[1], inputs[2], 0.1)
                results.append((output.detach(), *torch.autograd.grad(output.sum(), inputs)))
        torch.testing.assert_close(*results, atol=0.05, rtol=0.05)
    except Exception as error:
        log.warning("The variable-length attention kernel failed its check (%s); using plain attention.", brief(error))
        return False
    return True
