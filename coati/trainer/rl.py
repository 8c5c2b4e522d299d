"""The loop that PPO and GRPO share. An episode collects trajectories, and trains on them in minibatches."""

import logging
import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from coati.agents import Player, agent_files
from coati.batch import Row, TokenBatch
from coati.config import Dataset, RLConfig
from coati.data import Codec, EncodedPrompt
from coati.data.splits import PromptData, column_names, encoded_prompts, prompt_rows
from coati.distributed.workers import Pending
from coati.errors import UserError
from coati.models import Actor, ActorNetwork, Model
from coati.models.lengths import sample_length
from coati.objectives.losses import kl_loss, policy_loss
from coati.objectives.shaping import KLController, RewardShaper
from coati.rewards import RewardContext
from coati.rewards.build import reward_files
from coati.rollout import Reply, Sampling
from coati.rollout.placement import check_rollout, start_rollout
from coati.runs.launch import RemoteWorkers, init_worker
from coati.runs.run import Result, Stop
from coati.seeding import cycled, derive, permutation
from coati.strategies import Engine, Handle, Loss, StepStats, Strategy, TrainingEngine
from coati.trainer.arguments import require_shape
from coati.trainer.assembly import Rates
from coati.trainer.base import Report, Trainer, require_model
from coati.trainer.batches import TrajectoryBatch, owners_of
from coati.trainer.builders import codec_of, spec_of
from coati.trainer.callbacks import Callback
from coati.trainer.collector import Collector, TokenScorer, shown, summarize
from coati.trainer.rewards import RewardBuilder, check_rewards, reward_models, rewards_of, with_rewards
from coati.trainer.stages import Stopwatch
from coati.trajectory import Trajectory

log = logging.getLogger(__name__)

SMOOTHING = 0.9  # of the logged reward
MOST_ROLLOUT_GAP = 1.0  # far more than rounding explains


