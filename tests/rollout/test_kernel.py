"""The decoding kernel, run by Triton's interpreter and built by its compiler."""

import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from coati.models import ActorNetwork
from coati.rollout import NativeRollout, Sampling
from coati.rollout.token_attention import TokenAttention, kernel_agrees
from tests.support.models import CPU, random_tokens
from tests.support.runs import engine_of, run


@settings(max_examples=12)
@given(st.lists(st.integers(0, 139), min_size=1, max_size=3), st.integers(1, 2), st.integers(1, 5), st.integers(1, 40))
def test_it_stores_the_token_and_attends_within_each_rows_own_length(positions, kv_heads, group, size):
    torch.manual_seed(size)
    query = torch.randn(len(positions), kv_heads * group, size)
    key, value = torch.randn(2, len(positions), kv_heads, size)
    keys, values = torch.randn(2, len(positions), kv_heads, 140, size)
    for row, position in enumerate(positions):
        keys[row, :, position:] = values[row, :, position:] = torch.nan  # which must never be read
    got = TokenAttention(torch.tensor(positions), 140).in_one_kernel(query, key, value, keys, values, scale=None)
    for row, position in enumerate(positions):
        assert keys[row, :, position].equal(key[row]) and values[row, :, position].equal(value[row])
        k, v = (stored[row, :, : position + 1].repeat_interleave(group, 0) for stored in (keys, values))
        shares = (torch.einsum("hd,hld->hl", query[row], k) / size**0.5).softmax(-1)
        torch.testing.assert_close(got[row], torch.einsum("hl,hld->hd", shares, v), atol=1e-5, rtol=1e-4)


def test_a_model_decodes_the_same_tokens_through_it(tiny, monkeypatch):
    rollout, prompts = (
        NativeRollout(engine_of(ActorNetwork, tiny.causal("llama"))),
        [random_tokens(70), random_tokens(2)],
    )
    plain = rollout.generate(prompts, [0, 1], Sampling(4, frozenset()))
    monkeypatch.setattr(TokenAttention, "__call__", TokenAttention.in_one_kernel)
    for got, wanted in zip(rollout.generate(prompts, [0, 1], Sampling(4, frozenset())), plain, strict=True):
        assert got.tokens == wanted.tokens and got.log_probs == pytest.approx(wanted.log_probs, abs=1e-4)


def test_the_check_at_start_up_tells_a_right_kernel_from_a_wrong_one(monkeypatch, messages):
    assert kernel_agrees.__wrapped__(CPU, torch.float16, 4, 2, 8)
    monkeypatch.setattr("coati.rollout.kernel.store_and_attend", lambda query, *rest: query)
    assert not kernel_agrees.__wrapped__(CPU, torch.float16, 4, 2, 8) and "failed its check" in messages.text


def test_it_compiles_for_real_cards_and_fits_their_shared_memory(monkeypatch, tmp_path):
    program = """
import triton
from triton.backends.compiler import GPUTarget
from coati.rollout.kernel import _store_and_attend as kernel, constants

# A T4, an RTX 3090 and an H100: compute capability, KiB for each program, type, head size.
for capability, room, kind, size in [(75, 64, "fp16", 64), (86, 99, "bf16", 256), (90, 227, "bf16", 128)]:
    sizes, pointers = constants(8, 4, size), kernel.arg_names[:7]
    types = dict.fromkeys(pointers, "*" + kind) | {"positions": "*i64", "scale": "fp32", "capacity": "i32"}
    aligned = {(index,): [["tt.divisibility", 16]] for index in range(len(pointers))}
    source = triton.compiler.ASTSource(kernel, types | dict.fromkeys(sizes, "constexpr"), sizes, aligned)
    built = triton.compile(source, GPUTarget("cuda", capability, 32))
    assert built.asm["cubin"] and built.metadata.shared <= room * 1024, (capability, built.metadata.shared)
"""
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    run(sys.executable, "-c", program)
