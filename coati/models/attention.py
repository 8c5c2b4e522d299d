"""coati's plug for transformers' `AttentionInterface`, and attention over rows laid end to end."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import accumulate, groupby
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from coati.errors import brief
from coati.prefixes import PrefixTree, take

log = logging.getLogger(__name__)

IMPLEMENTATION = "coati"
QUERY_TILE = 256  # under a mask, so many queries go at a time, with only the keys that they can see


@dataclass(frozen=True)
class Scoring:
    """How one layer turns queries and keys into attention weights."""

    scale: float | None = None  # None: one over the root of the head's size
    window: int | None = None  # a query sees so many tokens, its own included
    softcap: float | None = None  # scores become softcap * tanh(scores / softcap)
    sinks: Tensor | None = None  # [heads]: one more score in each softmax, which has no value

    @property
    def is_plain_softmax(self) -> bool:
        """torch's fused kernels know no other."""
        return self.softcap is None and self.sinks is None


# Query [B, heads, L, D], key and value [B, kv heads, L, D] and the scoring -> [B, L, heads, D].
Attend = Callable[[Tensor, Tensor, Tensor, Scoring], Tensor]


@torch.compiler.disable  # so that a compiled block knows nothing of the rows' lengths
def _dispatch(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    attend: Attend | None = options.pop("coati_attend", None)
    window = options.get("sliding_window") or None
    scoring = Scoring(options.get("scaling"), window, options.get("softcap"), options.get("s_aux"))
    if attend is None and scoring.is_plain_softmax:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    if options.get("position_bias") is not None:
        raise NotImplementedError("its attention has a position bias")
    query, key = query.to(value.dtype), key.to(value.dtype)  # under autocast, rotary embeddings leave them in fp32
    if attend is not None:
        return attend(query, key, value, scoring), None
    if attention_mask is None:  # transformers leaves out a mask that is only causal
        attention_mask = query.new_ones(1, 1, query.shape[2], key.shape[2], dtype=torch.bool)
        attention_mask = attention_mask.tril() if query.shape[2] > 1 else attention_mask
    mask = torch.where(attention_mask, 0, torch.finfo(torch.float32).min)[:, :, None]
    return written_out(query, key, value, mask, scoring).transpose(1, 2), None


AttentionInterface.register(IMPLEMENTATION, _dispatch)
AttentionMaskInterface.register(IMPLEMENTATION, sdpa_mask)


def written_out(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scoring: Scoring) -> Tensor:
    """Query [B, heads, Q, D], key and value [B, kv heads, K, D] -> [B, heads, Q, D], for any scoring.

    `mask`, [Q, K] or [B, 1, 1, Q, K], is added to the scores, and holds any window.
    """
    rows, heads, length, size = query.shape
    scale = (scoring.scale or size**-0.5) / (scoring.softcap or 1)
    scores = query.reshape(rows, key.shape[1], -1, size) @ key.mT
    scores = scores.unflatten(2, (-1, length)).float()  # [B, kv heads, heads for each, Q, K]
    if scoring.softcap:
        scores = torch.add(mask, (scores * scale).tanh(), alpha=scoring.softcap)
    else:
        scores = torch.add(mask, scores, alpha=scale)
    if scoring.sinks is None:
        weights = scores.softmax(-1)
    else:
        sinks = scoring.sinks.float().view(key.shape[1], -1, 1, 1).expand(*scores.shape[:-1], 1)
        weights = torch.cat([scores, sinks], -1).softmax(-1)[..., :-1]
    return (weights.to(value.dtype).flatten(2, 3) @ value).view(rows, heads, length, -1)


class PackedAttention:
    """An `Attend` for one packed sequence (B = 1), in which each row sees only itself.

    Given a `tree`, `lengths` are its rows' own parts, and each of them also sees the prefix that it borrows.
    """

    def __init__(self, lengths: list[int], causal: bool, device: torch.device, tree: PrefixTree | None = None) -> None:
        self.causal = causal
        self.device = device
        borrowed = tree.borrowed if tree else [0] * len(lengths)
        shapes = [(length, length + prefix) for length, prefix in zip(lengths, borrowed, strict=True)]
        self.shapes = [shape for shape in shapes if shape[0]]  # each row's queries and keys; it may lie within another
        self.key_places = None  # which token each of those keys is, unless they are simply all the tokens in order
        if tree and any(keys > queries for queries, keys in self.shapes):
            paths = zip(tree.places.split([keys for _, keys in shapes]), lengths, strict=True)
            self.key_places = torch.cat([path for path, length in paths if length])
        self._masks: dict[tuple[int, int, int | None], Tensor] = {}  # made once for all layers

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        query, key, value = (tensor.squeeze(0).transpose(0, 1) for tensor in (query, key, value))
        size, value_size = key.shape[-1], value.shape[-1]
        if value_size < size:  # the fused kernels take only heads of one size
            value = pad(value, (0, size - value_size))
        fits_kernel = query.is_cuda and query.dtype != torch.float32 and value_size <= size and scoring.is_plain_softmax
        in_kernel = fits_kernel and kernel_agrees(self.device, query.dtype, size, self.causal)
        output = (self.in_one_kernel if in_kernel else self.by_length)(query, key, value, scoring)
        return (output[..., :value_size] if value_size < size else output)[None]

    def by_length(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        """[T, heads, D] -> [T, heads, D], with one call for each run of equally long rows."""
        # On a GPU, only flash attention takes grouped heads: torch would fall back on keeping every score.
        key, value = self._for_each_row(key, value, key.shape[1] if query.is_cpu else query.shape[1])
        runs = [(len(list(rows)), *shape) for shape, rows in groupby(self.shapes)]
        query_sizes, key_sizes = [rows * size for rows, size, _ in runs], [rows * size for rows, _, size in runs]
        outputs: list[Tensor] = []
        for run, *parts in zip(
            runs, query.split(query_sizes), key.split(key_sizes), value.split(key_sizes), strict=True
        ):
            q, k, v = (part.unflatten(0, (run[0], -1)).transpose(1, 2) for part in parts)
            tiles = [tile.transpose(1, 2) for tile in self._tiles(q, k, v, scoring)]
            outputs.append((torch.cat(tiles, 1) if len(tiles) > 1 else tiles[0]).flatten(0, 1))
        return torch.cat(outputs)

    def in_one_kernel(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        """The same through flash attention's variable-length kernel, which sets a row's last query at its last key."""
        from torch.nn.attention import varlen

        key, value = self._for_each_row(key, value, query.shape[1])
        (query_bounds, key_bounds), (queries, keys) = self._bounds, map(max, zip(*self.shapes, strict=True))
        window = (scoring.window - 1 if scoring.window else -1, 0 if self.causal else -1)
        output = varlen.varlen_attn(
            query, key, value, query_bounds, key_bounds, queries, keys, scale=scoring.scale, window_size=window
        )
        assert isinstance(output, Tensor)
        return output

    def _for_each_row(self, key: Tensor, value: Tensor, heads: int) -> tuple[Tensor, Tensor]:
        """[T, kv heads, D] -> [all rows' keys, heads, D]"""
        if self.key_places is not None:
            key, value = take(key, self.key_places), take(value, self.key_places)
        if (group := heads // key.shape[1]) > 1:
            key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)
        return key, value

    def _tiles(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Iterator[Tensor]:
        """The outputs [B, heads, tile, D] of rows of one shape, whose queries are their last tokens."""
        stop, keys = key.shape[2] - query.shape[2], key.shape[2]
        window = scoring.window if scoring.window and scoring.window < keys else None
        options: dict[str, Any] = {"scale": scoring.scale, "enable_gqa": query.shape[1] != key.shape[1]}
        if not stop and not window and scoring.is_plain_softmax:
            yield scaled_dot_product_attention(query, key, value, is_causal=self.causal, **options)
            return
        if not self.causal:
            raise NotImplementedError("its attention is not causal, and has a window, a cap or sinks")
        tile = QUERY_TILE if query.is_cpu else 4 * QUERY_TILE
        for q in query.split(tile, 2) if query.shape[2] > tile else [query]:
            start, stop = max(0, stop + 1 - (window or keys)), stop + q.shape[2]
            k, v = (key, value) if stop - start == keys else (key[:, :, start:stop], value[:, :, start:stop])
            mask = self._mask(q, stop - start, window)
            if scoring.is_plain_softmax:
                yield scaled_dot_product_attention(q, k, v, mask, **options)
            elif torch.is_grad_enabled() and keys > QUERY_TILE:  # or the scores of long rows would fill the memory
                yield checkpoint(written_out, q, k, v, mask, scoring, use_reentrant=False, preserve_rng_state=False)
            else:
                yield written_out(q, k, v, mask, scoring)

    def _mask(self, query: Tensor, keys: int, window: int | None) -> Tensor:
        """[Q, K]: 0 where a query sees a key, and elsewhere minus infinity."""
        shape = (query.shape[2], keys, window)
        if shape not in self._masks:
            hidden, earlier = query.new_full(shape[:2], -torch.inf), keys - query.shape[2]
            self._masks[shape] = hidden.triu(earlier + 1) + hidden.tril(earlier - (window or keys))
        return self._masks[shape]

    @cached_property
    def _bounds(self) -> list[Tensor]:
        """Where each row's queries start, and where its keys do."""
        starts = ([0, *accumulate(sizes)] for sizes in zip(*self.shapes, strict=True))
        return [torch.tensor(bounds, dtype=torch.int32, device=self.device) for bounds in starts]


class TwoWayAttention:
    """An `Attend` in which the tokens of an image also see its later tokens, as in Gemma 3.

    It lets `causal` attend, and then attends again for the images' queries alone. `spans` are each row's images.
    """

    def __init__(self, causal: Attend, tree: PrefixTree, spans: list[list[range]]) -> None:
        self.causal = causal
        self.images = [  # for each, the places of all the keys that it sees, of which the last are its own
            (tree.tokens.new_tensor(path[: span.stop]), len(span))
            for path, borrowed, row in zip(tree.paths, tree.borrowed, spans, strict=True)
            for span in row
            if span.start >= borrowed  # rows share an image whole or not at all, because its tokens know it
        ]

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        output = self.causal(query, key, value, scoring)
        sizes = [size for _, size in self.images]
        own = torch.cat([places[-size:] for places, size in self.images])
        seen = [places[-(scoring.window + size) :] if scoring.window else places for places, size in self.images]
        queries = take(query[0].transpose(0, 1), own).split(sizes)
        keys, values = (
            take(tensor[0].transpose(0, 1), torch.cat(seen)).split([len(places) for places in seen])
            for tensor in (key, value)
        )
        images = [self._attend(*parts, scoring) for parts in zip(queries, keys, values, strict=True)]
        return output.index_copy(1, own, torch.cat(images)[None].to(output.dtype))

    @staticmethod
    def _attend(query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        """One image's queries [Q, heads, D] over its keys and values [K, kv heads, D] -> [Q, heads, D]."""
        mask = query.new_full((len(query), len(key)), -torch.inf)
        mask = mask.tril(len(key) - len(query) - (scoring.window or len(key)))  # a window limits only the way back
        query, key, value = (tensor.transpose(0, 1)[None] for tensor in (query, key, value))
        if scoring.is_plain_softmax:
            output = scaled_dot_product_attention(query, key, value, mask, scale=scoring.scale, enable_gqa=True)
        else:
            output = written_out(query, key, value, mask, scoring)
        return output[0].transpose(0, 1)


@cache
def kernel_agrees(device: torch.device, dtype: torch.dtype, head_size: int, causal: bool) -> bool:
    """Try the variable-length kernel once, forward and backward: not every card and head size has it."""
    prefix = [0] * 20
    tree = PrefixTree([[*prefix, 1, 1], [*prefix, 2, 2, 2, 2], [3] * 4, [4]], device, shares=causal)
    attention, scoring = PackedAttention(tree.lengths, causal, device, tree), Scoring(scale=0.1)
    noise = torch.randn(3, len(tree.tokens), 2, head_size, generator=torch.Generator().manual_seed(0))
    try:
        # The hooks keep this trial out of any checkpointed block that happens to surround it.
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved):
            for trial in [scoring, replace(scoring, window=3)] if causal else [scoring]:
                results = []
                for route in (attention.in_one_kernel, attention.by_length):
                    inputs = noise.to(device, dtype).requires_grad_()
                    output = route(inputs[0], inputs[1], inputs[2], trial)
                    results.append((output.detach(), *torch.autograd.grad(output.sum(), inputs)))
                torch.testing.assert_close(*results, atol=0.05, rtol=0.05)
    except Exception as error:
        log.warning("The variable-length attention kernel failed its check (%s); using plain attention.", brief(error))
        return False
    return True
