"""A frozen model's scored replies to a set of prompts: an RL run's collection, without its updates."""

import math
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, fields, replace
from functools import cached_property
from itertools import cycle, islice
from typing import Any, cast

from torch import Tensor
from tqdm import tqdm

from coati.assembly import Assembly
from coati.assembly.builders import spec_of
from coati.assembly.resolve import task_settings, template_date
from coati.assembly.rewards import check_rewards, models_in, rewards_by_task
from coati.assembly.settings import widest
from coati.batch import Row
from coati.config import RLConfig
from coati.config.after import EvalConfig, RepliesConfig
from coati.config.options import each
from coati.config.tasks import Task as GivenTask
from coati.data import EncodedPrompt
from coati.distributed.world import World
from coati.models import Actor, ActorNetwork, Source
from coati.recipes.builders import ModelBuilder, open_source, start_strategy
from coati.rollout import NativeRollout, Rollout
from coati.rollout.placement import check_rollout, start_rollout
from coati.runs.launch import init_worker
from coati.sampling import Draw, ScoringModels, Task
from coati.sampling.setup import SamplerSetup
from coati.sampling.task import TaskPrompt
from coati.seeding import derive
from coati.strategies import Engine, TrainingEngine
from coati.strategies.compute import Compute
from coati.trainer.stages import stage
from coati.trajectory import Trajectory

RESETS = 100  # without --prompt_dataset, the environment is reset so many times


