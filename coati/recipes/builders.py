"""Settings -> the public objects: a strategy and models."""

import logging
import os
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Literal

from coati.assembly.rewards import judges_by_task
from coati.config import ComputeConfig, RewardConfig, RLConfig, RunConfig, SFTConfig, TrainConfig
from coati.config.data import BUILT_IN
from coati.config.options import each
from coati.config.plugins import import_file
from coati.config.tasks import naming_task
from coati.data.sources import DataSource, files_of
from coati.distributed.world import World
from coati.embedded.tokenizer import built_in_tokenizer
from coati.errors import UserError, require_extra
from coati.models import Actor, Model, RewardModel, Source
from coati.models.colossalchat import StateDictFile
from coati.models.families import family_named
from coati.recipes.defaults import embedded_stage
from coati.rewards import RewardContext
from coati.rewards.judge import JudgeReward
from coati.strategies import Strategy, StrategyOptions, create_strategy

log = logging.getLogger(__name__)


def start_strategy(config: ComputeConfig, world: World) -> Strategy:
    """The first thing that a recipe does, because a plug-in may bring the strategy or the model's family."""
    if not isinstance(config, RunConfig):  # a trainer decides for itself, because the built-in task may go on
        world.require_enough_gpus()
    if config.plugin is not None:
        import_file(config.plugin, f"--plugin {config.plugin}")
    options: dict[str, Any] = {
        setting.name: getattr(config, setting.name, setting.default) for setting in fields(StrategyOptions)
    }
    return create_strategy(getattr(config, "strategy", None), world, StrategyOptions(**options))


def open_source(config: ComputeConfig, model: Any, flag: str, configs_only: bool = False) -> Source:
    """`model` is a name, a folder, a loaded model or one of `coati.models`."""
    if isinstance(model, Model):
        return model.source.with_image_limit(config.max_image_pixels)
    source = Source.of(model, built_in_tokenizer() if configs_only else None, flag, 0, config.trust_remote_code)
    return source.with_image_limit(config.max_image_pixels)


def with_state_dict(config: ComputeConfig, source: Source, file: str | Path | None, flag: str) -> Source:
    return source if file is None else source.with_state_dict(StateDictFile(file, flag, config.loralib_alpha))


def open_reward_model(
    config: ComputeConfig, model: Any, flag: str = "--rm_path", base: Any = None, configs_only: bool = False
) -> Source:
    """A classifier, or a state-dict file over the model at `base`."""
    if not _is_file(model):
        return open_source(config, model, flag, configs_only).as_classifier()
    if base is None:
        raise UserError(f"{flag} {model} is a state-dict file. Name the model that it belongs to with --rm_pretrain.")
    source = open_source(config, base, "--rm_pretrain", configs_only)
    return with_state_dict(config, source.as_classifier(new_head=True), model, flag)


