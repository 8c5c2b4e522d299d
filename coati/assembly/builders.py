"""Build from a model's source what a strategy, the data and the rewards need."""

import copy
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from coati.config.data import DataOptions
from coati.config.lengths import Limit
from coati.config.options import Options
from coati.data import Codec
from coati.migration import reward_model_cut, rules_of
from coati.models import MeanRewardNetwork, Network, RewardNetwork, Source
from coati.models.heads import placeholder_tokens
from coati.models.image_trial import checked_processor
from coati.models.lengths import context_of, within_context
from coati.rewards import ModelReward
from coati.runs.folder import read_record
from coati.strategies import Strategy
from coati.strategies.remote import RemoteStrategy
from coati.strategies.spec import ModelSpec


def spec_of(kind: Callable[..., Network], source: Source, *arguments: object) -> ModelSpec:
    return ModelSpec(partial(kind, source, *arguments), may_skip_parameters=source.family.packs is None)


def with_own_tokenizer(source: Source) -> Source:
    """A copy whose templates can be changed without changing the user's model. The vocabulary stays shared."""
    tokenizer = copy.copy(source.tokenizer)
    tokenizer.init_kwargs = dict(tokenizer.init_kwargs)
    return replace(source, tokenizer=tokenizer)


def codec_of(source: Source, config: Options | None = None) -> Codec:
    embeddings = getattr(source.config.get_text_config(), "vocab_size", None)
    processor = cache(partial(checked_processor, source)) if source.reads_images else None
    marker = getattr(source.config, "boi_token_id", None)  # Gemma's template writes it for an image
    placeholders = frozenset(filter(None, [*placeholder_tokens(source.config), marker]) if source.reads_images else ())
    tokenizer, is_causal = source.tokenizer, not source.is_encoder
    return Codec(tokenizer, source.stop_tokens, is_causal, config, embeddings, processor, placeholders)


def model_reward(
    strategy: Strategy | RemoteStrategy,
    source: Source,
    label: str | None,
    limit: Limit,
    options: DataOptions | None = None,
) -> ModelReward:
    spec = spec_of(MeanRewardNetwork, source) if source.state_dict else spec_of(RewardNetwork, source, None, label)
    return ModelReward(strategy.prepare(spec), codec_of(source, options), limit)


def reading_limit(
    location: Any, source: Source, max_len: int | None, flag: str, config: Options | None = None
) -> Limit:
    """How much of a text a reward model reads. `max_len` is the value of `flag`."""
    if max_len:
        return Limit(within_context(max_len, flag, source), cuts=True)
    record = read_record(location) if isinstance(location, str | Path) else {}
    settings = record.get("settings", {}) if record.get("command") == "reward" else {}
    context = context_of(source)
    cut = reward_model_cut(settings, context, rules_of(config))
    return Limit(cut or context, cuts=cut is not None)
