"""The Triton kernel behind `TokenAttention`. One program serves one row's heads that share their keys."""

# mypy: disable-error-code="no-untyped-def"

import torch
import triton
import triton.language as tl
from torch import Tensor

from coati.models.attention import Scoring
from coati.planner.limits import BLOCK


def paged_attention(
    query: Tensor, keys: Tensor, values: Tensor, table: Tensor, positions: Tensor, scoring: Scoring
) -> Tensor:
    """Attend for a query [B, heads, D], and return [B, heads, Dv]. All other tensors must be contiguous."""
    (rows, heads, size), (_, kv_heads, _, value_size), width = query.shape, values.shape, table.shape[1]
    query, output = query.contiguous(), torch.empty(rows, heads, value_size, dtype=query.dtype, device=query.device)
    sinks = query if scoring.sinks is None else scoring.sinks  # without sinks, it is never read
    scale = size**-0.5 if scoring.scale is None else scoring.scale
    numbers = float(scale), float(scoring.softcap or 1), scoring.window or width * BLOCK, width
    sizes = constants(kv_heads, heads // kv_heads, size, value_size)
    features = {"CAPS": bool(scoring.softcap), "SINKS": scoring.sinks is not None}
    _attend[(rows * kv_heads,)](query, keys, values, sinks, output, table, positions, *numbers, **sizes, **features)
    return output


def constants(kv_heads: int, group: int, size: int, value_size: int) -> dict[str, int]:
    sizes = {"GROUP": group, "SIZE": size, "VALUE_SIZE": value_size}
    padded = {f"PADDED_{name}": max(16, triton.next_power_of_2(n)) for name, n in sizes.items()}  # as `tl.dot` wants
    return sizes | padded | {"KV_HEADS": kv_heads, "BLOCK": BLOCK}


@triton.jit(do_not_specialize=["window", "width"])
def _attend(
    query,
    keys,
    values,
    sinks,
    output,
    table,
    positions,
    scale,
    softcap,
    window,
    width,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    PADDED_GROUP: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
    PADDED_VALUE_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    CAPS: tl.constexpr,
    SINKS: tl.constexpr,
):
    program = tl.program_id(0).to(tl.int64)
    row, kv_head = program // KV_HEADS, program % KV_HEADS
    position = tl.load(positions + row)
    members, slots = tl.arange(0, PADDED_GROUP), tl.arange(0, BLOCK)
    features, value_features = tl.arange(0, PADDED_SIZE), tl.arange(0, PADDED_VALUE_SIZE)
    is_member, is_feature, is_value_feature = members < GROUP, features < SIZE, value_features < VALUE_SIZE
    heads = program * GROUP + members[:, None]
    queries = tl.load(query + heads * SIZE + features[None, :], is_member[:, None] & is_feature[None, :], 0.0)

    # A running softmax, which starts with the sinks.
    if SINKS:
        top = tl.load(sinks + kv_head * GROUP + members, is_member, 0.0).to(tl.float32)
        total = tl.full([PADDED_GROUP], 1.0, tl.float32)
    else:
        top = tl.full([PADDED_GROUP], float("-inf"), tl.float32)
        total = tl.zeros([PADDED_GROUP], tl.float32)
    mixed = tl.zeros([PADDED_GROUP, PADDED_VALUE_SIZE], tl.float32)
    first = tl.maximum(position + 1 - window, 0)
    for column in range(first // BLOCK, position // BLOCK + 1):
        part = tl.load(table + row * width + column) * KV_HEADS + kv_head
        is_seen = (column * BLOCK + slots >= first) & (column * BLOCK + slots <= position)
        stored = tl.load(keys + (part * SIZE + features[:, None]) * BLOCK + slots[None, :], is_feature[:, None], 0.0)
        scores = tl.dot(queries, stored) * scale
        if CAPS:
            scores = softcap * (2 * tl.sigmoid(2 * scores / softcap) - 1)  # tanh
        scores = tl.where(is_seen[None, :], scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        shares, faded = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
        cells = (part * BLOCK + slots[:, None]) * VALUE_SIZE + value_features[None, :]
        seen = tl.load(values + cells, is_seen[:, None] & is_value_feature[None, :], 0.0)
        mixed = mixed * faded[:, None] + tl.dot(shares.to(seen.dtype), seen)
        total, top = total * faded + tl.sum(shares, 1), new_top
    is_output = is_member[:, None] & is_value_feature[None, :]
    tl.store(
        output + heads * VALUE_SIZE + value_features[None, :], (mixed / total[:, None]).to(queries.dtype), is_output
    )