@dataclass(frozen=True)
class ModelBuilder:
    """The models that a training config names. `configs_only` is for a memory plan: it reads and trains nothing."""

    config: TrainConfig
    configs_only: bool = False

    def actor(self) -> Actor:
        config = self.config
        source = self._open("pretrain", "model") if isinstance(config, SFTConfig) else self._open_or_embedded()
        source = with_state_dict(config, source.as_language_model(), config.model_path, "--model_path")
        return self._trained(Actor, source)

    def reward_model_to_train(self) -> RewardModel:
        config = self.config
        assert isinstance(config, RewardConfig)
        if config.model_path is not None and not _is_file(config.model_path):
            source = open_reward_model(config, config.model_path, "--model_path", None, self.configs_only)
            if not self.configs_only:
                source.load()  # refuses a folder without a head, which training would otherwise replace
            source = source.expect_family(config.model, "--model")
        else:
            source = with_state_dict(config, self._open_or_embedded(), config.model_path, "--model_path")
            if config.model_path is not None:
                log.info("--model_path was trained on the mean over positions. Now it is read as transformers does.")
        return self._trained(RewardModel, source.as_classifier(new_head=True))

    def reward_models(self) -> list[RewardModel]:
        config = self.config
        assert isinstance(config, RLConfig)
        shared = {"rm_pretrain": config.rm_pretrain, "rm_model": config.rm_model}
        models = []
        for given in each(config.rm_path):
            source = open_reward_model(config, given, base=config.rm_pretrain, configs_only=self.configs_only)
            model = RewardModel(
                source.expect_family(config.rm_model, "--rm_model"), label=getattr(given, "label", None)
            )
            models.append(model.standing_for(pretrain=given, **shared))
        if not implies_reward_model(config):
            return models
        return [RewardModel(self._implied_reward_model(config)).standing_for(**shared)]

    def _implied_reward_model(self, config: RLConfig) -> Source:
        if not (config.pretrain or config.model or config.rm_pretrain or config.rm_model):
            return self._embedded("reward").as_classifier()
        if not self.configs_only:
            log.warning("No --rm_path: the reward model has a random head, so its scores mean nothing.")
        family = "rm_model" if config.rm_model or config.rm_pretrain else "model"
        return self._open("rm_pretrain", family).as_classifier(new_head=True)

    def _trained(self, kind: type[Any], source: Source) -> Any:
        config = self.config
        model = kind(source, lora=config.pretrain.lora if isinstance(config.pretrain, Model) else None)
        return model.standing_for(pretrain=config.pretrain, model_path=config.model_path)

    def _open_or_embedded(self) -> Source:
        is_default = self.config.pretrain is None and self.config.model is None
        return self._embedded("sft") if is_default else self._open("pretrain", "model")

    def _open(self, name: str, family_name: str) -> Source:
        """The model that the setting `name` gives, else a tiny random one of the family that the other names."""
        model, family = getattr(self.config, name), getattr(self.config, family_name)
        if model is not None:
            source = open_source(self.config, model, f"--{name}", self.configs_only)
            return source.expect_family(family, f"--{family_name}")
        source = Source.random(family_named(family or "llama", f"--{family_name}"), built_in_tokenizer(), 0)
        if not self.configs_only:
            log.info("No --%s: building a tiny random %s model with the built-in tokenizer.", name, source.family.name)
        return source

    def _embedded(self, stage: Literal["sft", "reward"]) -> Source:
        if self.configs_only:
            return self._open("pretrain", "model")
        _check_before_training(self.config)
        return open_source(self.config, embedded_stage(stage), "--pretrain" if stage == "sft" else "--rm_path")


def implies_reward_model(config: RLConfig) -> bool:
    """Whether a run without --rm_path gets a reward model all the same: a random one, or the built-in task's."""
    has_reward = config.reward_fn or config.reward_url or config.judge_url or config.is_self_contained
    has_other_signal = has_reward or hasattr(config, "teacher")
    is_built_in = config.pretrain is None and not has_other_signal and not config.tasks
    return not each(config.rm_path) and bool(config.rm_pretrain or config.rm_model or is_built_in)


def _check_before_training(config: TrainConfig) -> None:
    """A mistyped path or URL, or a missing extra, should not have to wait for an embedded stage."""
    if getattr(config, "rollout", None) == "vllm":
        require_extra("vllm", "--rollout vllm")
    for name in ("dataset", "prompt_dataset", "eval_dataset"):
        dataset = getattr(config, name, None)
        if isinstance(dataset, str) and dataset != BUILT_IN and not files_of(dataset, config.subset):
            DataSource.open(dataset, f"--{name}", config.subset)
    context = RewardContext(World())
    with context.resources:
        for task, judges in judges_by_task(config).items() if isinstance(config, RLConfig) else ():
            with naming_task(task):
                for judge in judges:
                    JudgeReward(judge, judge.options, context)  # which refuses one that cannot be reached


def _is_file(model: Any) -> bool:
    return isinstance(model, str | Path) and os.path.isfile(model)
