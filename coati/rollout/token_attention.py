"""Attention of new tokens over the cache's blocks. Their own keys and values are already stored there."""

import logging
import math
from functools import cache, cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, scaled_dot_product_attention

from coati.errors import brief
from coati.models.attention import Scoring, written_out
from coati.planner.limits import BLOCK
from coati.rollout.blocks import blocks_for

log = logging.getLogger(__name__)

MOST_QUERIES = 256  # a long prefill attends for this many of a row's tokens at a time, to bound the scores' memory


class Bags(NamedTuple):
    """A plan for weighted sums of a cache tensor's lines (vectors along its last dimension), by `embedding_bag`."""

    lines: Tensor  # the lines of all sums, end to end
    starts: Tensor  # where each sum's lines start
    weight_rows: Tensor  # the rows of a matrix that, end to end, are the lines' weights

    def __call__(self, pool: Tensor, weights: Tensor) -> Tensor:
        chosen = weights.index_select(0, self.weight_rows).view(-1)
        return embedding_bag(self.lines, pool.flatten(0, 2), self.starts, mode="sum", per_sample_weights=chosen)


class TokenAttention:
    """Attention for a decoding step: one token a row, at `positions` [B]. `table` [B, width] lists the rows' blocks."""

    def __init__(self, table: Tensor, positions: Tensor, may_wait: bool = True) -> None:
        """Without `may_wait`, no shape depends on the tensors' values, as a CUDA graph needs."""
        self.table, self.positions, self.may_wait = table, positions, may_wait
        self._plans: dict[tuple[object, ...], tuple[Bags, Tensor, Bags]] = {}  # made once for all layers of a kind

    def __call__(self, query: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
        if has_kernel(query, values, scoring):
            return self.in_one_kernel(query, keys, values, scoring)
        if query.is_cpu and self.may_wait:
            return self.in_place(query, keys, values, scoring)
        return self.gathered(query, keys, values, scoring)

    def gathered(self, query: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
        """Attend over a copy of the rows' blocks, which works on any device."""
        visible = _visible(self.positions[:, None], self.table.shape[1], scoring.window)
        return _gathered(query[:, None], keys, values, self.table, visible, scoring)[:, 0]

    def in_one_kernel(self, query: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
        """Attend with the Triton kernel, on a GPU."""
        from coati.rollout.kernel import paged_attention

        return paged_attention(query, keys, values, self.table, self.positions, scoring)

    def in_place(self, query: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
        """Attend on a CPU without copying the cache: both of attention's products are weighted sums of its lines."""
        rows, heads, size = query.shape
        if (kind := (scoring.window, heads, keys.shape[1:])) not in self._plans:
            self._plans[kind] = self._plan(scoring.window, heads, keys.shape[1], size)
        score, mask, mix = self._plans[kind]
        scores, scale = score(keys, query.reshape(-1, size)).view(rows, heads, -1), scoring.scale or size**-0.5
        if scoring.softcap:
            scores, scale = scores.mul_(scale / scoring.softcap).tanh_(), scoring.softcap
        scores = torch.add(mask, scores, alpha=scale)
        output = mix(values, scores.softmax(2).view(-1, BLOCK)).view(rows, heads, -1)
        if scoring.sinks is None:
            return output
        return output * (scores.logsumexp(2) - scoring.sinks).sigmoid()[..., None]  # the share that the sinks leave

    def _plan(self, window: int | None, heads: int, kv_heads: int, size: int) -> tuple[Bags, Tensor, Bags]:
        """Plan the sums that give the scores [B * heads * width, BLOCK], their mask, and the sums for the output.

        A block that a row cannot see is not read.
        """
        rows, width = self.table.shape
        visible = _visible(self.positions, width, window)
        is_read = visible.view(rows, 1, width, BLOCK).any(3).expand(-1, heads, -1).flatten()
        read, before = is_read.nonzero()[:, 0], is_read.cumsum(0).int() - is_read.int()
        parts = self.table[:, None] * kv_heads + torch.arange(heads)[:, None] // (heads // kv_heads)
        parts = parts.view(-1, 1)[read].int()
        key_lines, value_lines = (torch.arange(n, dtype=torch.int32).add(parts * n).view(-1) for n in (size, BLOCK))
        score, mix = Bags(key_lines, before * size, read // width), Bags(value_lines, before[::width] * BLOCK, read)
        return score, torch.where(visible[:, None], 0, -math.inf), mix


class SpanAttention:
    """Attention for a prefill that continues cached rows. Each row has a span of new tokens, which lie end to end."""

    def __init__(
        self, table: Tensor, spans: list[range], owners: Tensor, positions: Tensor, last_seen: list[int] | None = None
    ) -> None:
        """`last_seen` gives the last position that each token sees, if that can be later than its own."""
        self.table, self.spans, self.owners, self.positions = table, spans, owners, positions
        self.last_seen = last_seen
        self._last_seen = positions if last_seen is None else positions.new_tensor(last_seen)

    def __call__(self, query: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
        if self.last_seen is None and has_kernel(query, values, scoring):
            return self._by_token.in_one_kernel(query, keys, values, scoring)
        outputs, done = [], 0
        for row, span in enumerate(self.spans):
            for start in span[::MOST_QUERIES]:
                stop = min(start + MOST_QUERIES, span.stop)
                part = slice(done, done := done + stop - start)
                blocks = blocks_for(stop if self.last_seen is None else self.last_seen[done - 1] + 1)
                visible = _visible(self.positions[None, part], blocks, scoring.window, self._last_seen[None, part])
                table = self.table[None, row, :blocks]
                outputs.append(_gathered(query[None, part], keys, values, table, visible, scoring))
        return torch.cat(outputs, 1)[0]

    @cached_property
    def _by_token(self) -> TokenAttention:
        return TokenAttention(self.table[self.owners], self.positions)


def _gathered(query: Tensor, keys: Tensor, values: Tensor, table: Tensor, visible: Tensor, scoring: Scoring) -> Tensor:
    """Attend for a query [B, L, heads, D] with a mask [B, L, K], over a copy of the blocks. Give [B, L, heads, Dv]."""
    keys, values = keys[table].permute(0, 2, 1, 4, 3).flatten(2, 3), values[table].transpose(1, 2).flatten(2, 3)
    query = query.transpose(1, 2)
    if not scoring.is_plain_softmax:
        mask = torch.where(visible[:, None, None], 0, -math.inf)
        return written_out(query, keys, values, mask, scoring).transpose(1, 2)
    # Heads that share keys pose as more queries of one head, so the keys are not repeated.
    grouped = query.reshape(*keys.shape[:2], -1, query.shape[3])
    visible = visible.repeat(1, query.shape[1] // keys.shape[1], 1)[:, None]
    output = scaled_dot_product_attention(grouped, keys.contiguous(), values, visible, scale=scoring.scale)
    return output.reshape(*query.shape[:3], -1).transpose(1, 2)


def _visible(positions: Tensor, blocks: int, window: int | None, last_seen: Tensor | None = None) -> Tensor:
    """Return a mask [..., blocks * BLOCK] of the cached tokens that each of `positions` [...] may see.

    A token sees up to its own position, or up to its `last_seen` [...]. A window only limits how far it sees back.
    """
    cached = torch.arange(blocks * BLOCK, device=positions.device)
    visible = cached <= (positions if last_seen is None else last_seen)[..., None]
    return visible if window is None else visible & (cached > positions[..., None] - window)


def has_kernel(query: Tensor, values: Tensor, scoring: Scoring) -> bool:
    if not query.is_cuda or query.dtype == torch.float32:
        return False
    sizes = query.shape[1], values.shape[1], query.shape[2], values.shape[3]
    return kernel_agrees(query.device, query.dtype, *sizes, bool(scoring.softcap), scoring.sinks is not None)


@cache
def kernel_agrees(
    device: torch.device, dtype: torch.dtype, heads: int, kv_heads: int, size: int, value_size: int, *features: bool
) -> bool:
    """Try the kernel once for each kind of attention, because Triton may be missing, or the GPU may lack the type."""
    has_softcap, has_sinks = features
    generator = torch.Generator().manual_seed(0)
    shapes = (3, heads, size), (15, kv_heads, size, BLOCK), (15, kv_heads, BLOCK, value_size), (heads,)
    query, keys, values, sinks = (torch.randn(shape, generator=generator).to(device, dtype) for shape in shapes)
    table, positions = torch.randperm(15, generator=generator).view(3, 5), torch.tensor([0, 2 * BLOCK, 5 * BLOCK - 9])
    attention = TokenAttention(table.to(device), positions.to(device))
    try:
        for window in (None, BLOCK + 7):
            scoring = Scoring(1.2 * size**-0.5, window, 0.5 if has_softcap else None, sinks if has_sinks else None)
            task = query, keys, values, scoring
            torch.testing.assert_close(attention.in_one_kernel(*task), attention.gathered(*task), atol=0.02, rtol=0.02)
    except Exception as error:
        log.warning("The decoding kernel failed its check (%s); using plain attention.", brief(error))
        return False
    return True
