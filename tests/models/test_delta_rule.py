"""Recurrent layers over spans and prefix trees, against their formulas applied to one token after another."""

import sys
from importlib.machinery import ModuleSpec
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import conv1d, normalize, pad
from torch.testing import assert_close

from coati.models import delta_rule
from coati.models.delta_rule import Scan, Tokens
from coati.models.recurrence import PackedRecurrence
from coati.prefixes import PrefixTree
from tests.support.models import CPU

CLOSE = {"atol": 2e-5, "rtol": 1e-4}


def random_tokens(count):
    generator = torch.Generator().manual_seed(count)
    *vectors, decay, strength = (torch.randn(count, 2, *size, generator=generator) for size in ([4], [4], [3], [], []))
    return Tokens(*(part.requires_grad_() for part in (*vectors, -0.3 * decay.exp(), strength.sigmoid())))


def written_out(tokens, state):
    outputs = []
    for query, key, value, log_decay, strength in zip(*(part.float() for part in tokens), strict=True):
        query, key = (part / (part.square().sum(-1, keepdim=True) + 1e-6).sqrt() for part in (query, key))
        state = state * log_decay.exp()[:, None, None]
        change = strength[:, None] * (value - torch.einsum("hk,hkv->hv", key, state))
        state = state + torch.einsum("hk,hv->hkv", key, change)
        outputs.append(torch.einsum("hk,hkv->hv", query, state) / query.shape[-1] ** 0.5)
    return torch.stack(outputs), state


def span_by_span(tokens, states, lengths):
    spans = zip(zip(*(part.split(lengths) for part in tokens), strict=True), states, strict=True)
    outputs, last_states = zip(*(written_out(*span) for span in spans), strict=True)
    return torch.cat(outputs), torch.stack(last_states)


def with_gradients(results, inputs):
    loss = sum((result * torch.linspace(-1, 1, result.numel()).view_as(result)).sum() for result in results)
    return [*results, *torch.autograd.grad(loss, inputs)]


@given(st.lists(st.sampled_from([1, 1, 2, 31, 32, 33, 70]), min_size=1, max_size=4))
def test_spans_give_the_outputs_states_and_gradients_of_the_formula(lengths):
    tokens = random_tokens(sum(lengths))
    states = normalize(torch.arange(24.0 * len(lengths)).sin().view(-1, 2, 4, 3)).requires_grad_()
    got, wanted = Scan(lengths, CPU)(tokens, states), span_by_span(tokens, states, lengths)
    assert_close(*(with_gradients(results, [*tokens, states]) for results in (got, wanted)), **CLOSE)


def test_a_head_that_forgets_quickly_follows_the_formula_without_subnormal_numbers():
    tokens, saved = random_tokens(70), []
    tokens = tokens._replace(log_decay=(10 * tokens.log_decay).detach().requires_grad_())
    states = torch.ones(1, 2, 4, 3)
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        got = Scan([70], CPU)(tokens, states)
    sizes = torch.cat([part.abs().flatten() for part in saved if part.is_floating_point()])
    assert sizes[sizes > 0].min() >= torch.finfo().tiny
    wanted = span_by_span(tokens, states, [70])
    assert_close(*(with_gradients(results, tokens) for results in (got, wanted)), **CLOSE)


@given(
    st.lists(
        st.lists(st.sampled_from([[1] * 16, [2] * 17, [3], [4, 4]]), min_size=1, max_size=4), min_size=1, max_size=6
    )
)
def test_in_a_prefix_tree_each_row_gets_what_it_gets_alone(pieces):
    tree = PrefixTree([[token for piece in row for token in piece] for row in pieces], CPU)
    tokens, recurrence, weight = (
        random_tokens(len(tree.tokens)),
        PackedRecurrence(tree),
        torch.arange(32.0).sin().view(8, 4),
    )
    inputs = tokens.key.flatten(1)
    got = recurrence.delta_rule(tokens)[tree.places], recurrence.convolve(inputs, weight)[tree.places]
    wanted = (
        torch.cat([written_out([part[path] for part in tokens], torch.zeros(2, 4, 3))[0] for path in tree.paths]),
        torch.cat([conv1d(pad(inputs[path].T, (3, 0)), weight[:, None], groups=8).T for path in tree.paths]),
    )
    assert_close(*(with_gradients(results, tokens) for results in (got, wanted)), **CLOSE)


@pytest.mark.parametrize("is_right", [True, False])
def test_flash_linear_attention_is_used_only_if_it_passes_its_check(monkeypatch, messages, is_right):
    """The stand-in takes the library's arguments, and computes the formula."""

    def kernel(q, k, v, *, g, beta, initial_state, output_final_state, use_qk_l2norm_in_kernel, cu_seqlens=None):
        assert output_final_state and use_qk_l2norm_in_kernel and (cu_seqlens is None or len(q) == 1)
        lengths = [q.shape[1]] * len(q) if cu_seqlens is None else [b - a for a, b in pairwise(cu_seqlens.tolist())]
        tokens = [part.flatten(0, 1) for part in (q, k, v, g, beta)]
        output, states = span_by_span(tokens, initial_state * (1 if is_right else 0.5), lengths)
        return output.view_as(v).to(v.dtype), states

    kernels = SimpleNamespace(chunk_gated_delta_rule=kernel, fused_recurrent_gated_delta_rule=kernel)
    monkeypatch.setitem(sys.modules, "fla", SimpleNamespace(__spec__=ModuleSpec("fla", None)))
    monkeypatch.setitem(sys.modules, "fla.ops.gated_delta_rule", kernels)
    assert delta_rule.kernels_agree.__wrapped__(CPU, torch.bfloat16, 2, 8, 4) == is_right, messages.text
    assert ("it gave other numbers" in messages.text) != is_right
