import math
import statistics

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from coati.objectives.advantages import gae, token_rewards, whiten
from coati.objectives.losses import clipped_loss, value_loss
from coati.objectives.preferences import pairwise_loss
from coati.objectives.shaping import KLController, RewardShaper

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
