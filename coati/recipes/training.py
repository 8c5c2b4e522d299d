"""Each training command: its config -> a strategy, models and a trainer -> `fit()`."""

from collections.abc import Sequence
from functools import partial
from typing import Any, TypeVar

from coati.assembly.arguments import require_type
from coati.config import (
    DistillConfig,
    DPOConfig,
    GRPOConfig,
    KTOConfig,
    PPOConfig,
    RewardConfig,
    RLConfig,
    SFTConfig,
    TrainConfig,
)
from coati.config.options import each
from coati.config.paths import check_paths
from coati.distributed.world import World
from coati.errors import UserError
from coati.models import Actor
from coati.recipes.builders import ModelBuilder, open_source, start_strategy
from coati.runs.console import console
from coati.runs.launch import RemoteWorkers, placed
from coati.trainer import (
    Callback,
    DistillTrainer,
    DPOTrainer,
    GRPOTrainer,
    KTOTrainer,
    PPOTrainer,
    Result,
    RewardModelTrainer,
    RLTrainer,
    SFTTrainer,
    Trainer,
)

TrainerT = TypeVar("TrainerT", bound=Trainer)


def train_sft(config: SFTConfig, callbacks: Sequence[Callback] = ()) -> Result:
    """Fine-tune a language model on answers. Under torchrun, call it on every rank."""
    return build_trainer(SFTTrainer, config, callbacks).fit()


def train_reward_model(config: RewardConfig, callbacks: Sequence[Callback] = ()) -> Result:
    """Train a reward model on preference pairs. Under torchrun, call it on every rank."""
    return build_trainer(RewardModelTrainer, config, callbacks).fit()


def train_dpo(config: DPOConfig, callbacks: Sequence[Callback] = ()) -> Result:
    """Tune a language model on preference pairs, with no reward model. Under torchrun, call it on every rank."""
    return build_trainer(DPOTrainer, config, callbacks).fit()


def train_kto(config: KTOConfig, callbacks: Sequence[Callback] = ()) -> Result:
    """Tune a language model on answers with a thumbs-up or thumbs-down. Under torchrun, call it on every rank."""
    return build_trainer(KTOTrainer, config, callbacks).fit()


def train_ppo(config: PPOConfig, callbacks: Sequence[Callback] = ()) -> Result:
    """Improve a policy against a reward model or function. Under torchrun, call it on every rank."""
    return _train_placed(PPOTrainer, config, callbacks)


def train_grpo(config: GRPOConfig, callbacks: Sequence[Callback] = ()) -> Result:
    """Improve a policy by comparing its replies to each prompt. Under torchrun, call it on every rank."""
    return _train_placed(GRPOTrainer, config, callbacks)


def train_distill(config: DistillConfig, callbacks: Sequence[Callback] = ()) -> Result:
    """Teach a policy from a teacher model, on its own samples. Under torchrun, call it on every rank."""
    return _train_placed(DistillTrainer, config, callbacks)


def build_trainer(kind: type[TrainerT], config: TrainConfig, callbacks: Sequence[Callback] = ()) -> TrainerT:
    require_type(config, kind.config_class, "config")
    check_paths(config)
    world = World.join(config.distributed_timeout)
    with console(world), world.sync_errors():
        strategy = start_strategy(config, world)
        return kind(strategy, **models_and_rewards(config), config=config, callbacks=callbacks)


def models_and_rewards(config: TrainConfig, configs_only: bool = False) -> dict[str, Any]:
    """What a config names, as the arguments of its trainer."""
    builder = ModelBuilder(config, configs_only)
    if not isinstance(config, RLConfig):
        return {"model": builder.reward_model_to_train() if isinstance(config, RewardConfig) else builder.actor()}
    others = [*each(config.reward_fn), *each(config.reward_url)]
    if not isinstance(config, DistillConfig):
        return {"actor": builder.actor(), "reward": [*builder.reward_models(), *others]}
    teacher = _teacher(config, configs_only)
    reward_models = builder.reward_models()
    return {"actor": builder.actor(), "teacher": teacher, "reward": [*reward_models, *others]}


def require_teacher(config: DistillConfig) -> None:
    if config.teacher is None:
        raise UserError("Distillation needs a teacher. Give --teacher MODEL.")


def _teacher(config: DistillConfig, configs_only: bool) -> Actor:
    require_teacher(config)
    source = open_source(config, config.teacher, "--teacher", configs_only)
    return Actor(source.as_language_model()).standing_for(pretrain=config.teacher)


def _train_placed(kind: type[RLTrainer], config: RLConfig, callbacks: Sequence[Callback]) -> Result:
    """Here, or with --placement on the ranks that Ray starts."""
    require_type(config, kind.config_class, "config")
    return placed(config, partial(_train_with, kind, config, callbacks))


def _train_with(
    kind: type[RLTrainer], config: RLConfig, callbacks: Sequence[Callback], workers: RemoteWorkers
) -> Result:
    trainer = build_trainer(kind, config, callbacks)
    trainer.workers = workers
    return trainer.fit()
