"""`coati check`: play a few samples as training would, in this process, and write nothing."""

from contextlib import ExitStack
from dataclasses import replace

from coati.agents import Player
from coati.config.check import CheckConfig
from coati.data.splits import column_names, encoded_prompts
from coati.distributed.terminal import harmless
from coati.distributed.world import World
from coati.models import ActorNetwork
from coati.recipes.builders import start_strategy
from coati.recipes.training import models_and_rewards
from coati.rewards import RewardContext
from coati.rollout import NativeRollout, Sampling
from coati.runs.console import console
from coati.seeding import cycled, derive
from coati.tools.check.findings import findings, transcripts
from coati.trainer.assembly import Assembly
from coati.trainer.builders import codec_of, spec_of
from coati.trainer.collector import Collector
from coati.trainer.rewards import RewardBuilder, check_rewards, reward_models

__all__ = ["check"]


def check(config: CheckConfig) -> str:
    """The samples are the first of those that training would draw."""
    config = replace(config, strategy="naive", offload=False, frozen_models="replicate")
    world = World.alone()
    with console(world), ExitStack() as resources:
        strategy, models = start_strategy(config, world), models_and_rewards(config)
        rewards = models["reward"]
        check_rewards(config, rewards)
        assembly = Assembly(strategy, {"actor": models["actor"], **reward_models(rewards)}, config, False)
        lengths = assembly.lengths
        config = replace(config, max_new_tokens=lengths.reply)

        codec, context, player = codec_of(assembly.source, config), RewardContext(world, config.has_environment), None
        if config.is_multi_turn:
            player = Player(config, codec, lengths.total, resources, context.imported)
            player.require_reward(rewards)
            data = player.prompts(config, lengths)
        else:
            data = encoded_prompts(config, codec, lengths)
        own_reward = player.reward if player else None
        reward = RewardBuilder(config, rewards, assembly, column_names(data), context).build(own_reward)
        engine = assembly.strategy.prepare(spec_of(ActorNetwork, assembly.source))
        sampling = Sampling.of(config, codec, lengths.reply, lengths.total)
        rollout = NativeRollout(engine)
        collector = Collector(world, codec, rollout, sampling, reward, context, None, engine.start_infer, player)

        order = cycled(len(data.prompts), 0, config.num_prompts, config.seed, "prompts")
        prompts = [data.prompts[index] for index in order for _ in range(config.group_size)]
        samples = collector.collect(prompts, derive(config.seed, "episode", 1), config.group_size)
    has_tools = bool(player and any(player.schemas.values()))
    parts = [
        *transcripts(samples, codec, config.num_transcripts),
        findings(samples, config, lengths, has_tools),
    ]
    return harmless("\n\n".join(parts))
