"""Packed attention against the formula, with flash attention's variable-length kernel written out for the CPU."""

from itertools import pairwise
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.attention import varlen

from coati import prefixes
from coati.models import attention
from coati.models.attention import PackedAttention, Scoring, kernel_agrees
from coati.prefixes import PrefixTree
from tests.support.models import CPU


def one_row(query, key, value, scoring, causal=True):
    """[L, heads, D], with the last query at the last key."""
    key, value = (each.repeat_interleave(query.shape[1] // key.shape[1], 1) for each in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query, key) * scoring.scale
    if scoring.softcap:
        scores = scoring.softcap * torch.tanh(scores / scoring.softcap)
    ago = torch.arange(len(key))[-len(query) :, None] - torch.arange(len(key))
    weights = scores.exp() * ((ago >= 0) & (ago < (scoring.window or 10**6)) if causal else 1)
    total = weights.sum(-1, keepdim=True) + (0 if scoring.sinks is None else scoring.sinks.exp()[:, None, None])
    return torch.einsum("hqk,khd->qhd", weights / total, value)


def kernel(query, key, value, starts, key_starts, longest, longest_key, *, scale, window_size):
    assert starts.dtype == key_starts.dtype == torch.int32 and query.shape[1:] == key.shape[1:] == value.shape[1:]
    assert (longest, longest_key) == (starts.diff().max(), key_starts.diff().max())
    scoring, causal = Scoring(scale, window_size[0] + 1), window_size[1] == 0
    rows = zip(pairwise(starts.tolist()), pairwise(key_starts.tolist()), strict=True)
    return torch.cat([one_row(query[a:b], key[c:d], value[c:d], scoring, causal) for (a, b), (c, d) in rows])


@given(
    st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=14), min_size=1, max_size=6),
    st.sampled_from([None, 1, 3, 6]),
    st.sampled_from([None, 2.0]),
    st.booleans(),
    st.sampled_from([8, 4]),
)
def test_outputs_and_gradients_are_those_of_each_row_alone(rows, window, softcap, has_sinks, value_size):
    with mock.patch.object(prefixes, "SHORTEST_SHARED", 2), mock.patch.object(attention, "QUERY_TILE", 4):
        tree = PrefixTree([[7] * 9 + row if len(row) % 3 else row for row in rows], CPU)
        torch.manual_seed(0)
        shapes = [(len(tree.tokens), *shape) for shape in [(4, 8), (2, 8), (2, value_size)]]
        *inputs, sinks = (torch.randn(shape, requires_grad=True) for shape in [*shapes, (4,)])
        scoring = Scoring(0.3, window, softcap, sinks if has_sinks else None)
        packed = PackedAttention(tree.lengths, True, CPU, tree)
        routes = [packed(*(each.transpose(0, 1)[None] for each in inputs), scoring)[0]]
    if scoring.is_plain_softmax and value_size == 8:
        with mock.patch.object(varlen, "varlen_attn", kernel):
            routes.append(packed.in_one_kernel(*inputs, scoring))
    paths = tree.places.split(list(map(sum, zip(tree.lengths, tree.borrowed, strict=True))))
    wanted = torch.cat([one_row(*(each[path] for each in inputs), scoring) for path in paths])
    direction, leaves = torch.randn_like(wanted), [*inputs, sinks][: 3 + has_sinks]
    for got in (output[tree.places] for output in routes):
        results = [(y, torch.autograd.grad(y, leaves, direction, retain_graph=True)) for y in (got, wanted)]
        torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


def test_both_routes_agree_for_an_encoder(monkeypatch):
    monkeypatch.setattr(varlen, "varlen_attn", kernel)
    packed = PackedAttention([5, 3, 3, 1], False, CPU)
    inputs = torch.randn(12, 4, 8), torch.randn(12, 2, 8), torch.randn(12, 2, 8), Scoring(0.3)
    torch.testing.assert_close(packed.in_one_kernel(*inputs), packed.by_length(*inputs))


def without_windows(*arguments, scale, window_size):
    return kernel(*arguments, scale=scale, window_size=(-1, 0))


def first_query_at_first_key(query, key, value, starts, key_starts, longest, _, **options):
    seen = torch.cat([start + torch.arange(length) for start, length in zip(key_starts, starts.diff(), strict=False)])
    return kernel(query, key[seen], value[seen], starts, starts, longest, longest, **options)


@pytest.mark.parametrize("tried", [kernel, without_windows, first_query_at_first_key, varlen.varlen_attn])
def test_a_wrong_or_missing_kernel_is_noticed_and_reported(monkeypatch, messages, tried):
    monkeypatch.setattr(varlen, "varlen_attn", tried)
    with torch.no_grad():
        assert kernel_agrees.__wrapped__(CPU, torch.float32, 8, True) == (tried is kernel)
    assert ("failed its check" in messages.text) != (tried is kernel)
