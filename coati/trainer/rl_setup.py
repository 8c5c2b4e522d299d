"""What an RL run loads before its first episode, and what it keeps in a checkpoint. There is no algorithm here."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from torch import Tensor

from coati.agents import agent_files
from coati.assembly.arguments import require_model
from coati.assembly.builders import spec_of
from coati.assembly.resolve import Rates
from coati.assembly.rewards import check_rewards, reward_models, rewards_of, with_rewards
from coati.assembly.settings import Episodes, RLSettings
from coati.batch import Row
from coati.config import RLConfig
from coati.config.lengths import Lengths
from coati.config.rl import NUM_EPISODES
from coati.data import Codec
from coati.data.splits import PromptData, encoded_prompts
from coati.errors import UserError
from coati.models import Actor, ActorNetwork, Model
from coati.objectives.shaping import KLController, RewardShaper
from coati.rewards.build import reward_files
from coati.rollout import Reply
from coati.rollout.placement import check_rollout, start_rollout
from coati.runs.launch import RemoteWorkers, init_worker
from coati.runs.run import Result
from coati.sampling import ScoringModels
from coati.sampling.metrics import report_cut_off
from coati.sampling.order import PromptOrder
from coati.sampling.sampler import Started, TokenScorer
from coati.sampling.setup import SamplerSetup
from coati.strategies import Engine, Handle, Strategy, TrainingEngine
from coati.trainer.base import Report, Trainer
from coati.trainer.callbacks import Callback


class RLSetup(Trainer):
    """The part of `RLTrainer` that loads its `task`, the `order` of prompts, the `sampler` and the actor's `engine`."""

    settings: RLSettings
    default_rates = Rates(3e-6, 3e-5, 1e-4)
    needs_reward, unit = True, "episodes"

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
        self.workers: RemoteWorkers | None = None  # under --placement, those of the models that live elsewhere
        if self.rewards or self.needs_reward:
            check_rewards(self.config, self.rewards)

    def with_arguments(self, config: Any) -> RLConfig:
        return with_rewards(config, self.rewards)

    def inputs(self) -> list[tuple[str, Path]]:
        return [(f"--reward_fn {path}", path) for path in reward_files(self.config)] + agent_files(self.config)

    # The data.

    def load_data(self) -> Sequence[Sequence[Any]]:
        config, assembly, episodes = self.config, self.assembly, self.settings.episodes
        if config.placement and self.workers is None:
            raise UserError(f"--placement starts its own ranks. Pass the config to coati.train_{self.command}().")
        check_sampling(config, self.command, episodes)
        assembly.workers = self.workers or {}
        check_rollout(config, self.world, assembly.workers)

        lengths, resources = self.settings.lengths, self.run.resources
        self.setup = SamplerSetup(config, assembly, self.rewards, lengths, resources, self.read_prompts)
        if self.needs_reward:
            self.setup.require_reward()
        assembly.use_template(self.setup.codec)
        self.task, self.longest = self.setup.task, self.setup.task.longest_prompt
        self.order = PromptOrder(self.task, episodes, config.seed, config.max_epochs)
        self.total_steps = min(filter(None, [config.num_episodes, self.order.episodes_needed()]), default=NUM_EPISODES)
        self.setup.context.total_steps = self.total_steps
        return [self.task.data.prompts, self.task.data.ptx]

    def read_prompts(self, config: RLConfig, codec: Codec, lengths: Lengths) -> PromptData:
        return encoded_prompts(config, codec, lengths)

    def chosen_from_data(self) -> dict[str, Any]:
        return super().chosen_from_data() | {"num_episodes": self.total_steps}

    @property
    def has_held_out_rows(self) -> bool:
        return len(self.task.data.held_out) > 0

    # The models.

    def load_models(self) -> dict[str, Handle]:
        config, assembly = self.config, self.assembly
        self.setup.load_reward()
        self.engine: TrainingEngine = self.load_trained("actor", ActorNetwork)
        reference = self._load_reference() if config.reference else None
        spec, placement = assembly.exports[""].spec, (assembly.workers, self.run.resources, init_worker)
        rollout = start_rollout(config, assembly.strategy, spec, self.engine, self.longest_trajectory, *placement)
        # A reply's ratio is clipped so tightly that the rollout's rounding in half precision would pass for a change.
        is_exact = rollout.has_exact_log_probs and (config.ratio == "token" or config.precision == "fp32")
        models = ScoringModels(None if is_exact else self.engine.start_infer, reference, self.load_teacher())
        self.sampler = self.setup.sampler(rollout, models, lambda: self.step)

        self.kl = KLController(float(config.kl_coef), config.kl_target, config.kl_horizon)
        shaping = config.normalize_rewards, config.reward_scale, config.reward_clip, config.missing_eos_penalty
        self.shaper = RewardShaper(*shaping)
        self.smoothed: float | None = None  # the reward, for the log
        self.started: Started | None = None  # with --overlap, the next episode's replies
        return {"actor": self.engine}

    def load_trained(self, role: str, network: Any) -> Any:
        """Load the actor or the critic, with a schedule that spans all episodes."""
        episodes = self.settings.episodes
        steps = self.total_steps * episodes.passes * math.ceil(episodes.samples / episodes.minibatch_size)
        return self.assembly.prepare(role, network, self.settings.optimizers[role], steps)

    def load_teacher(self) -> TokenScorer | None:
        return None

    @property
    def longest_trajectory(self) -> int:
        return self.task.longest_trajectory

    def _load_reference(self) -> TokenScorer:
        assembly = self.assembly
        if "reference" in assembly.workers:
            return assembly.strategy_for("reference").prepare(spec_of(ActorNetwork, assembly.source)).start_infer
        if assembly.tunings["actor"].base_is_reference(assembly.source):
            return partial(self.engine.submit, _without_adapters)
        return partial(assembly.strategy.prepare(spec_of(ActorNetwork, assembly.source)).submit, Engine.infer)

    # Around the episodes.

    def advance(self) -> Report:
        context = self.setup.context  # reward functions read it as `trainer_state`
        context.step, context.total_steps = self.step, self.total_steps
        context.epoch = self.order.passes_after(self.step)
        return super().advance()

    @property
    def done(self) -> bool:
        return super().done or self.order.is_used_up_after(self.step)

    def finish(self) -> Result:
        result = super().finish()
        if rates := [rate for line in result.metrics if (rate := line.get("eos_rate")) is not None and rate >= 0]:
            report_cut_off(1 - fmean(rates), self.settings.lengths)
        return result

    def state(self) -> dict[str, Any]:
        state = {"kl_coef": self.kl.coef, "rewards": asdict(self.shaper), "smoothed": self.smoothed}
        state["replaced_prompts"] = self.order.replaced
        if started := self.started:  # the weights that wrote these replies are in no checkpoint
            state["ahead"] = lambda: list(map(asdict, started.replies()))
        return super().state() | state

    def restore(self, state: Mapping[str, Any]) -> None:
        super().restore(state)
        self.kl.coef, self.smoothed = state["kl_coef"], state["smoothed"]
        self.order.replaced = state["replaced_prompts"]
        self.shaper = replace(self.shaper, **state["rewards"])
        if self.config.overlap and (replies := [Reply(**reply) for reply in state.get("ahead", ())]):
            self.started = Started(lambda: replies, policy_version=self.step - 1)


def check_sampling(config: RLConfig, command: str, episodes: Episodes) -> None:
    if config.temperature == 0:
        raise UserError(f"--temperature is 0, but {command.upper()} learns by sampling. Set it above 0.")
    if episodes.samples % episodes.group_size:
        problem = f"--group_size {episodes.group_size} does not divide an episode's {episodes.samples} samples"
        raise UserError(f"{problem}. Change it, or --experience_batch_size.")


def _without_adapters(actor: Engine, rows: Sequence[Row], temperature: float) -> list[Tensor]:
    """The reference's log-probs under LoRA, where the reference is the actor with its adapters switched off."""
    assert isinstance(actor.module, ActorNetwork)
    with actor.module.as_reference():
        return actor.infer(rows, temperature)
