"""`coati check`: play a few samples as training would, in this process, and write nothing."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace

from coati.assembly import Assembly
from coati.assembly.arguments import require_type
from coati.assembly.builders import spec_of
from coati.assembly.resolve import episodes_of, task_settings
from coati.assembly.rewards import check_rewards, models_in, rewards_by_task
from coati.config.paths import check_paths
from coati.config.tasks import DEFAULT_TASK
from coati.config.trials import CheckConfig
from coati.distributed.terminal import harmless
from coati.distributed.world import World
from coati.models import ActorNetwork
from coati.recipes.builders import start_strategy
from coati.recipes.training import models_and_rewards
from coati.rollout import NativeRollout
from coati.runs.console import console
from coati.sampling import ScoringModels, Task
from coati.sampling.order import PromptOrder
from coati.sampling.setup import SamplerSetup
from coati.tools.check.audit import audits
from coati.tools.check.cost import costs, run_sizes
from coati.tools.check.findings import findings, section, transcripts
from coati.tools.check.forks import explained_forks
from coati.trajectory import Trajectory

__all__ = ["check"]


def check(config: CheckConfig) -> str:
    """Play the first samples that training would draw, audit the rewards on them, and give a report."""
    require_type(config, CheckConfig, "config")
    check_paths(config)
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
            setup.context.counts.clear()
            draw = PromptOrder([replace(task, weight=1)], episodes, config.seed).draw(1)
            written = sampler.write(draw)  # unlike what `score` gives, these keep their environments
            samples = sampler.score(draw, written)
            has_tools = any(task.player and task.player.schemas_for(sample) for sample in samples)
            parts += [] if task.name == DEFAULT_TASK else [f"=== Task {task.name}"]
            parts += transcripts(samples, setup.codec, config.num_transcripts)
            parts.append(findings(samples, config.task_configs()[task.name], task.lengths, has_tools))
            parts += explained_forks(samples, setup.codec)
            if config.audit:
                parts += _audit_and_cost(config, setup, task, written)
    return harmless("\n\n".join(parts))


def _audit_and_cost(config: CheckConfig, setup: SamplerSetup, task: Task, written: list[Trajectory]) -> Iterator[str]:
    intact = sorted((sample for sample in written if not sample.fault), key=lambda sample: sample.index)
    if not intact:
        return
    counts = setup.context.counts.copy()
    for name, found in audits(task.reward, intact, config.group_size, setup.codec.tokenizer):
        alarms = ", ".join(probe for probe, _, advice in found if advice) or "none"
        yield section(f"Audit of {name}", [*found, ("alarms", alarms, "")])
    sizes = run_sizes(config, setup.tasks, task)
    yield section("The whole run, on one rank", costs(task, intact, config, sizes, counts))
