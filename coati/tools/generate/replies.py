"""A frozen model's scored replies to a set of prompts: an RL run's collection, without its updates."""

import math
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, fields, replace
from datetime import date
from functools import cached_property
from itertools import cycle, islice
from typing import Any, cast

from torch import Tensor
from tqdm import tqdm

from coati.agents import Player
from coati.batch import Row
from coati.config import RLConfig
from coati.config.after import RepliesConfig
from coati.config.options import each
from coati.data import EncodedPrompt, longest
from coati.data.splits import column_names, encoded_prompts
from coati.distributed.workers import Pending
from coati.distributed.world import World
from coati.models import Actor, ActorNetwork, Model, Source
from coati.models.lengths import sample_lengths
from coati.recipes.builders import ModelBuilder, open_source, start_strategy
from coati.rewards import RewardContext, Score
from coati.rollout import NativeRollout, Rollout, Sampling
from coati.rollout.placement import check_rollout, start_rollout
from coati.runs.launch import init_worker
from coati.seeding import derive
from coati.strategies import Engine, TrainingEngine
from coati.strategies.compute import Compute
from coati.trainer.assembly import Assembly
from coati.trainer.builders import codec_of, spec_of
from coati.trainer.collector import Collector
from coati.trainer.rewards import RewardBuilder, check_rewards, reward_models
from coati.trainer.stages import stage
from coati.trajectory import Trajectory

TASKS = 100  # that an environment without data sets


