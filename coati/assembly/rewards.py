"""Build a run's one reward from the models, functions and servers that the user gave."""

import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import Any

import torch

from coati.assembly import Assembly
from coati.assembly.arguments import with_settings
from coati.assembly.builders import model_reward, reading_limit
from coati.config import RLConfig
from coati.config.data import DataOptions
from coati.config.options import each
from coati.errors import UserError
from coati.migration import keeping_rules
from coati.models import Model, RewardModel, Source
from coati.rewards import Reward, RewardContext, WeightedSum
from coati.rewards.build import functions_and_servers

log = logging.getLogger(__name__)


def rewards_of(reward: Any, config: RLConfig | None) -> list[Any]:
    """A trainer's `reward` argument as a list of models, functions, names and URLs. If it is None, the config's."""
    if reward is None and isinstance(config, RLConfig):
        models = [model if isinstance(model, RewardModel) else _opened(model, config) for model in each(config.rm_path)]
        return [*models, *each(config.reward_fn), *each(config.reward_url)]
    for item in each(reward):
        if isinstance(item, torch.nn.Module) and hasattr(item, "config"):
            raise UserError("reward has a bare model. Wrap it: coati.models.RewardModel(model, tokenizer).")
        if not isinstance(item, RewardModel | str) and not callable(item):
            wanted = "a RewardModel, a function, FILE.py:NAME or a URL, or a list of these"
            raise UserError(f"reward must be {wanted}, not {type(item).__name__}.")
    return list(each(reward))


def reward_models(rewards: Sequence[Any]) -> dict[str, Model]:
    """The reward models among `rewards`, by their roles."""
    models = [item for item in rewards if isinstance(item, RewardModel)]
    return {f"reward {number}" if len(models) > 1 else "reward": model for number, model in enumerate(models, 1)}


def with_rewards(config: RLConfig, rewards: Sequence[Any]) -> RLConfig:
    """A copy of the config that names these rewards, so that run.json records them."""
    models, settings = reward_models(rewards).values(), dict[str, Any]()
    for name, items in {
        "rm_path": [model.settings["pretrain"] for model in models if "pretrain" in model.settings],
        "reward_fn": [item for item in rewards if not isinstance(item, RewardModel) and not _is_url(item, config)],
        "reward_url": [item for item in rewards if _is_url(item, config)],
    }.items():
        settings[name] = items if len(items) > 1 else next(iter(items), None)
    if not set(each(config.reward_url)) <= set(each(settings["reward_url"])):  # a URL may be a secret, so none is shown
        raise UserError("config.reward_url is not among the rewards. Leave reward_url out of the config.")
    for name in ("rm_pretrain", "rm_model"):
        settings[name] = next((model.settings.get(name) for model in models), None)
    return with_settings(config, settings, "reward")


def check_rewards(config: RLConfig, rewards: Sequence[Any]) -> None:
    models = len(reward_models(rewards))
    check_reward_counts(config, models, len(rewards) - models)


def check_reward_counts(config: RLConfig, models: int, others: int) -> None:
    """Refuse flags that do not fit the number of reward `models`, and of `others`: functions and servers."""
    if not models + others and not config.has_environment:
        algorithm = type(config).__name__.removesuffix("Config")
        cure = "Give --rm_path DIR (from `coati reward`), --reward_fn FILE.py:NAME or --reward_url URL"
        raise UserError(f"{algorithm} needs a reward. {cure}.")
    if config.rm_quantize and not models:
        raise UserError("--rm_quantize is given, but no reward model. Give --rm_path, or leave it out.")
    weights = each(config.reward_weights)
    if weights and len(weights) != models + others:
        cure = "Give one for each: first the models, then the functions, then the URLs"
        raise UserError(f"--reward_weights has {len(weights)} weights for {models + others} rewards. {cure}.")
    if weights and not any(weights) and not config.has_environment:
        raise UserError("--reward_weights are all 0, which leaves nothing to learn. Change one.")


