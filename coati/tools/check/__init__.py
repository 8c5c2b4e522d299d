"""`coati check`: play a few samples as training would, in this process, and write nothing."""

from contextlib import ExitStack
from dataclasses import replace

from coati.assembly import Assembly
from coati.assembly.builders import spec_of
from coati.assembly.resolve import episodes_of
from coati.assembly.rewards import check_rewards, reward_models
from coati.config.trials import CheckConfig
from coati.distributed.terminal import harmless
from coati.distributed.world import World
from coati.models import ActorNetwork
from coati.models.lengths import sample_lengths
from coati.recipes.builders import start_strategy
from coati.recipes.training import models_and_rewards
from coati.rollout import NativeRollout
from coati.runs.console import console
from coati.sampling import ScoringModels
from coati.sampling.order import PromptOrder
from coati.sampling.setup import SamplerSetup
from coati.tools.check.findings import findings, transcripts

__all__ = ["check"]


def check(config: CheckConfig) -> str:
    """Play the first samples that training would draw, and give a report on them."""
    config = replace(config, strategy="naive", offload=False, frozen_models="replicate")
    world = World.alone()
    with console(world), ExitStack() as resources:
        strategy, models = start_strategy(config, world), models_and_rewards(config)
        rewards = models["reward"]
        check_rewards(config, rewards)
        assembly = Assembly(strategy, {"actor": models["actor"], **reward_models(rewards)}, config)
        lengths = sample_lengths(config, assembly.sources)
        setup = SamplerSetup(config, assembly, rewards, lengths, resources)
        setup.require_reward()
        setup.load_reward()
        rollout = NativeRollout(assembly.strategy.prepare(spec_of(ActorNetwork, assembly.source)))
        episodes = replace(episodes_of(config, ranks=1), samples=config.num_prompts * config.group_size)
        samples = setup.sampler(rollout, ScoringModels()).play(PromptOrder(setup.task, episodes, config.seed).draw(1))
    player = setup.task.player
    has_tools = bool(player and any(player.schemas.values()))
    parts = [
        *transcripts(samples, setup.codec, config.num_transcripts),
        findings(samples, config, lengths, has_tools),
    ]
    return harmless("\n\n".join(parts))