class Replies:
    """Making one checks the settings and reads the prompts, but loads no weights. All ranks call each method."""

    def __init__(
        self, config: RepliesConfig, flag: str, world: World, resources: ExitStack, day: str | None = None
    ) -> None:
        """`flag` names the setting that holds the model. What is started here ends with `resources`.

        `day` stands for today, in a template that prints the date.
        """
        self.world, self.resources = world, resources
        self._context = RewardContext(world, config.has_environment, total_steps=1)
        self.samples, self.batch_size = config.samples, config.batch_size
        with world.sync_errors():
            strategy = start_strategy(config, world)
            source = open_source(config, getattr(config, flag), f"--{flag}").as_language_model()
            self.had_template = bool(source.tokenizer.chat_template) and config.template != "none"
            self.config = _rl_config(config)
            if config.template_date is None and "strftime_now" in str(source.tokenizer.chat_template):
                self.config = replace(self.config, template_date=day or date.today().isoformat())
            check_rollout(self.config, world, {})
            rewards = [*ModelBuilder(self.config).reward_models(), *each(config.reward_fn), *each(config.reward_url)]
            if rewards or config.reward_weights is not None:
                check_rewards(self.config, rewards)
            models: dict[str, Model] = {"policy": Actor(source), **reward_models(rewards)}
            self.assembly = Assembly(strategy, models, self.config, as_first_released=False)
            self.lengths = lengths = sample_lengths(self.config, self.assembly.sources | _rival(config, flag))
            self.codec, self.player = codec_of(self.assembly.source, self.config), None
            if config.is_multi_turn:
                self.player = Player(self.config, self.codec, lengths.total, resources, self._context.imported)
                data = self.player.prompts(self.config, lengths)
            else:
                data = encoded_prompts(self.config, self.codec, lengths)
            self.prompts: Sequence[EncodedPrompt] = data.prompts
            if config.prompt_dataset is None:
                self.prompts = list(islice(cycle(data.prompts), config.max_datasets_size or TASKS))
            self.most_tokens = lengths.reach(None if self.player else longest(data.prompts))
            self.sampling = Sampling.of(self.config, self.codec, lengths.reply, lengths.total)
            self.has_reward = bool(rewards or (self.player and self.player.reward))
            self._rewards = RewardBuilder(self.config, rewards, self.assembly, column_names(data), self._context)
        self._spec = spec_of(ActorNetwork, source)

    def batches(self, first: int = 0) -> Iterator[list[list[Trajectory]]]:
        """From batch number `first` on, each prompt's trajectories. Every rank gets them all."""
        size, count = self.batch_size, len(self.prompts)
        if first * size >= count:
            return
        with stage("load"):
            collector = self._collector()
        pace, hidden = 0.2 if sys.stderr.isatty() else 10, not self.world.is_main
        with tqdm(total=count, initial=first * size, unit="prompt", disable=hidden, mininterval=pace) as bar:
            for number in range(first, math.ceil(count / size)):
                batch = self.prompts[number * size : (number + 1) * size]
                prompts = [prompt for prompt in batch for _ in range(self.samples)]
                with stage("evaluate"):
                    played = collector.generate(prompts, derive(self.config.seed, "replies", number), self.samples)
                    if self.has_reward:
                        played = collector.score(prompts, played)
                    else:
                        played = collector.complete(played, _no_scores(played))
                        for own in played:
                            own.source = replace(own.source, prompt=prompts[own.index].prompt)
                self._context.metrics.clear()
                bar.update(len(batch))
                yield [played[start : start + self.samples] for start in range(0, len(played), self.samples)]

    def tools_for(self, trajectory: Trajectory) -> Sequence[Mapping[str, Any]]:
        """The schemas that the model was shown."""
        player = self.player
        name = player.environments.name_for(trajectory.columns) if player and player.environments.factories else ""
        return (player and player.schemas[name]) or trajectory.source.seen.tools

    def log_probs(self, rows: Sequence[Row]) -> list[Tensor]:
        """For rows that all ranks hold, of each trained token [N], at the sampling temperature."""
        with stage("evaluate"):
            return self._engine.infer_together(rows, self.sampling.temperature)

    @cached_property
    def _engine(self) -> Engine:
        return self.assembly.strategy.prepare(self._spec)

    def _collector(self) -> Collector:
        reward = self._rewards.build(self.player.reward if self.player else None) if self.has_reward else None
        rollout, policy = self._rollout(), lambda rows, temperature: self._engine.start_infer(rows, temperature)
        return Collector(
            self.world, self.codec, rollout, self.sampling, reward, self._context, None, policy, self.player
        )

    def _rollout(self) -> Rollout:
        if self.config.rollout == "native":
            return NativeRollout(self._engine)
        strategy, length = self.assembly.strategy, self.most_tokens
        actor = cast(TrainingEngine, _NothingTrained(self.world, strategy.compute))
        rollout = start_rollout(self.config, strategy, self._spec, actor, length, {}, self.resources, init_worker)
        rollout.has_exact_log_probs = True  # no update follows, so vLLM's own will do, and its copy is the only one
        return rollout


@dataclass(frozen=True)
class _NothingTrained:
    """The actor of a rollout in other processes, which load the model themselves and need no weights sent."""

    world: World
    compute: Compute
    steps: int = 0

    def named_weights(self) -> Iterator[tuple[str, Tensor]]:
        return iter(())


def _rival(config: RepliesConfig, flag: str) -> dict[str, Source]:
    """The other model of a comparison. Both get the limits that suit the one with the shorter context."""
    other = "pretrain" if flag == "baseline" else "baseline"
    model = getattr(config, other, None)
    return {} if model is None else {"rival": open_source(config, model, f"--{other}")}


def _rl_config(config: RepliesConfig) -> RLConfig:
    """Prompts, rewards and rollouts are built as a run with the same flags builds them."""
    shared = {setting.name for setting in fields(config)} & {setting.name for setting in fields(RLConfig)}
    settings: dict[str, Any] = {name: getattr(config, name) for name in shared - {"resume", "overwrite"}}
    if config.rollout == "vllm" and not (config.rollout_memory or config.rm_path or getattr(config, "baseline", None)):
        settings["rollout_memory"] = 0.85
    return RLConfig(**settings)


def _no_scores(played: Sequence[Trajectory]) -> Pending[list[Score]]:
    return lambda: [Score(math.nan, {}) for trajectory in played if not trajectory.fault]
