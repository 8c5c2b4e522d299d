"""The decoding kernel, run by Triton's interpreter and built by its compiler."""

import sys
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from coati.models import ActorNetwork
from coati.models.attention import Scoring
from coati.planner.limits import BLOCK
from coati.rollout import NativeRollout, Request, Sampling, token_attention
from coati.rollout.token_attention import TokenAttention, kernel_agrees
from tests.support.models import CPU, random_tokens
from tests.support.runs import engine_of, run


@pytest.mark.parametrize("route", ["in_one_kernel", "in_place", "gathered"])
@settings(max_examples=15)
@given(
    positions=st.lists(st.integers(0, 4 * BLOCK - 1), min_size=1, max_size=3),
    shape=st.tuples(st.integers(1, 2), st.integers(1, 5), st.integers(1, 40), st.integers(1, 40)),
    window=st.none() | st.integers(1, 80),
    softcap=st.sampled_from([None, 0.7]),
    has_sinks=st.booleans(),
)
def test_each_route_follows_the_formula(route, positions, shape, window, softcap, has_sinks):
    kv_heads, group, size, value_size = shape
    torch.manual_seed(size)
    query, sinks = torch.randn(len(positions), kv_heads * group, size), torch.randn(kv_heads * group)
    keys, values = torch.randn(7, kv_heads, size, BLOCK), torch.randn(7, kv_heads, BLOCK, value_size)
    table = torch.randint(7, (len(positions), 4))  # some blocks are shared
    attend = getattr(TokenAttention(table, torch.tensor(positions)), route)
    got = attend(query, keys, values, Scoring(None, window, softcap, sinks if has_sinks else None))
    for row, position in enumerate(positions):
        seen = range(max(0, position + 1 - (window or 999)), position + 1)
        k = torch.stack([keys[table[row, at // BLOCK], :, :, at % BLOCK] for at in seen]).repeat_interleave(group, 1)
        v = torch.stack([values[table[row, at // BLOCK], :, at % BLOCK] for at in seen]).repeat_interleave(group, 1)
        scores = torch.einsum("hd,lhd->lh", query[row], k) / size**0.5
        weights = (softcap * (scores / softcap).tanh() if softcap else scores).exp()
        shares = weights / (weights.sum(0) + has_sinks * sinks.exp())
        torch.testing.assert_close(got[row], torch.einsum("lh,lhd->hd", shares, v), atol=1e-5, rtol=1e-4)


def test_a_model_decodes_two_turns_the_same_through_it(tiny, monkeypatch):
    rollout = NativeRollout(engine_of(ActorNetwork, tiny.causal("mistral")))
    requests = [Request(random_tokens(70), 0, 3), Request(random_tokens(2), 1, 3)]

    def play():
        replies = []

        def respond(row, reply):
            replies.append(reply)
            return lambda: Request([*requests[row].prompt, *reply.tokens, 9], 2, 2) if len(replies) < 3 else None

        rollout.interact(requests, Sampling(3, frozenset()), respond)
        return replies

    plain = play()
    monkeypatch.setattr(token_attention, "has_kernel", lambda *_: True)
    for got, wanted in zip(play(), plain, strict=True):
        assert got.tokens == wanted.tokens and got.log_probs == pytest.approx(wanted.log_probs, abs=1e-4)


def test_the_check_at_start_up_tells_a_right_kernel_from_a_wrong_one(monkeypatch, messages):
    from coati.rollout import kernel

    kind, right = (CPU, torch.float16, 2, 1, 8, 4, True, True), kernel.paged_attention
    assert kernel_agrees.__wrapped__(*kind)
    for lost in ("window", "softcap", "sinks"):
        monkeypatch.setattr(
            kernel, "paged_attention", lambda *a, lost=lost: right(*a[:-1], replace(a[-1], **{lost: None}))
        )
        assert not kernel_agrees.__wrapped__(*kind) and "failed its check" in messages.text


def test_it_compiles_for_real_cards_and_fits_their_shared_memory(monkeypatch, tmp_path):
    program = """
import triton
from triton.backends.compiler import GPUTarget
from coati.rollout.kernel import _attend as kernel, constants

# A T4, an RTX 3090 and an H100: compute capability, KiB for each program, type, head size.
for capability, room, kind, size in [(75, 64, "fp16", 64), (86, 99, "bf16", 256), (90, 227, "bf16", 128)]:
    sizes = constants(8, 4, size, size) | {"CAPS": capability != 75, "SINKS": capability != 75}
    pointers = kernel.arg_names[:7]
    types = dict.fromkeys(pointers, "*" + kind) | {"table": "*i64", "positions": "*i64"}
    types |= {"scale": "fp32", "softcap": "fp32", "window": "i32", "width": "i32"}
    aligned = {(index,): [["tt.divisibility", 16]] for index in range(len(pointers))}
    source = triton.compiler.ASTSource(kernel, types | dict.fromkeys(sizes, "constexpr"), sizes, aligned)
    built = triton.compile(source, GPUTarget("cuda", capability, 32))
    assert built.asm["cubin"] and built.metadata.shared <= room * 1024, (capability, built.metadata.shared)
"""
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    run(sys.executable, "-c", program)
