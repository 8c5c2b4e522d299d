import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import TopKLogitsWarper, TopPLogitsWarper

from coati.rollout import Sampling
from coati.rollout.sampler import compiled_distribution, distribution, sample
from coati.seeding import derive

DRAWS = 40_000


def noise(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def assert_follows(tokens, probs):
    counts, possible = torch.bincount(tokens, minlength=len(probs)), probs > 0
    assert counts[~possible].sum() == 0
    expected, freedom = probs[possible] * len(tokens), possible.sum() - 1
    assert ((counts[possible] - expected).square() / expected).sum() < freedom + 4 * (2 * freedom).sqrt()


@pytest.mark.parametrize("varied", ["seeds", "positions"])
@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"), [(1, 0, 1), (0.7, 0, 1), (2, 5, 1), (1, 0, 0.8), (1, 9, 0.7)]
)
def test_tokens_follow_the_distribution(temperature, top_k, top_p, varied):
    logits = noise(1, 23)
    seeds = torch.tensor([derive(i if varied == "seeds" else 0) for i in range(DRAWS)])
    positions = torch.arange(DRAWS) * (varied == "positions")
    draw = sample(logits.expand(DRAWS, -1), seeds, positions, Sampling(1, frozenset(), temperature, top_k, top_p))
    whole = torch.distributions.Categorical(logits=logits[0] / temperature)
    kept = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k or 23)(None, logits / temperature))
    assert_follows(draw.tokens, kept.softmax(-1)[0])
    torch.testing.assert_close(draw.log_probs, whole.log_prob(draw.tokens))
    torch.testing.assert_close(draw.entropies[0], whole.entropy())


def test_neighbouring_positions_are_independent():
    seeds, sampling = torch.tensor([derive(i) for i in range(DRAWS)]), Sampling(1, frozenset())
    first, second = (sample(torch.zeros(DRAWS, 5), seeds, seeds * 0 + at, sampling).tokens for at in (3, 4))
    assert_follows(first * 5 + second, torch.full((25,), 1 / 25))


def test_rounding_noise_does_not_change_the_draws():
    logits, seeds = noise(300, 50_000), torch.tensor([derive(i) for i in range(300)])
    draws = (sample(x, seeds, seeds * 0, Sampling(1, frozenset())) for x in (logits, logits + 1e-4 * logits.flip(0)))
    assert torch.equal(*(draw.tokens for draw in draws))


@given(st.integers(1, 200), st.data())
def test_a_certain_token_is_drawn_from_any_vocabulary(size, data):
    certain = data.draw(st.integers(0, size - 1))
    logits = torch.full((4, size), -torch.inf).index_fill(1, torch.tensor(certain), 0)
    draw = sample(logits, torch.arange(4), torch.arange(4), Sampling(1, frozenset()))
    assert draw.tokens.tolist() == [certain] * 4 and draw.entropies.tolist() == [0] * 4


def test_entropies_stay_in_fp32_under_autocast():
    logits, rows = noise(4, 999), torch.arange(4)
    with torch.autocast("cpu", torch.bfloat16):
        draw = sample(logits, rows, rows, Sampling(1, frozenset()))
    torch.testing.assert_close(draw.entropies, torch.distributions.Categorical(logits=logits).entropy())


def test_a_compiled_sampler_is_used_only_if_it_agrees(monkeypatch, messages):
    monkeypatch.setattr(torch, "compile", lambda plain, **_: lambda logits: plain(logits))
    assert compiled_distribution.__wrapped__(torch.device("cpu")) is not distribution
    monkeypatch.setattr(torch, "compile", lambda plain, **_: lambda logits: plain(logits * 1.01))
    assert compiled_distribution.__wrapped__(torch.device("cpu")) is distribution
    assert "failed its check" in messages.text
