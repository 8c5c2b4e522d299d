import pytest

import coati.distributed.world
from coati.rollout import NativeRollout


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
