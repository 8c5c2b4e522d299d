"""The logic around flash attention's variable-length kernel, with the kernel itself written out for the CPU."""

from itertools import pairwise

import pytest
import torch
from torch.nn.attention import varlen

from coati.models.attention import PackedAttention, kernel_agrees
from tests.support.models import CPU


def written_out(query, key, value, starts, _key_starts, longest, _longest_key, *, scale, window_size):
    assert starts.dtype == torch.int32 and longest == starts.diff().max()
    outputs = []
    for start, end in pairwise(starts.tolist()):
        scores = torch.einsum("qhd,khd->hqk", query[start:end], key[start:end]) * scale
        if window_size == (-1, 0):
            scores = scores + torch.full_like(scores[0], -torch.inf).triu(1)
        outputs.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1), value[start:end]))
    return torch.cat(outputs)


@pytest.mark.parametrize("causal", [True, False])
def test_both_routes_agree_with_grouped_heads(monkeypatch, causal):
    monkeypatch.setattr(varlen, "varlen_attn", written_out)
    attention = PackedAttention([5, 3, 3, 1], causal, CPU)
    inputs = torch.randn(12, 4, 8), torch.randn(12, 2, 8), torch.randn(12, 2, 8), 0.3
    torch.testing.assert_close(attention.in_one_kernel(*inputs), attention.by_length(*inputs))


@pytest.mark.parametrize(
    ("kernel", "trusted"), [(written_out, True), (lambda q, *_, **__: q, False), (varlen.varlen_attn, False)]
)
def test_a_wrong_or_missing_kernel_is_noticed_and_reported(monkeypatch, messages, kernel, trusted):
    monkeypatch.setattr(varlen, "varlen_attn", kernel)
    with torch.no_grad():
        assert kernel_agrees.__wrapped__(CPU, torch.float32, 8, True) == trusted
    assert ("failed its check" in messages.text) != trusted
