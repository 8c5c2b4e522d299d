"""`coati check`: play a few samples as training would, in this process, and write nothing."""

from contextlib import ExitStack
from dataclasses import replace

from coati.assembly import Assembly
from coati.assembly.builders import spec_of
from coati.assembly.resolve import episodes_of, task_settings
from coati.assembly.rewards import check_rewards, models_in, rewards_by_task
from coati.config.tasks import DEFAULT_TASK
from coati.config.trials import CheckConfig
from coati.distributed.terminal import harmless
from coati.distributed.world import World
from coati.models import ActorNetwork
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
        rewards = rewards_by_task(config, models["reward"])
        check_rewards(config, rewards)
        assembly = Assembly(strategy, {"actor": models["actor"], **models_in(rewards)}, config)
        tasks = task_settings(config, assembly, rewards)
        setup = SamplerSetup(tasks, assembly, rewards, resources)
        setup.require_rewards()
        setup.load_rewards()
        rollout = NativeRollout(assembly.strategy.prepare(spec_of(ActorNetwork, assembly.source)))
        sampler, parts = setup.sampler(rollout, ScoringModels()), []
        episodes = replace(episodes_of(config, ranks=1), samples=config.num_prompts * config.group_size)
        for task in setup.tasks:
            samples = sampler.play(PromptOrder([replace(task, weight=1)], episodes, config.seed).draw(1))
            has_tools = bool(task.player and any(task.player.schemas.values()))
            parts += [] if task.name == DEFAULT_TASK else [f"=== Task {task.name}"]
            parts += transcripts(samples, setup.codec, config.num_transcripts)
            parts.append(findings(samples, config.task_configs()[task.name], task.lengths, has_tools))
    return harmless("\n\n".join(parts))
