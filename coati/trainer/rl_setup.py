"""What an RL run loads before its first episode, and what it keeps in a checkpoint. There is no algorithm here."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from torch import Tensor

from coati.agents import agent_files
from coati.assembly.arguments import require_model
from coati.assembly.builders import spec_of
from coati.assembly.resolve import Rates
from coati.assembly.rewards import check_rewards, models_in, rewards_by_task, rewards_of, with_rewards
from coati.assembly.settings import Episodes, RLSettings
from coati.batch import Row
from coati.config import RLConfig
from coati.config.lengths import Lengths
from coati.config.rl import NUM_EPISODES
from coati.config.tasks import naming_task
from coati.data import Codec
from coati.data.splits import PromptData, read_prompts
from coati.distributed.workers import Pending
from coati.errors import UserError
from coati.models import Actor, ActorNetwork
from coati.objectives.shaping import KLController, RewardShaper
from coati.rewards.build import reward_files
from coati.rollout.placement import check_rollout, start_rollout
from coati.runs.launch import RemoteWorkers, init_worker
from coati.runs.run import Result
from coati.sampling import ScoringModels
from coati.sampling.ahead import Playing, Started, restored
from coati.sampling.metrics import report_cut_off
from coati.sampling.order import PromptOrder
from coati.sampling.sampler import TokenScorer
from coati.sampling.setup import SamplerSetup
from coati.strategies import Engine, Handle, Strategy, TrainingEngine
from coati.trainer.base import Report, Trainer
from coati.trainer.callbacks import Callback


class RLSetup(Trainer):
    """The part of `RLTrainer` that loads the `tasks`, their `order`, the `sampler` and the actor's `engine`."""

    settings: RLSettings
    default_rates = Rates(3e-6, 3e-5, 1e-4)
    notes_ties = False  # whether the trainer tells `order` of its tied groups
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
        super().__init__(strategy, {"actor": actor}, config, callbacks)
        self.task_rewards = rewards_by_task(self.config, self.rewards)
        check_rewards(self.config, self.task_rewards, self.needs_reward)
        self.models |= models_in(self.task_rewards)
        self.workers: RemoteWorkers | None = None  # under --placement, those of the models that live elsewhere

    def with_arguments(self, config: Any) -> RLConfig:
        return with_rewards(config, self.rewards)

    def inputs(self) -> list[tuple[str, Path]]:
        configs = self.config.task_configs().values()
        functions = [(f"--reward_fn {path}", path) for config in configs for path in reward_files(config)]
        return functions + [file for config in configs for file in agent_files(config)]

    # The data.

    def load_data(self) -> Sequence[Sequence[Any]]:
        config, assembly, episodes = self.config, self.assembly, self.settings.episodes
        if config.placement and self.workers is None:
            raise UserError(f"--placement starts its own ranks. Pass the config to coati.train_{self.command}().")
        check_sampling(config, self.command, episodes)
        self._check_orders()
        assembly.workers = self.workers or {}
        check_rollout(config, self.world, assembly.workers)

        self.setup = SamplerSetup(
            self.settings.tasks, assembly, self.task_rewards, self.run.resources, self.read_prompts
        )
        if self.needs_reward:
            self.setup.require_rewards()
        assembly.use_template(self.setup.codec)
        self.tasks = {task.name: task for task in self.setup.tasks}
        self.ptx = self.setup.tasks[0].data.ptx  # the rows of --pretrain_dataset
        self.longest = max(task.longest_prompt for task in self.setup.tasks)
        self.order = PromptOrder(self.setup.tasks, episodes, config.seed, config.max_epochs, self.world)
        if self.order.streams and config.max_epochs and not config.num_episodes:
            problem = "--max_epochs cannot plan the run, because the length of a stream of prompts is unknown"
            raise UserError(f"{problem}. Give --num_episodes too, or pass a list of the prompts.")
        self.total_steps = min(filter(None, [config.num_episodes, self.order.episodes_needed()]), default=NUM_EPISODES)
        self.setup.context.total_steps = self.total_steps
        return [*(task.data.prompts for task in self.setup.tasks), self.ptx]

    def _check_orders(self) -> None:
        for name, task in self.settings.tasks.items():
            with naming_task(name):
                if task.config.prompt_order == "adaptive" and not self.notes_ties:
                    problem = "--prompt_order adaptive avoids tied groups, which only GRPO learns nothing from"
                    raise UserError(f"{problem}. Use coati grpo, or another order.")

    def read_prompts(self, config: RLConfig, codec: Codec, lengths: Lengths) -> Pending[PromptData]:
        return read_prompts(config, codec, lengths)

    def chosen_from_data(self) -> dict[str, Any]:
        return super().chosen_from_data() | {"num_episodes": self.total_steps}

    @property
    def has_held_out_rows(self) -> bool:
        return any(task.data.held_out for task in self.tasks.values())

    # The models.

    def load_models(self) -> dict[str, Handle]:
        config, assembly = self.config, self.assembly
        self.setup.load_rewards()
        self.engine: TrainingEngine = self.load_trained("actor", ActorNetwork)
        reference = self._load_reference() if config.reference else None
        spec, placement = assembly.exports[""].spec, (assembly.workers, self.run.resources, init_worker)
        rollout = start_rollout(config, assembly.strategy, spec, self.engine, self.longest_trajectory, *placement)
        # A reply's ratio is clipped so tightly that the rollout's rounding in half precision would pass for a change.
        is_exact = rollout.has_exact_log_probs and (config.ratio == "token" or config.precision == "fp32")
        # Agents' timing decides which calls share a batch, and so the last bits of the decoder's log-probs. They would
        # reach the weights, so the trainer computes its own: in a pass of their own, or in an episode's only step.
        self.ignores_sampler = is_exact and self.setup.endpoint is not None
        rescores = not is_exact or (self.ignores_sampler and not self.needs_no_old_log_probs)
        models = ScoringModels(self.engine.start_infer if rescores else None, reference, self.load_teacher())
        self.sampler = self.setup.sampler(rollout, models, lambda: self.step)

        self.kl = KLController(float(config.kl_coef), config.kl_target, config.kl_horizon)
        shaping = config.normalize_rewards, config.reward_scale, config.reward_clip, config.missing_eos_penalty
        self.shapers = {name: RewardShaper(*shaping) for name in self.tasks}
        self.smoothed: float | None = None  # the reward, for the log
        self.started: Started | Playing | None = None  # with --overlap, the next episode
        return {"actor": self.engine}

    def load_trained(self, role: str, network: Any) -> Any:
        """Load the actor or the critic, with a schedule that spans all episodes."""
        episodes = self.settings.episodes
        steps = self.total_steps * episodes.passes * math.ceil(episodes.samples / episodes.minibatch_size)
        return self.assembly.prepare(role, network, self.settings.optimizers[role], steps)

    def load_teacher(self) -> TokenScorer | None:
        return None

    @property
    def needs_no_old_log_probs(self) -> bool:
        """Whether they are needed only in an episode's only step, which computes them anyway."""
        return False

    @property
    def longest_trajectory(self) -> int:
        of_streams = (task.lengths.reach(task.lengths.prompt.tokens) for task in self.order.streams)
        return max([self.setup.longest_trajectory, *of_streams])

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
        state: dict[str, Any] = {"kl_coef": self.kl.coef, "smoothed": self.smoothed, "order": self.order.state()}
        state["shapers"] = list(map(asdict, self.shapers.values()))
        return super().state() | state | (self.started.state() if self.started else {})

    def restore(self, state: Mapping[str, Any]) -> None:
        super().restore(state)
        self.kl.coef, self.smoothed = state["kl_coef"], state["smoothed"]
        self.order.restore(state["order"])
        self.shapers = {name: RewardShaper(**saved) for name, saved in zip(self.tasks, state["shapers"], strict=True)}
        self.started = restored(state, policy_version=self.step - 1) if self.config.overlap else None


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
