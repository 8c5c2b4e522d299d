import copy
from dataclasses import replace
from typing import NamedTuple

import pytest
import torch

import coati.distributed.world
from coati.models import ActorNetwork
from coati.rollout import NativeRollout
from coati.strategies import TrainingEngine
from coati.trainer import RLTrainer


@pytest.fixture
def rollouts(monkeypatch):
    """Each episode's prompts and replies, in the order of the samples."""
    episodes, generate = [], NativeRollout.generate

    def spy(self, prompts, seeds, sampling):
        replies = generate(self, prompts, seeds, sampling)
        episodes.append((prompts, [reply.tokens for reply in replies]))
        return replies

    monkeypatch.setattr(NativeRollout, "generate", spy)
    monkeypatch.setattr(coati.distributed.world.World, "share", lambda self, items, cost: list(items))
    return episodes


class Step(NamedTuple):
    loss: float
    weights: dict
    gradients: dict

    def assert_is(self, model, loss_of):
        """With this step's weights, the plain `model` has this loss and this gradient under `loss_of(model)`."""
        model.load_state_dict(self.weights)
        model.zero_grad()
        (loss := loss_of(model)).backward()
        assert self.loss == pytest.approx(loss.item(), rel=1e-4, abs=2e-6)
        got = torch.cat([gradient.flatten() for gradient in self.gradients.values()])
        wanted = torch.cat([model.get_parameter(name).grad.flatten() for name in self.gradients])
        assert (got - wanted).norm() < 1e-4 * wanted.norm()


@pytest.fixture
def steps(monkeypatch):
    """Each optimizer step of a policy, before its update."""
    seen, accumulate = [], TrainingEngine._accumulate

    def spy(self, *arguments):
        (losses, shortages), model = accumulate(self, *arguments), self.module.transformer
        if isinstance(self.module, ActorNetwork):
            gradients = {name: weight.grad.clone() for name, weight in model.named_parameters()}
            seen.append(Step(self.combine(losses)["loss"], copy.deepcopy(model.state_dict()), gradients))
        return losses, shortages

    monkeypatch.setattr(TrainingEngine, "_accumulate", spy)
    return seen


@pytest.fixture
def episodes(monkeypatch):
    """The trajectories that each episode trains on."""
    seen, set_scores = [], RLTrainer.set_scores
    monkeypatch.setattr(RLTrainer, "set_scores", lambda self, own: seen.append(own) or set_scores(self, own))
    return seen


@pytest.fixture
def inexact_sampler(monkeypatch):
    """Its log-probs are off by a share of a nat that depends on the token."""
    generate = NativeRollout.generate

    def inexact(*arguments):
        return [
            replace(reply, log_probs=[p - (t % 9 - 4) / 6 for p, t in zip(reply.log_probs, reply.tokens, strict=True)])
            for reply in generate(*arguments)
        ]

    monkeypatch.setattr(NativeRollout, "generate", inexact)
    monkeypatch.setattr(NativeRollout, "has_exact_log_probs", False)