class RLTrainer(Trainer):
    """The base of PPO and GRPO. An algorithm is three choices: `advantages`, `policy_losses` and `token_weights`."""

    default_rates = Rates(3e-6, 3e-5, 1e-4)
    needs_reward = True
    smoothed: float | None  # the reward, for the log
    ahead: Pending[list[Reply]] | None  # with --overlap: the next episode's replies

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
        self.config = self._given_config = with_rewards(self.config, self.rewards)
        self.workers: RemoteWorkers | None = None  # under --placement, those of the models that live elsewhere
        if self.rewards or self.needs_reward:
            check_rewards(self.config, self.rewards)

    def fit(self, prompt_dataset: Dataset | None = None, eval_dataset: Dataset | None = None) -> Result:
        """Train, and export to `config.save_path`. Data that is left out comes from the config."""
        return self.train(prompt_dataset=prompt_dataset, eval_dataset=eval_dataset)

    # The algorithm.

    @abstractmethod
    def advantages(self, trajectories: Sequence[Trajectory]) -> list[Tensor]:
        """An episode's trajectories, of all ranks -> for each, the advantage of each of its tokens [length]."""

    def policy_losses(self, log_probs: Tensor, batch: TrajectoryBatch) -> Tensor:
        """The policy's log-probability of each token [N] -> its loss [N]. This is PPO's clipped surrogate."""
        return policy_loss(log_probs, batch.old_log_probs, batch.advantages, self.config.clip_range)[0]

    def token_weights(self, minibatch: Sequence[Trajectory]) -> list[float]:
        """For each trajectory of an optimizer step, on all ranks, the weight of each of its tokens in the loss."""
        return [1 / sum(trajectory.length for trajectory in minibatch)] * len(minibatch)

    @abstractmethod
    def update(self, trajectories: list[Trajectory], watch: Stopwatch) -> dict[str, float]:
        """Make an episode's optimizer steps, and give their metrics."""

    # An episode.

    def train_step(self) -> Report:
        watch, episode = Stopwatch(), self.step + 1
        prompts = self.prompts_of(episode)
        self._tell_rewards(len(prompts))
        with watch("generate"):
            own = self.collector.generate(prompts, self.seed_of(episode), self.group_size, self.ahead)
            self.ahead = None
            if self.config.overlap and episode < self.total_steps:
                following = self.prompts_of(episode + 1)
                self.ahead = self.collector.start(following, self.seed_of(episode + 1), self.group_size)
        with watch("score"):
            trajectories = self.collector.score(prompts, own)
        return self.learn(trajectories, watch)

    def learn(self, trajectories: list[Trajectory], watch: Stopwatch) -> Report:
        finite = [trajectory for trajectory in trajectories if trajectory.is_finite]
        metrics = self.collector.logged_metrics() | summarize(trajectories)
        metrics |= {"kl_coef": self.kl.coef} if self.config.reference else {}
        metrics |= self.metrics_without_update()
        if lost := metrics["non_finite_samples"]:
            log.warning("Episode %d: left out %d samples with a non-finite reward or log-prob.", self.step + 1, lost)
        self.stop = self._reason_to_stop(metrics)
        if self.stop is None and finite:
            rewards = torch.tensor([trajectory.reward for trajectory in finite], dtype=torch.float64)
            scores = self.shape(rewards, torch.tensor([trajectory.ended for trajectory in finite]))
            for trajectory, score in zip(finite, scores.tolist(), strict=True):
                trajectory.score = score
            metrics |= self.update(finite, watch)
            self.kl.update(metrics.get("kl", 0.0), len(finite))
        elif self.stop is None:
            self.count()
        metrics["reward_smoothed"] = self._smooth(metrics["reward"])
        times = watch.metrics(len(trajectories), sum(trajectory.length for trajectory in trajectories))
        return Report(metrics | {"time/update": 0.0} | times, list(map(shown, trajectories)))

    def set_advantages(self, trajectories: Sequence[Trajectory]) -> None:
        """A truncated importance weight on each makes up for a sampler that was not quite this policy."""
        advantages = list(self.advantages(trajectories))
        if len(advantages) != len(trajectories):
            raise UserError(f"advantages must return one tensor for each of the {len(trajectories)} trajectories.")
        for trajectory, own in zip(trajectories, advantages, strict=True):
            weights = trajectory.sampler_gaps.exp().clamp(max=self.config.importance_cap)
            trajectory.advantages = require_shape(own, weights, "For each trajectory, advantages").float() * weights

    def minibatches(self, trajectories: Sequence[Trajectory]) -> list[list[Trajectory]]:
        """Those of all passes over the episode."""
        config, count = self.config, len(trajectories)
        size, minibatches = config.train_batch_size * self.run.ranks, []
        for epoch in range(config.num_update_steps):
            order = [trajectories[i] for i in permutation(count, config.seed, "minibatches", self.step + 1, epoch)]
            minibatches += [order[start : start + size] for start in range(0, count, size)]
        return minibatches

    def update_actor(self, minibatch: list[Trajectory], kl_coef: float = 0.0) -> StepStats:
        """One step on (1 - c) * (policy loss + kl_coef * KL) + c * ptx, each a mean over its tokens on all ranks."""
        config, engine, ptx = self.config, self.engine, self._ptx_examples()
        owners, weights = owners_of(minibatch), dict(zip(minibatch, self.token_weights(minibatch), strict=True))
        tokens = sum(trajectory.length for trajectory in minibatch)
        ptx_tokens, ptx_coef = sum(len(row.trained) for rows in ptx for row in rows), config.ptx_coef if ptx else 0.0

        def loss(log_probs: Tensor, rows: TokenBatch[Row]) -> Loss:
            if rows.rows[0] not in owners:
                ptx_loss = -log_probs.sum() / ptx_tokens
                return Loss(ptx_coef * ptx_loss, {"ptx_loss": ptx_loss})
            batch = TrajectoryBatch.of(rows, owners)
            weight = batch.join([torch.full((own.length,), weights[own]) for own in batch.trajectories])
            losses = require_shape(self.policy_losses(log_probs, batch), log_probs, "policy_losses")
            sums = {"policy_loss": (weight * losses).sum()}
            total = sums["policy_loss"]
            if kl_coef:
                sums["kl_loss"] = (weight * kl_loss(log_probs, batch.reference_log_probs)).sum()
                total = total + kl_coef * sums["kl_loss"]
            _, clipped = policy_loss(log_probs.detach(), batch.old_log_probs, batch.advantages, config.clip_range)
            sums["clip_fraction"] = clipped.sum() / tokens
            ratio_error = (log_probs - batch.old_log_probs).expm1().abs().max()
            return Loss((1 - ptx_coef) * total, sums, peaks={"ratio_error": ratio_error})

        batches = engine.micro_batches(engine.share([own.rows for own in minibatch]), config.temperature)
        stats = engine.step(batches + engine.micro_batches(engine.share(ptx)), loss)
        self.callbacks.call("on_step", engine.steps, stats.summary())
        return stats

    def metrics_without_update(self) -> dict[str, float]:
        unknown = ("lr", "grad_norm", "policy_loss", "clip_fraction", "first_ratio_error")
        return {**dict.fromkeys(unknown, math.nan), "optimizer_steps": 0}

    def evaluate(self) -> Report:
        if not self.data.held_out:
            return Report()
        trajectories = self.collector.collect(self.data.held_out, derive(self.config.seed, "evaluation"))
        return Report(self.collector.logged_metrics() | summarize(trajectories), list(map(shown, trajectories)))

    @property
    def group_size(self) -> int:
        """Samples for each prompt."""
        return 1

    def prompts_of(self, episode: int) -> list[EncodedPrompt]:
        config = self.config
        count = config.num_collect_steps * config.experience_batch_size * self.run.ranks // self.group_size
        order = cycled(len(self.data.prompts), (episode - 1) * count, count, config.seed, "prompts")
        return [prompt for index in order for prompt in [self.data.prompts[index]] * self.group_size]

    def seed_of(self, episode: int) -> int:
        return derive(self.config.seed, "episode", episode)

    def _tell_rewards(self, samples: int) -> None:
        context = self.collector.context
        context.step, context.total_steps = self.step, self.total_steps
        context.epoch = self.step * samples / self.group_size / len(self.data.prompts)

    def _reason_to_stop(self, metrics: Mapping[str, float]) -> Stop | None:
        config = self.config
        is_same_policy = not (config.overlap or config.top_k or config.top_p < 1)
        if is_same_policy and (gap := metrics.get("rollout_gap", 0)) > MOST_ROLLOUT_GAP:
            problem = f"The rollout engine is {gap:.1f} nats a token from the actor, so it does not run the same model"
            return Stop(f"{problem}. Use --rollout native.", failed=True)
        if config.kl_coef > 0 and (kl := metrics.get("kl", 0.0)) > config.max_kl:
            cure = "Raise --kl_coef or lower --lr; or raise --max_kl if this much is meant"
            return Stop(f"KL ran away: {kl:.1f} nats a sequence is above --max_kl {config.max_kl:g}. {cure}.")
        return None

    def _ptx_examples(self) -> list[Sequence[Row]]:
        size = self.config.ptx_batch_size * self.run.ranks if self.data.ptx and self.config.ptx_coef else 0
        order = cycled(len(self.data.ptx), self.engine.steps * size, size, self.config.seed, "ptx")
        return [self.data.ptx[index] for index in order]

    def _smooth(self, reward: float) -> float:
        if math.isfinite(reward):
            self.smoothed = reward if self.smoothed is None else SMOOTHING * self.smoothed + (1 - SMOOTHING) * reward
        return math.nan if self.smoothed is None else self.smoothed

    # Starting, and going on.

    def load_data(self) -> Sequence[Sequence[Any]]:
        config, assembly = self.config, self.assembly
        if config.temperature == 0:
            raise UserError(f"--temperature is 0, but {self.command.upper()} learns by sampling. Set it above 0.")
        if config.placement and self.workers is None:
            raise UserError(f"--placement starts its own ranks. Pass the config to coati.train_{self.command}().")
        assembly.workers = self.workers or {}
        check_rollout(config, self.world, assembly.workers)
        self.codec = codec_of(assembly.source, config)
        self._context = RewardContext(self.world, config.has_environment, total_steps=config.num_episodes)
        self._player = None
        if config.is_multi_turn:
            length = sample_length(config, assembly.source)
            self._player = Player(config, self.codec, length, self.run.resources, self._context.imported)
            if not (self.rewards or self._player.reward) and self.needs_reward:
                raise UserError("--environment_factory has no get_reward method. Add one, or give --reward_fn.")
        self.data, self.total_steps = self.encode(self.codec), config.num_episodes
        self.sampling = Sampling.of(config, self.codec, config.max_new_tokens)
        assembly.use_stop_tokens(self.codec.stop_tokens)
        self._reward_builder = RewardBuilder(config, self.rewards, assembly, column_names(self.data), self._context)
        return [self.data.prompts, self.data.ptx]

    def encode(self, codec: Codec) -> PromptData:
        config = self.config
        if self._player:
            return self._player.prompts(config)
        return encoded_prompts(config, prompt_rows(config), codec, config.max_input_len, config.max_new_tokens)

    def load_models(self) -> dict[str, Handle]:
        config, assembly = self.config, self.assembly
        player = self._player
        own_reward = player.reward if player else None
        reward = self._reward_builder.build(own_reward) if self.rewards or own_reward else None
        self.engine: TrainingEngine = assembly.prepare("actor", ActorNetwork, config.lr, self.optimizer_steps)
        reference = self._load_reference() if config.reference else None
        spec, length = assembly.exports[""].spec, sample_length(config, assembly.source)
        place = assembly.workers, self.run.resources, init_worker
        rollout = start_rollout(config, assembly.strategy, spec, self.engine, length, *place)
        models = reference, self.engine.start_infer
        self.collector = Collector(
            self.world, self.codec, rollout, self.sampling, reward, self._context, *models, player
        )
        self.kl = KLController(config.kl_coef, config.kl_target, config.kl_horizon)
        self.shape = RewardShaper(
            config.normalize_rewards, config.reward_scale, config.reward_clip, config.missing_eos_penalty
        )
        self.smoothed = self.ahead = None
        return {"actor": self.engine}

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

    def state(self) -> dict[str, Any]:
        own = {"kl_coef": self.kl.coef, "rewards": asdict(self.shape), "smoothed": self.smoothed}
        if ahead := self.ahead:  # the weights that wrote these replies are in no checkpoint
            own["ahead"] = lambda: list(map(asdict, ahead()))
        return super().state() | own

    def restore(self, state: Mapping[str, Any]) -> None:
        super().restore(state)
        self.kl.coef, self.smoothed = state["kl_coef"], state["smoothed"]
        self.shape = replace(self.shape, **state["rewards"])
        if self.config.overlap and (replies := [Reply(**reply) for reply in state.get("ahead", ())]):
            self.ahead = lambda: replies

    def _load_reference(self) -> TokenScorer:
        assembly = self.assembly
        if "reference" in assembly.workers:
            return assembly.strategy_for("reference").prepare(spec_of(ActorNetwork, assembly.source)).start_infer
        if assembly.tunings["actor"].base_is_reference(assembly.source):
            return partial(self.engine.submit, _without_adapters)
        return partial(assembly.strategy.prepare(spec_of(ActorNetwork, assembly.source)).submit, Engine.infer)


def actor_metrics(steps: Sequence[StepStats]) -> dict[str, float]:
    """Means over an episode's optimizer steps."""
    keys = [key for key in steps[0].metrics if key not in ("loss", "ratio_error")]
    return {
        "lr": steps[0].lr,
        "grad_norm": fmean(stats.grad_norm for stats in steps),
        **{key: fmean(stats.metrics[key] for stats in steps) for key in sorted(keys)},
        "first_ratio_error": steps[0].metrics["ratio_error"],
        "optimizer_steps": sum(not stats.skipped for stats in steps),
    }


def _without_adapters(actor: Engine, rows: Sequence[Row], temperature: float) -> list[Tensor]:
    """Under LoRA the reference is the actor's own base weights."""
    assert isinstance(actor.module, ActorNetwork)
    with actor.module.as_reference():
        return actor.infer(rows, temperature)
