"""Settings -> the rewards that are no models: checks, functions and servers."""

from collections.abc import Iterable, Iterator
from types import ModuleType

from transformers import PreTrainedTokenizerBase

from coati.config.options import each
from coati.config.rewards import RewardOptions
from coati.rewards.base import Reward, RewardContext
from coati.rewards.checks import CHECKS, AnswerCheck
from coati.rewards.function import FunctionReward
from coati.rewards.remote import RemoteReward


def functions_and_servers(
    config: RewardOptions, tokenizer: PreTrainedTokenizerBase, columns: Iterable[str], context: RewardContext
) -> Iterator[tuple[str, Reward]]:
    """Each with its name, in the order of --reward_weights. It holds no collective."""
    imported: dict[str, ModuleType] = {}
    for function in each(config.reward_fn):
        if isinstance(function, str) and function in CHECKS:
            yield function, AnswerCheck(function, columns)
        else:
            reward = FunctionReward(function, columns, context.world, imported)
            yield reward.name, reward
    for url in each(config.reward_url):
        yield "remote", RemoteReward(url, tokenizer, context.world, config.reward_timeout, config.reward_retries)
