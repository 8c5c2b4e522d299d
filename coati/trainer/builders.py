"""A model's source -> what a strategy, the data and the rewards need of it."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from coati.config.data import DataOptions
from coati.config.options import Options
from coati.data import Codec
from coati.models import MeanRewardNetwork, Network, RewardNetwork, Source
from coati.rewards import ModelReward
from coati.runs.folder import read_record
from coati.strategies import Strategy
from coati.strategies.remote import RemoteStrategy
from coati.strategies.spec import ModelSpec


def spec_of(kind: Callable[..., Network], source: Source, *arguments: object) -> ModelSpec:
    return ModelSpec(partial(kind, source, *arguments), may_skip_parameters=source.family.packs is None)


def codec_of(source: Source, config: Options | None = None) -> Codec:
    embeddings = getattr(source.config.get_text_config(), "vocab_size", None)
    return Codec(source.tokenizer, source.stop_tokens, not source.is_encoder, config, embeddings)


def model_reward(
    strategy: Strategy | RemoteStrategy,
    source: Source,
    label: str | None,
    max_len: int | None,
    options: DataOptions | None = None,
) -> ModelReward:
    spec = spec_of(MeanRewardNetwork, source) if source.state_dict else spec_of(RewardNetwork, source, None, label)
    return ModelReward(strategy.prepare(spec), codec_of(source, options), max_len)


def trained_max_len(location: Any, source: Source) -> int | None:
    """A reward model reads as much of a text as it did in training, so that a text has one score everywhere."""
    record = read_record(location) if isinstance(location, str | Path) else {}
    return (record.get("command") == "reward" and record.get("settings", {}).get("max_len")) or source.context
