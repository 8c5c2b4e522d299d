"""The Triton kernel behind `TokenAttention`. One program serves one row's heads that share their keys."""

# mypy: disable-error-code="no-untyped-def"

import torch
import triton
import triton.language as tl
from torch import Tensor


def store_and_attend(
    query: Tensor, key: Tensor, value: Tensor, keys: Tensor, values: Tensor, positions: Tensor, scale: float
) -> Tensor:
    """`keys` and `values` must be contiguous."""
    rows, kv_heads, capacity, size = keys.shape
    query, key, value = query.contiguous(), key.contiguous(), value.contiguous()
    output, group = torch.empty_like(query), query.shape[1] // kv_heads
    tensors = query, key, value, keys, values, positions, output
    _store_and_attend[(rows * kv_heads,)](*tensors, scale, capacity, **constants(kv_heads, group, size))
    return output


def constants(kv_heads: int, group: int, size: int) -> dict[str, int]:
    padded_group, padded_size = (max(16, triton.next_power_of_2(n)) for n in (group, size))  # as `tl.dot` wants them
    block = 64 if padded_size <= 128 else 32  # so that it fits the shared memory of a consumer card
    sizes = {"KV_HEADS": kv_heads, "GROUP": group, "SIZE": size}
    return sizes | {"PADDED_GROUP": padded_group, "PADDED_SIZE": padded_size, "BLOCK": block}


@triton.jit(do_not_specialize=["capacity"])
def _store_and_attend(
    query,
    key,
    value,
    keys,
    values,
    positions,
    output,
    scale,
    capacity,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED_GROUP: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
):
    head = tl.program_id(0).to(tl.int64)
    position = tl.load(positions + head // KV_HEADS)
    members, features = tl.arange(0, PADDED_GROUP), tl.arange(0, PADDED_SIZE)
    is_feature = features < SIZE
    own = (head * GROUP + members[:, None]) * SIZE + features[None, :]
    is_own = (members[:, None] < GROUP) & is_feature[None, :]
    queries = tl.load(query + own, mask=is_own, other=0.0)
    new_key = tl.load(key + head * SIZE + features, mask=is_feature, other=0.0)
    new_value = tl.load(value + head * SIZE + features, mask=is_feature, other=0.0)
    tl.store(keys + (head * capacity + position) * SIZE + features, new_key, mask=is_feature)
    tl.store(values + (head * capacity + position) * SIZE + features, new_value, mask=is_feature)

    # A running softmax, which starts with the new token: its column is never read back.
    top = tl.sum(queries.to(tl.float32) * new_key.to(tl.float32)[None, :], 1) * scale
    total = tl.full([PADDED_GROUP], 1.0, tl.float32)
    mixed = tl.zeros([PADDED_GROUP, PADDED_SIZE], tl.float32) + new_value.to(tl.float32)[None, :]
    for start in range(0, position, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        cells = (head * capacity + columns[:, None]) * SIZE + features[None, :]
        is_cell = (columns[:, None] < position) & is_feature[None, :]
        scores = tl.dot(queries, tl.trans(tl.load(keys + cells, mask=is_cell, other=0.0))) * scale
        scores = tl.where(columns[None, :] < position, scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        shares, faded = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
        stored = tl.load(values + cells, mask=is_cell, other=0.0)
        mixed = mixed * faded[:, None] + tl.dot(shares.to(stored.dtype), stored)
        total, top = total * faded + tl.sum(shares, 1), new_top
    tl.store(output + own, (mixed / total[:, None]).to(queries.dtype), mask=is_own)
