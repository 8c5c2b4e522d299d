import math
import statistics

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from coati.objectives.advantages import gae, token_rewards, whiten
from coati.objectives.losses import clipped_loss, loss_weights, sampler_weights, value_loss
from coati.objectives.preferences import orpo_loss, pairwise_loss
from coati.objectives.shaping import KLController, RewardShaper, length_penalty, standardized_sum

numbers = st.floats(-5, 5)
shares = st.floats(0, 1)


def test_advantages_are_per_token():
    rewards = token_rewards(1.0, torch.zeros(3), torch.zeros(3), kl_coef=0.1)
    assert gae([rewards], [torch.zeros(3)], 1.0, 0.95)[0].tolist() == pytest.approx([0.9025, 0.95, 1])


@given(st.lists(st.lists(st.tuples(numbers, numbers), min_size=1, max_size=8), min_size=1, max_size=4), shares, shares)
def test_gae_is_the_discounted_sum_of_errors(replies, gamma, lam):
    rewards, values = ([torch.tensor([step[i] for step in reply]) for reply in replies] for i in (0, 1))
    for reply, got in zip(replies, gae(rewards, values, gamma, lam), strict=True):
        errors = [r + gamma * after - v for (r, v), (_, after) in zip(reply, [*reply[1:], (0, 0)], strict=True)]
        wanted = [sum((gamma * lam) ** k * error for k, error in enumerate(errors[t:])) for t in range(len(reply))]
        assert got.tolist() == pytest.approx(wanted, abs=1e-4)


def test_whitening_is_over_all_rows_and_survives_a_single_token():
    assert torch.cat(whiten([torch.tensor([1.0]), torch.tensor([3.0])])).tolist() == pytest.approx([-1, 1])
    assert whiten([torch.tensor([4.0])])[0].tolist() == [0]


@given(numbers, numbers, numbers)
def test_clipped_losses_follow_their_formulas(new, old, target):
    ratio, near = math.exp(new - old), old + max(-0.2, min(0.2, new - old))
    tensors = torch.tensor([[new], [old], [target]], dtype=torch.float64)
    surrogate = min(ratio * target, max(0.8, min(1.2, ratio)) * target)
    assert clipped_loss((tensors[0] - tensors[1]).exp(), tensors[2], 0.2, 0.2)[0].item() == pytest.approx(-surrogate)
    assert value_loss(*tensors, 0.2).item() == pytest.approx(max((new - target) ** 2, (near - target) ** 2) / 2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_pair_wrong_by_100_has_loss_100_and_finite_gradients(dtype):
    scores = torch.tensor([-50.0, 50.0], dtype=dtype, requires_grad=True)
    loss = pairwise_loss(scores[:1], scores[1:])
    loss.backward()
    assert loss.item() == 100 and scores.grad.tolist() == [-1, 1]


@pytest.mark.parametrize(("target", "kl", "coef"), [(None, 50, 0.1), (5, 50, 0.102), (5, 0, 0.098), (5, 5.5, 0.101)])
def test_the_kl_coefficient_moves_toward_its_target(target, kl, coef):
    controller = KLController(0.1, target, horizon=100)
    controller.update(kl, samples=10)
    assert controller.coef == pytest.approx(coef)


def test_rewards_are_scaled_then_clipped_then_penalized():
    shape = RewardShaper(normalize=False, scale=2, clip=3, missing_eos_penalty=10)
    assert shape(torch.tensor([1.0, 5.0, -5.0]), torch.tensor([True, True, False])).tolist() == [2, 3, -13]


@given(st.lists(st.lists(st.integers(-9, 9), min_size=1, max_size=5), min_size=1, max_size=4))
def test_rewards_are_normalized_by_all_that_came_so_far(episodes):
    shape, seen = RewardShaper(normalize=True, scale=1, clip=None, missing_eos_penalty=0), []
    for scores in episodes:
        seen += scores
        wanted = [(score - statistics.mean(seen)) / (statistics.pstdev(seen) + 1e-8) for score in scores]
        assert shape(torch.tensor(scores), torch.tensor(True)).tolist() == pytest.approx(wanted, abs=1e-6)


@given(st.lists(st.integers(0, 9), min_size=1, max_size=6))
def test_tokens_or_replies_weigh_alike_or_by_a_constant(lengths):
    def shares(weighting):
        return [weight * length for weight, length in zip(loss_weights(lengths, weighting, 9), lengths, strict=True)]

    assert shares("token") == pytest.approx([length / max(1, sum(lengths)) for length in lengths])
    assert shares("reply") == pytest.approx([bool(length) / len(lengths) for length in lengths])
    assert shares("constant") == pytest.approx([length / 9 / len(lengths) for length in lengths])


@pytest.mark.parametrize(
    ("correction", "wanted"),
    [("token_truncate", [0.5, 2]), ("token_mask", [0.5, 0]), ("reply_truncate", [2, 2]), ("reply_mask", [0, 0])],
)
def test_weights_against_another_sampler_are_truncated_or_masked(correction, wanted):
    for log_ratio in (math.log(6), 1000.0):
        gaps = torch.tensor([math.log(0.5), log_ratio])
        assert sampler_weights(gaps, correction, 2.0).tolist() == pytest.approx(wanted)


def test_the_length_penalty_rises_over_the_last_share_of_the_cap():
    penalties = [length_penalty(length, 100, 0.2) for length in (1, 80, 85, 100, 200)]
    assert penalties == pytest.approx([0, 0, 0.25, 1, 1]) and length_penalty(100, 100, 0) == 0


def test_a_reward_that_is_constant_or_has_no_opinion_adds_nothing_to_the_standardized_sum():
    rewards = torch.tensor([[0, 0.1, math.nan, 5], [10, 0.1, 3, math.nan], [20, 0.1, math.nan, 7]], dtype=torch.float64)
    assert standardized_sum(rewards, [2]).tolist() == pytest.approx([-2 - 0.5**0.5, 0, 2 + 0.5**0.5], abs=1e-3)


def test_orpo_is_finite_for_an_answer_that_is_certain():
    sides = torch.tensor([[0.0, -1.0], [-1.0, 0.0]], requires_grad=True)
    (loss := orpo_loss(*sides, 0.1).sum()).backward()
    assert loss.isfinite() and sides.grad.isfinite().all()
