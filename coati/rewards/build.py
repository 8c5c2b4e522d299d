"""Settings -> the rewards that are no models: functions and servers."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from coati.config.options import each
from coati.config.rewards import RewardOptions
from coati.rewards.base import Reward, RewardContext
from coati.rewards.checks import CHECKS, final_number, math_answer
from coati.rewards.function import ConclusionReward, FunctionReward, split_address
from coati.rewards.remote import RemoteReward, parse_url


def functions_and_servers(
    config: RewardOptions, tokenizer: PreTrainedTokenizerBase, columns: Iterable[str], context: RewardContext
) -> Iterator[tuple[str, Reward]]:
    """Each with its name, in the order of --reward_weights. It holds no collective."""
    columns = list(columns)
    for function in each(config.reward_fn):
        reward = FunctionReward(function, columns, context, config.reward_timeout, context.imported)
        reads_conclusion = reward.function in (final_number, math_answer)
        yield reward.name, ConclusionReward(reward, tokenizer) if reads_conclusion else reward
    for url in each(config.reward_url):
        yield "remote", RemoteReward(url, tokenizer, context.world, config.reward_timeout, config.reward_retries)


def check_addresses(config: RewardOptions) -> None:
    """The form of --reward_fn and --reward_url. It reads no file and asks no server."""
    for function in each(config.reward_fn):
        if isinstance(function, str) and function not in CHECKS:
            split_address(function)
    for url in each(config.reward_url):
        parse_url(url)


def reward_files(config: RewardOptions) -> list[Path]:
    """The files that --reward_fn names, each once."""
    files = (function.rpartition(":")[0] for function in each(config.reward_fn) if isinstance(function, str))
    return list(dict.fromkeys(Path(file) for file in files if file))
