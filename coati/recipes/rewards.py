"""Flags -> the reward of an RL run."""

import logging
from collections.abc import Iterable

from coati.config.rewards import RewardOptions
from coati.distributed import World
from coati.errors import UserError
from coati.models import Source
from coati.recipes.defaults import embedded_stage
from coati.recipes.parts import model_reward, open_model, open_reward_model, trained_max_len
from coati.rewards import FunctionReward, Reward
from coati.strategies import Strategy

log = logging.getLogger(__name__)


def check_rewards(config: RewardOptions) -> None:
    names_a_model = any(value is not None for value in (config.rm_path, config.rm_pretrain, config.rm_model))
    if config.reward_fn is not None and names_a_model:
        raise UserError(
            "--reward_fn and a reward model (--rm_path, --rm_pretrain, --rm_model) are both given. Keep one."
        )
    if config.reward_fn is None and not names_a_model and config.pretrain is not None:
        raise UserError("PPO needs a reward. Give --rm_path DIR (from `coati reward`) or --reward_fn FILE.py:NAME.")


class RewardPlan:
    """Making one checks the flags, loads no weights and holds no collective."""

    def __init__(self, config: RewardOptions, actor: Source, columns: Iterable[str], world: World) -> None:
        self.config = config
        self.judge = _reward_source(config, actor, config.pretrain is None and config.model is None)
        self.function = None if config.reward_fn is None else FunctionReward(config.reward_fn, columns, world)

    def build(self, strategy: Strategy) -> Reward:
        if self.judge is None:
            assert self.function is not None
            return self.function
        return model_reward(
            strategy, self.judge, self.config.rm_label, trained_max_len(self.config.rm_path, self.judge)
        )


def _reward_source(config: RewardOptions, actor: Source, is_default: bool) -> Source | None:
    if config.reward_fn is not None:
        return None
    if config.rm_path is not None:
        source = open_reward_model(config, config.rm_path, seed=config.seed, base=config.rm_pretrain)
        return source.expect_family(config.rm_model, "--rm_model")
    if is_default and config.rm_pretrain is None and config.rm_model is None:
        return open_reward_model(config, embedded_stage("reward"), seed=config.seed)
    log.warning("No --rm_path: the reward model has a random head, so its scores mean nothing.")
    family = config.rm_model or (None if config.rm_pretrain else config.model)
    source = open_model(config, config.rm_pretrain, family, "rm_").as_classifier(new_head=True)
    if source.tokenizer.get_vocab() == actor.tokenizer.get_vocab():
        source.tokenizer.chat_template = source.tokenizer.chat_template or actor.tokenizer.chat_template
    return source
