"""Attention for one new token in each row, over a cache in which rows differ in length."""

import logging
from functools import cache, cached_property

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from coati.errors import brief

log = logging.getLogger(__name__)


class TokenAttention:
    """Stores `key` and `value` [B, kv heads, D] at `positions` [B] of `keys` and `values` [B, kv heads, capacity, D].

    Then `query` [B, heads, D] attends up to there, which is within the first `width` columns: [B, heads, D].
    """

    def __init__(self, positions: Tensor, width: int) -> None:
        self.positions = positions
        self.width = width

    def __call__(self, *tensors: Tensor, scale: float | None) -> Tensor:
        query, key, value, *_ = tensors
        fits_kernel = query.is_cuda and query.dtype != torch.float32 and key.shape == value.shape
        if fits_kernel and kernel_agrees(query.device, query.dtype, query.shape[1], *key.shape[1:]):
            return self.in_one_kernel(*tensors, scale=scale)
        return self.masked(*tensors, scale=scale)

    def masked(self, *tensors: Tensor, scale: float | None) -> Tensor:
        query, key, value, keys, values = tensors
        keys[self._rows, :, self.positions] = key
        values[self._rows, :, self.positions] = value
        # Heads that share keys pose as several queries of one head, so the cache is never copied.
        grouped = query.unflatten(1, (keys.shape[1], -1))
        keys, values = keys[:, :, : self.width], values[:, :, : self.width]
        return scaled_dot_product_attention(grouped, keys, values, self._visible, scale=scale).flatten(1, 2)

    def in_one_kernel(self, *tensors: Tensor, scale: float | None) -> Tensor:
        """Reads only each row's own length, where a mask reads the longest for all."""
        from coati.rollout.kernel import store_and_attend

        query, key, value, keys, values = tensors
        scale = query.shape[-1] ** -0.5 if scale is None else scale
        return store_and_attend(query, key, value, keys, values, self.positions, scale)

    @cached_property
    def _rows(self) -> Tensor:
        return torch.arange(len(self.positions), device=self.positions.device)

    @cached_property
    def _visible(self) -> Tensor:
        return (torch.arange(self.width, device=self.positions.device) <= self.positions[:, None])[:, None, None]


@cache
def kernel_agrees(device: torch.device, dtype: torch.dtype, heads: int, kv_heads: int, head_size: int) -> bool:
    """Try the kernel once for each shape of attention: not every machine has Triton, nor every card its types."""
    attention, generator = TokenAttention(torch.tensor([0, 64, 149], device=device), 150), torch.Generator()
    shapes = [(heads,), (kv_heads,), (kv_heads,), (kv_heads, 150), (kv_heads, 150)]
    noise = [torch.randn(3, *shape, head_size, generator=generator) for shape in shapes]
    try:
        results = []
        for route in (attention.in_one_kernel, attention.masked):
            tensors = [tensor.to(device, dtype, copy=True) for tensor in noise]
            results.append((route(*tensors, scale=0.1), *tensors[3:]))
        torch.testing.assert_close(*results, atol=0.02, rtol=0.02)
    except Exception as error:
        log.warning("The decoding kernel failed its check (%s); using plain attention.", brief(error))
        return False
    return True