class Replies:
    """A model and the task that it is to answer. All ranks call each method together.

    The constructor checks the settings and reads the prompts, and `batches` loads the weights.
    """

    def __init__(
        self, config: RepliesConfig, flag: str, world: World, resources: ExitStack, day: str | None = None
    ) -> None:
        """`flag` names the setting that holds the model. What is started here ends with `resources`.

        `day` stands for today, in a template that prints the date.
        """
        self.world, self.resources = world, resources
        self.samples, self.batch_size = config.samples, config.batch_size
        with world.sync_errors():
            strategy = start_strategy(config, world)
            source = open_source(config, getattr(config, flag), f"--{flag}").as_language_model()
            self.had_template = bool(source.tokenizer.chat_template) and config.template != "none"
            run_config = _rl_config(config)
            self.config = replace(run_config, template_date=template_date(run_config, source, day))
            check_rollout(self.config, world, {})
            given = [*ModelBuilder(self.config).reward_models(), *each(config.reward_fn), *each(config.reward_url)]
            rewards = rewards_by_task(self.config, given)
            check_rewards(self.config, rewards, required=False)
            self.assembly = Assembly(strategy, {"policy": Actor(source), **models_in(rewards)}, self.config)
            tasks = task_settings(self.config, self.assembly, rewards, _rival(config, flag))
            self.setup = setup = SamplerSetup(tasks, self.assembly, rewards, resources)
        setup.context.total_steps = 1
        self.tasks, self.codec = {task.name: task for task in setup.tasks}, setup.codec
        self.lengths = widest(task.lengths for task in setup.tasks)
        self.prompts: dict[Task, Sequence[EncodedPrompt]] = {}
        for task in setup.tasks:
            self.prompts[task], task_config = task.data.prompts, tasks[task.name].config
            if task_config.prompt_dataset is None:
                self.prompts[task] = list(islice(cycle(task.data.prompts), task_config.max_datasets_size or RESETS))
        self._spec = spec_of(ActorNetwork, source)

    def batches(self, first: int = 0) -> Iterator[list[list[Trajectory]]]:
        """Each prompt's trajectories, a batch at a time from batch number `first` on. Every rank gets them all."""
        size, count = self.batch_size, sum(map(len, self.prompts.values()))
        if first * size >= count:
            return
        with stage("load"):
            self.setup.load_rewards()
            sampler = self.setup.sampler(self._rollout(), ScoringModels())
        remaining = self.task_prompts(start=first * size)
        pace, hidden = 0.2 if sys.stderr.isatty() else 10, not self.world.is_main
        with tqdm(total=count, initial=first * size, unit="prompt", disable=hidden, mininterval=pace) as bar:
            for number in range(first, math.ceil(count / size)):
                draw = Draw.of(islice(remaining, size), derive(self.config.seed, "replies", number), self.samples)
                with stage("evaluate"):
                    played = sampler.play(draw)
                sampler.context.metrics.clear()
                bar.update(len(played) // self.samples)
                yield [played[start : start + self.samples] for start in range(0, len(played), self.samples)]

    def task_prompts(self, start: int = 0) -> Iterator[TaskPrompt]:
        """The prompts from number `start` on, task by task. Those before it are not read."""
        for task, prompts in self.prompts.items():
            for index in range(start, len(prompts)):
                yield TaskPrompt(task, prompts[index])
            start = max(0, start - len(prompts))

    def has_reward(self, group: Sequence[Trajectory]) -> bool:
        """Whether a prompt's trajectories are meant to have one. If they all failed, only the task can say."""
        task, intact = self.tasks[group[0].task], [trajectory for trajectory in group if not trajectory.fault]
        return any(map(task.rewards, intact)) if intact else task.reward is not None

    def tools_for(self, trajectory: Trajectory) -> Sequence[Mapping[str, Any]]:
        """The schemas that the model was shown."""
        player = self.tasks[trajectory.task].player
        return player.schemas_for(trajectory) if player else trajectory.source.seen.tools

    def log_probs(self, rows: Sequence[Row]) -> list[Tensor]:
        """The log-probs of each row's trained tokens [N], at the sampling temperature. All ranks give the same rows."""
        with stage("evaluate"):
            return self._engine.infer_together(rows, self.config.temperature)

    @cached_property
    def _engine(self) -> Engine:
        return self.assembly.strategy.prepare(self._spec)

    def _rollout(self) -> Rollout:
        if self.config.rollout == "native":
            return NativeRollout(self._engine)
        strategy, length = self.assembly.strategy, self.setup.longest_trajectory
        actor = cast(TrainingEngine, _NothingTrained(self.world, strategy.compute))
        return start_rollout(self.config, strategy, self._spec, actor, length, {}, self.resources, init_worker)


@dataclass(frozen=True)
class _NothingTrained:
    """The actor of a rollout in other processes, which load the model themselves and need no weights sent."""

    world: World
    compute: Compute
    steps: int = 0

    def named_weights(self) -> Iterator[tuple[str, Tensor]]:
        return iter(())


def _rival(config: RepliesConfig, flag: str) -> Source | None:
    """The other model of a comparison. Both get the limits that suit the one with the shorter context."""
    other = "pretrain" if flag == "baseline" else "baseline"
    model = getattr(config, other, None)
    return None if model is None else open_source(config, model, f"--{other}")


def _rl_config(config: RepliesConfig) -> RLConfig:
    """The config of a training run with the same flags, from which the task and the rollout are built."""
    shared = {setting.name for setting in fields(config)} & {setting.name for setting in fields(RLConfig)}
    settings: dict[str, Any] = {name: getattr(config, name) for name in shared - {"resume", "overwrite"}}
    settings["tasks"] = [_asked_task(task, is_measured=isinstance(config, EvalConfig)) for task in config.tasks]
    if config.rollout == "vllm" and not (config.rollout_memory or config.rm_path or getattr(config, "baseline", None)):
        settings["rollout_memory"] = 0.85
    return RLConfig(**settings)


def _asked_task(task: GivenTask, is_measured: bool) -> GivenTask:
    """The task with one set of prompts: its held-out ones if it is measured and has any, else those of training."""
    prompts = task.eval_dataset if is_measured and task.eval_dataset is not None else task.prompt_dataset
    return replace(task, prompt_dataset=prompts, eval_dataset=None)