class RewardBuilder:
    """A reward in two steps: the constructor checks the settings and imports functions, and `build` loads weights."""

    def __init__(
        self,
        config: RLConfig,
        rewards: Sequence[Any],
        assembly: Assembly,
        columns: Iterable[str],
        context: RewardContext,
    ) -> None:
        self.config, self.rewards, self.assembly = config, rewards, assembly
        self.models = reward_models(rewards)
        self.labels = _labels(config, self.models, assembly.sources)
        self.others = list(functions_and_servers(config, assembly.source.tokenizer, columns, context))

    def build(self, environment: Reward | None = None) -> Reward:
        """Load the reward models, and give the weighted sum. An environment's own reward has the weight 1."""
        config, roles = self.config, iter(self.models)
        strategy = self.assembly.frozen_strategy_for("reward", config.rm_quantize)
        count = len(each(config.reward_fn))
        functions, servers = iter(self.others[:count]), iter(self.others[count:])
        named: dict[str, Reward] = {}
        for item in self.rewards:
            if isinstance(item, RewardModel):
                name, reward = self._model_reward(next(roles), strategy)
            else:
                name, reward = next(servers if _is_url(item, config) else functions)
            named[_unused_name(name, named)] = reward
        if environment:
            named[_unused_name("environment", named)] = environment
        if len(named) == 1 and config.reward_weights is None:
            return next(iter(named.values()))
        weights = (*each(config.reward_weights), *[1.0] * len(named))[: len(named)]
        log.info("The reward is %s.", " + ".join(f"{w:g} * {name}" for w, name in zip(weights, named, strict=True)))
        return WeightedSum(named, weights)

    def _model_reward(self, role: str, strategy: Any) -> tuple[str, Reward]:
        source, policy = self.assembly.sources[role], self.assembly.source.tokenizer
        location = self.models[role].settings.get("pretrain")
        location = location.settings.get("pretrain") if isinstance(location, Model) else location
        if location is None and source.new_head and source.tokenizer.get_vocab() == policy.get_vocab():
            source.tokenizer.chat_template = source.tokenizer.chat_template or policy.chat_template
        options = keeping_rules(DataOptions(), vars(self.config))  # the policy's template options do not apply
        limit = reading_limit(location, source, self.config.rm_max_len, "--rm_max_len", options)
        reward = model_reward(strategy, source, self.labels[role], limit, options)
        self.assembly.attach(role, reward.engine)
        return Path(location).absolute().name if isinstance(location, str | Path) else "model", reward


def _labels(config: RLConfig, models: Mapping[str, Model], sources: Mapping[str, Source]) -> dict[str, str | None]:
    """The label that each model rewards. Those of --rm_label go, in order, to the models that have several."""
    labels, given = list(each(config.rm_label)), {role: getattr(model, "label", None) for role, model in models.items()}
    if not labels or not models:
        return given
    choosing = [role for role in models if sources[role].config.num_labels > 1 or len(models) == 1]
    if len(labels) != len(choosing):
        counts = f"{len(labels)} labels for {len(choosing)} reward models that have several"
        raise UserError(f"--rm_label has {counts}. Give one for each, in the order of --rm_path.")
    for role, label in zip(choosing, labels, strict=True):
        if given[role] not in (None, label):
            raise UserError(f"config.rm_label is {label}, but the RewardModel has {given[role]}. Leave one out.")
    return given | dict(zip(choosing, labels, strict=True))


def _opened(model: Any, config: RLConfig) -> RewardModel:
    return RewardModel(model, trust_remote_code=config.trust_remote_code)


def _is_url(item: Any, config: RLConfig) -> bool:
    return isinstance(item, str) and (item in each(config.reward_url) or re.match(r"https?://", item) is not None)


def _unused_name(name: str, taken: Iterable[str]) -> str:
    names = (name if number == 1 else f"{name}_{number}" for number in count(1))
    return next(name for name in names if name not in taken)
