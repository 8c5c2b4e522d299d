"""What an RL run loads before its first episode: the prompts, the rewards, the models and the rollout."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from coati.agents import Player, agent_files
from coati.batch import Row
from coati.config import RLConfig
from coati.data import Codec, longest
from coati.data.splits import PromptData, column_names, encoded_prompts
from coati.errors import UserError
from coati.models import Actor, ActorNetwork, Model
from coati.rewards import Reward, RewardContext
from coati.rewards.build import reward_files, time_limit
from coati.rollout import Sampling
from coati.rollout.placement import check_rollout, start_rollout
from coati.runs.launch import RemoteWorkers, init_worker
from coati.strategies import Engine, Handle, Strategy, TrainingEngine
from coati.trainer.assembly import Rates
from coati.trainer.base import Trainer, require_model
from coati.trainer.builders import codec_of, spec_of
from coati.trainer.callbacks import Callback
from coati.trainer.collector import Collector, TokenScorer
from coati.trainer.prompt_order import PromptOrder
from coati.trainer.rewards import RewardBuilder, check_rewards, reward_models, rewards_of, with_rewards


class RLSetup(Trainer):
    """The part of `RLTrainer` that ends with a `collector` and the actor's `engine`."""

    default_rates = Rates(3e-6, 3e-5, 1e-4)
    needs_reward = True

    def __init__(
        self,
        strategy: Strategy,
        actor: Actor,
        reward: Any = None,
        config: RLConfig | None = None,
        callbacks: Sequence[Callback] = (),
    ) -> None:
        require_model(actor, Actor, "actor")
        self.actor, self.rewards = actor, rewards_of(reward, config)
        models: dict[str, Model] = {"actor": actor, **reward_models(self.rewards)}
        super().__init__(strategy, models, config, callbacks)
        self.config = self._given_config = with_rewards(self.config, self.rewards).with_objective()
        self.workers: RemoteWorkers | None = None  # under --placement, those of the models that live elsewhere
        if self.rewards or self.needs_reward:
            check_rewards(self.config, self.rewards)

    @property
    def group_size(self) -> int:
        """Samples for each prompt."""
        return 1

    def load_data(self) -> Sequence[Sequence[Any]]:
        config, assembly, lengths = self.config, self.assembly, self.assembly.lengths
        self._check_settings()
        assembly.workers = self.workers or {}
        check_rollout(config, self.world, assembly.workers)
        self.codec = codec_of(assembly.source, config)
        self._context = RewardContext(self.world, config.has_environment)
        self._player = self._load_player() if config.is_multi_turn else None
        self.data = self.encode(self.codec)
        self.longest = max(longest(self.data.prompts), longest(self.data.held_out))
        self.order = PromptOrder(self.data.prompts, config, self.run.ranks, self.group_size)
        self.total_steps = self._context.total_steps = self.order.episodes
        self.config = replace(config, num_episodes=self.total_steps, reward_timeout=time_limit(config))
        self.sampling = Sampling.of(config, self.codec, lengths.reply, lengths.total)
        assembly.use_template(self.codec)
        self._reward_builder = RewardBuilder(config, self.rewards, assembly, column_names(self.data), self._context)
        return [self.data.prompts, self.data.ptx]

    def encode(self, codec: Codec) -> PromptData:
        if self._player:
            return self._player.prompts(self.config, self.assembly.lengths)
        return encoded_prompts(self.config, codec, self.assembly.lengths)

    def load_models(self) -> dict[str, Handle]:
        config, assembly = self.config, self.assembly
        reward = self.load_reward()
        self.engine: TrainingEngine = assembly.prepare("actor", ActorNetwork, config.lr, self.optimizer_steps)
        reference = self._load_reference() if config.reference else None
        spec, length = assembly.exports[""].spec, self.longest_sample
        place = assembly.workers, self.run.resources, init_worker
        rollout = start_rollout(config, assembly.strategy, spec, self.engine, length, *place)
        models = reference, self.engine.start_infer
        # A reply's ratio is clipped so tightly that the sampler's rounding in half precision would pass for a change.
        scores_again = config.ratio == "reply" and config.precision != "fp32"
        self.collector = Collector(
            self.world, self.codec, rollout, self.sampling, reward, self._context, *models, self._player, scores_again
        )
        return {"actor": self.engine}

    def load_reward(self) -> Reward | None:
        of_environment = self._player.reward if self._player else None
        return self._reward_builder.build(of_environment) if self.rewards or of_environment else None

    @property
    def longest_sample(self) -> int:
        """The most tokens that a trajectory can reach. vLLM sets memory aside for so many."""
        return self.assembly.lengths.reach(None if self._player else self.longest)

    @property
    def optimizer_steps(self) -> int:
        config = self.config
        samples = config.num_collect_steps * config.experience_batch_size
        return self.total_steps * config.num_update_steps * math.ceil(samples / config.train_batch_size)

    @property
    def has_held_out_rows(self) -> bool:
        return len(self.data.held_out) > 0

    def inputs(self) -> list[tuple[str, Path]]:
        return [(f"--reward_fn {path}", path) for path in reward_files(self.config)] + agent_files(self.config)

    def _check_settings(self) -> None:
        config = self.config
        if config.placement and self.workers is None:
            raise UserError(f"--placement starts its own ranks. Pass the config to coati.train_{self.command}().")
        check_sampling(config, self.command, self.group_size, self.run.ranks)

    def _load_player(self) -> Player:
        length = self.assembly.lengths.total
        player = Player(self.config, self.codec, length, self.run.resources, self._context.imported)
        if not (self.rewards or player.reward) and self.needs_reward:
            raise UserError("--environment_factory has no get_reward method. Add one, or give --reward_fn.")
        return player

    def _load_reference(self) -> TokenScorer:
        assembly = self.assembly
        if "reference" in assembly.workers:
            return assembly.strategy_for("reference").prepare(spec_of(ActorNetwork, assembly.source)).start_infer
        if assembly.tunings["actor"].base_is_reference(assembly.source):
            return partial(self.engine.submit, _without_adapters)
        return partial(assembly.strategy.prepare(spec_of(ActorNetwork, assembly.source)).submit, Engine.infer)


def check_sampling(config: RLConfig, command: str, group_size: int, ranks: int) -> None:
    if config.temperature == 0:
        raise UserError(f"--temperature is 0, but {command.upper()} learns by sampling. Set it above 0.")
    if (samples := config.num_collect_steps * config.experience_batch_size * ranks) % group_size:
        problem = f"--group_size {group_size} does not divide an episode's {samples} samples"
        raise UserError(f"{problem}. Change it, or --experience_batch_size.")


def _without_adapters(actor: Engine, rows: Sequence[Row], temperature: float) -> list[Tensor]:
    """Under LoRA the reference is the actor's own base weights."""
    assert isinstance(actor.module, ActorNetwork)
    with actor.module.as_reference():
        return actor.infer(rows, temperature)
