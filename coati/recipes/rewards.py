"""Flags -> the reward of an RL run."""

import copy
import logging
from collections.abc import Iterable
from dataclasses import replace
from itertools import count
from pathlib import Path

from coati.config.options import each
from coati.config.rewards import RewardOptions
from coati.distributed.world import World
from coati.errors import UserError
from coati.models import Source
from coati.recipes.builders import model_reward, open_model, open_reward_model, trained_max_len
from coati.recipes.defaults import embedded_stage
from coati.rewards import Reward, RewardContext, WeightedSum
from coati.rewards.build import functions_and_servers
from coati.strategies import Strategy
from coati.strategies.remote import RemoteStrategy

log = logging.getLogger(__name__)


def names_a_reward(config: RewardOptions) -> bool:
    return any((config.rm_path, config.rm_pretrain, config.rm_model, config.reward_fn, config.reward_url))


def check_rewards(config: RewardOptions) -> None:
    models, others = reward_counts(config)
    if not models + others:
        algorithm = type(config).__name__.removesuffix("Config")
        cure = "Give --rm_path DIR (from `coati reward`), --reward_fn FILE.py:NAME or --reward_url URL"
        raise UserError(f"{algorithm} needs a reward. {cure}.")
    if config.rm_quantize and not models:
        raise UserError("--rm_quantize is given, but no reward model. Give --rm_path, or leave it out.")
    weights = each(config.reward_weights)
    if weights and len(weights) != models + others:
        cure = "Give one for each: first the models, then the functions, then the URLs"
        raise UserError(f"--reward_weights has {len(weights)} weights for {models + others} rewards. {cure}.")
    if weights and not any(weights):
        raise UserError("--reward_weights are all 0, which leaves nothing to learn. Change one.")


class RewardPlan:
    """Making one checks the flags, loads no weights and holds no collective."""

    def __init__(self, config: RewardOptions, actor: Source, columns: Iterable[str], world: World) -> None:
        self.config = config
        self.models = _models(config, actor)
        self.labels = _labels(config, [source for _, source in self.models])
        self.others = list(functions_and_servers(config, actor.tokenizer, set(columns), RewardContext(world)))

    @property
    def judge(self) -> Source | None:
        """The model that may start the critic."""
        return self.models[0][1] if self.models else None

    def build(self, strategy: Strategy | RemoteStrategy) -> Reward:
        strategy = copy.copy(strategy)  # reward models follow --rm_quantize, and not the policy's --quantize
        strategy.options = replace(strategy.options, quantize=self.config.rm_quantize)
        rewards: dict[str, Reward] = {}
        for (location, source), label in zip(self.models, self.labels, strict=True):
            name = Path(location).absolute().name if location else "model"
            rewards[_unused(name, rewards)] = model_reward(strategy, source, label, trained_max_len(location, source))
        for name, reward in self.others:
            rewards[_unused(name, rewards)] = reward
        if len(rewards) == 1 and self.config.reward_weights is None:
            return next(iter(rewards.values()))
        weights = each(self.config.reward_weights) or (1.0,) * len(rewards)
        log.info("The reward is %s.", " + ".join(f"{w:g} * {name}" for w, name in zip(weights, rewards, strict=True)))
        return WeightedSum(rewards, weights)


def reward_counts(config: RewardOptions) -> tuple[int, int]:
    """How many rewards are models, and how many are not."""
    others = len(each(config.reward_fn)) + len(each(config.reward_url))
    implied = config.rm_pretrain or config.rm_model or (config.pretrain is None and not others)
    return len(each(config.rm_path)) or int(bool(implied)), others


def _models(config: RewardOptions, actor: Source) -> list[tuple[str | None, Source]]:
    """Each with its --rm_path."""
    if paths := each(config.rm_path):
        sources = {path: open_reward_model(config, path, seed=config.seed, base=config.rm_pretrain) for path in paths}
        return [(path, sources[path].expect_family(config.rm_model, "--rm_model")) for path in paths]
    if not reward_counts(config)[0]:
        return []
    if not (config.pretrain or config.model or config.rm_pretrain or config.rm_model):
        return [(None, open_reward_model(config, embedded_stage("reward"), seed=config.seed))]
    log.warning("No --rm_path: the reward model has a random head, so its scores mean nothing.")
    family = config.rm_model or (None if config.rm_pretrain else config.model)
    source = open_model(config, config.rm_pretrain, family, "rm_").as_classifier(new_head=True)
    if source.tokenizer.get_vocab() == actor.tokenizer.get_vocab():
        source.tokenizer.chat_template = source.tokenizer.chat_template or actor.tokenizer.chat_template
    return [(None, source)]


def _labels(config: RewardOptions, sources: list[Source]) -> list[str | None]:
    """The labels go, in order, to the models that have a choice."""
    labels = list(each(config.rm_label))
    if not labels or not sources:
        return [None] * len(sources)
    chooses = [source.config.num_labels > 1 or len(sources) == 1 for source in sources]
    if len(labels) != sum(chooses):
        counts = f"{len(labels)} labels for {sum(chooses)} reward models that have several"
        raise UserError(f"--rm_label has {counts}. Give one for each, in the order of --rm_path.")
    return [labels.pop(0) if choice else None for choice in chooses]


def _unused(name: str, taken: Iterable[str]) -> str:
    names = (name if number == 1 else f"{name}_{number}" for number in count(1))
    return next(name for name in names if name not in taken)
