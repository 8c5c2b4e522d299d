"""Build a run's one reward from the models, functions, servers and judges that the user gave."""

import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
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
from coati.config.rewards import RewardOptions
from coati.config.tasks import naming_task
from coati.errors import UserError
from coati.migration import keeping_rules
from coati.models import Model, RewardModel, Source
from coati.rewards import Judge, Reward, RewardContext, WeightedSum
from coati.rewards.build import functions_and_servers
from coati.rewards.judge import JudgeReward

log = logging.getLogger(__name__)

RewardsByTask = Mapping[str, Sequence[Any]]


def rewards_of(reward: Any, config: RLConfig | None) -> list[Any]:
    """A trainer's `reward` argument as a list of models, functions, names and URLs. If it is None, the config's."""
    if reward is None and isinstance(config, RLConfig):
        models = [model if isinstance(model, RewardModel) else _opened(model, config) for model in each(config.rm_path)]
        return [*models, *each(config.reward_fn), *each(config.reward_url)]
    for item in each(reward):
        if isinstance(item, torch.nn.Module) and hasattr(item, "config"):
            raise UserError("reward has a bare model. Wrap it: coati.models.RewardModel(model, tokenizer).")
        if not isinstance(item, RewardModel | str) and not callable(item):
            wanted = "a RewardModel, a function, a Judge, FILE.py:NAME or a URL, or a list of these"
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


def rewards_by_task(config: RLConfig, rewards: Sequence[Any]) -> RewardsByTask:
    """Each task's rewards. The models, functions or URLs that a task names replace the run's of that kind.

    The judge of --judge_url is not among `rewards`. It comes last in each task that has one.
    """
    opened: dict[Any, RewardModel] = {}  # so that tasks share a model that several of them name

    def model_at(location: Any) -> RewardModel:
        if location not in opened:
            opened[location] = location if isinstance(location, RewardModel) else _opened(location, config)
        return opened[location]

    by_task = {}
    for task in config.listed_tasks():
        with naming_task(task.name):
            models = [*map(model_at, each(task.rm_path))] or [item for item in rewards if isinstance(item, RewardModel)]
        others = [*each(task.reward_fn or config.reward_fn), *each(task.reward_url or config.reward_url)]
        names_any = task.rm_path or task.reward_fn or task.reward_url
        by_task[task.name] = [*models, *others] if names_any else rewards
    return {name: [*by_task.get(name, rewards), *judges] for name, judges in judges_by_task(config).items()}


def judges_by_task(config: RLConfig) -> dict[str, list[Judge]]:
    """For each task, the judge that its flags name, if any. The run may give some of the flags, and the task others."""
    judges = {}
    for name, task_config in config.task_configs().items():
        with naming_task(name):
            judges[name] = Judge.named_by(task_config)
    for task in config.listed_tasks():
        with naming_task(task.name):
            _check_judge_flags(task, bool(judges[task.name]))
    _check_judge_flags(config, any(judges.values()))
    return judges


def _check_judge_flags(options: RewardOptions, has_judge: bool) -> None:
    for name in ("judge_model", "judge_rubric"):
        if getattr(options, name) is not None and not has_judge:
            raise UserError(f"--{name} is given, but no --judge_url. Give that too, or leave this out.")


def models_in(by_task: RewardsByTask) -> dict[str, Model]:
    """The reward models of all tasks by their roles, each once."""
    return reward_models(list({id(item): item for rewards in by_task.values() for item in rewards}.values()))


def check_rewards(config: RLConfig, by_task: RewardsByTask, required: bool = True) -> None:
    """Refuse flags that do not fit a task's rewards. Unless they are `required`, a task may have none."""
    for name, task_config in config.task_configs().items():
        models = len(reward_models(by_task[name]))
        if by_task[name] or required or task_config.reward_weights is not None:
            with naming_task(name):
                check_reward_counts(task_config, models, len(by_task[name]) - models)
    check_rm_quantize(config, bool(models_in(by_task)))


def check_rm_quantize(config: RLConfig, has_reward_model: bool) -> None:
    if config.rm_quantize and not has_reward_model:
        raise UserError("--rm_quantize is given, but no reward model. Give --rm_path, or leave it out.")


