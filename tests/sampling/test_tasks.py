"""The sampler without a trainer."""

from contextlib import ExitStack

import pytest
import torch

from coati.assembly import Assembly
from coati.assembly.builders import spec_of
from coati.assembly.settings import TaskSettings
from coati.config import RLConfig
from coati.models import Actor, ActorNetwork
from coati.models.lengths import sample_lengths
from coati.rollout import NativeRollout
from coati.sampling import Draw, ScoringModels
from coati.sampling.setup import SamplerSetup
from coati.strategies import create_strategy
from tests.support.models import plain_lm, plain_log_probs

PROMPTS = [{"prompt": [{"role": "user", "content": text}], "bonus": len(text)} for text in ("Hi.", "My lamp", "Why?")]


class TwoTurns:
    def reset(self, **row):
        self.turns = 0
        return ""

    def step(self, reply):
        self.turns += 1
        return "Go on.", 0.25, self.turns == 2


def bonus(completions, bonus, **columns):
    return list(map(float, bonus))


@pytest.fixture
def build(tiny):
    """Gives a task, and a sampler on the same model."""
    with ExitStack() as resources:

        def build(name, rewards, **settings):
            config = RLConfig(prompt_dataset=PROMPTS, precision="fp32", reward_fn=rewards or None, **settings)
            assembly = Assembly(create_strategy(), {"actor": Actor(tiny.causal("llama"))}, config)
            settings = TaskSettings(config, sample_lengths(config, assembly.sources), weight=1)
            setup = SamplerSetup({name: settings}, assembly, {name: rewards}, resources)
            setup.load_rewards()
            engine = assembly.strategy.prepare(spec_of(ActorNetwork, assembly.source))
            return setup.tasks[0], setup.sampler(NativeRollout(engine), ScoringModels(), lambda: 7)

        yield build


def test_tasks_with_their_own_limits_turns_and_rewards_share_a_batch(build, tiny):
    single, sampler = build("single", [bonus], max_new_tokens=9)
    game, _ = build("game", [], max_new_tokens=4, environment=TwoTurns)
    draws = [task.draw(task.data.prompts, seed=3, group_size=2) for task in (single, game)]
    mixed = sampler.play(Draw([draws[place // 2 % 2].prompts[place] for place in range(6)], seed=3, group_size=2))

    assert [trajectory.task for trajectory in mixed] == ["single"] * 2 + ["game"] * 2 + ["single"] * 2
    assert [trajectory.reward for trajectory in mixed] == [3, 3, 0.5, 0.5, 4, 4]
    assert [trajectory.turn_lengths for trajectory in mixed[1:3]] == [[9], [4, 4]]
    assert {trajectory.policy_version for trajectory in mixed} == {7}

    alone, model = list(map(sampler.play, draws)), plain_lm(tiny.causal("llama"))
    for place, trajectory in enumerate(mixed):
        assert trajectory.completion_ids == alone[place // 2 % 2][place].completion_ids
        expected = torch.cat([plain_log_probs(model, row) for row in trajectory.rows]).detach()
        torch.testing.assert_close(trajectory.log_probs, expected, atol=1e-5, rtol=0)