def check_reward_counts(config: RLConfig, models: int, others: int) -> None:
    """Refuse flags that do not fit the number of reward `models`, and of `others`: functions, servers and judges."""
    if not models + others and not config.is_self_contained:
        algorithm = type(config).__name__.removesuffix("Config")
        cure = "Give --rm_path DIR (from `coati reward`), --reward_fn FILE.py:NAME, --reward_url URL or --judge_url URL"
        raise UserError(f"{algorithm} needs a reward. {cure}.")
    weights = each(config.reward_weights)
    if weights and len(weights) != models + others:
        cure = "Give one for each: first the models, then the functions, then the URLs, then the judge"
        raise UserError(f"--reward_weights has {len(weights)} weights for {models + others} rewards. {cure}.")
    if weights and not any(weights) and not config.is_self_contained:
        raise UserError("--reward_weights are all 0, which leaves nothing to learn. Change one.")


class RewardModels:
    """A run's reward models. Tasks that read one in the same way share one copy of it."""

    def __init__(self, assembly: Assembly) -> None:
        self.assembly = assembly
        self._loaded: dict[tuple[str, str | None, int | None], tuple[str, Reward]] = {}

    def role_of(self, model: Model) -> str:
        return next(role for role, other in self.assembly.models.items() if other is model)

    def load(self, role: str, label: str | None, max_len: int | None) -> tuple[str, Reward]:
        """The model as a reward, with its name in the metrics."""
        if (role, label, max_len) not in self._loaded:
            self._loaded[role, label, max_len] = self._load(role, label, max_len)
        return self._loaded[role, label, max_len]

    @cached_property
    def _strategy(self) -> Any:
        return self.assembly.frozen_strategy_for("reward", vars(self.assembly.config)["rm_quantize"])

    def _load(self, role: str, label: str | None, max_len: int | None) -> tuple[str, Reward]:
        assembly = self.assembly
        source, policy = assembly.sources[role], assembly.source.tokenizer
        location = assembly.models[role].settings.get("pretrain")
        location = location.settings.get("pretrain") if isinstance(location, Model) else location
        if location is None and source.new_head and source.tokenizer.get_vocab() == policy.get_vocab():
            source.tokenizer.chat_template = source.tokenizer.chat_template or policy.chat_template
        options = keeping_rules(DataOptions(), vars(assembly.config))  # the policy's template options do not apply
        limit = reading_limit(location, source, max_len, "--rm_max_len", options)
        reward = model_reward(self._strategy, source, label, limit, options)
        assembly.attach(role, reward.engine)
        return Path(location).absolute().name if isinstance(location, str | Path) else "model", reward


class RewardBuilder:
    """A task's reward in two steps: the constructor checks and imports, and `build` loads weights."""

    def __init__(
        self,
        config: RLConfig,
        rewards: Sequence[Any],
        of_environment: Reward | None,
        models: RewardModels,
        columns: Iterable[str],
        context: RewardContext,
        task: str,
    ) -> None:
        self.config, self.rewards, self.of_environment, self.models = config, rewards, of_environment, models
        by_role = {models.role_of(model): model for model in reward_models(rewards).values()}
        self.labels = _labels(config, by_role, models.assembly.sources)
        functions = [item for item in each(config.reward_fn) if not isinstance(item, Judge)]
        without_judges, tokenizer = replace(config, reward_fn=functions), models.assembly.source.tokenizer
        others = list(functions_and_servers(without_judges, tokenizer, columns, context))
        self.functions, self.servers = others[: len(functions)], others[len(functions) :]
        self.judges: dict[str, Reward] = {}
        for judge in (item for item in rewards if isinstance(item, Judge)):
            name = _unused_name("judge", self.judges)
            self.judges[name] = JudgeReward(judge, config, context, name, task)

    def build(self) -> Reward:
        """Load the reward models, and give the weighted sum. An environment's own reward has the weight 1."""
        config = self.config
        functions, servers, judges = iter(self.functions), iter(self.servers), iter(self.judges.items())
        named: dict[str, Reward] = {}
        for item in self.rewards:
            if isinstance(item, RewardModel):
                role = self.models.role_of(item)
                name, reward = self.models.load(role, self.labels[role], config.rm_max_len)
            elif isinstance(item, Judge):
                name, reward = next(judges)
            else:
                name, reward = next(servers if _is_url(item, config) else functions)
            named[_unused_name(name, named)] = reward
        if self.of_environment:
            named[_unused_name("agent" if config.has_agent else "environment", named)] = self.of_environment
        if len(named) == 1 and config.reward_weights is None:
            return next(iter(named.values()))
        weights = (*each(config.reward_weights), *[1.0] * len(named))[: len(named)]
        log.info("The reward is %s.", " + ".join(f"{w:g} * {name}" for w, name in zip(weights, named, strict=True)))
        return WeightedSum(named, weights)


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
