"""Flags -> the models, codecs and length limits that several recipes need."""

import logging
from collections.abc import Callable
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any

from coati.config import ComputeConfig, RLConfig, TrainConfig
from coati.config.options import Options
from coati.config.plugins import import_file
from coati.data import Codec
from coati.distributed.world import World
from coati.embedded.tokenizer import built_in_tokenizer
from coati.errors import UserError
from coati.models import MeanRewardNetwork, Network, RewardNetwork, Source
from coati.models.colossalchat import StateDictFile
from coati.models.families import family_named
from coati.rewards import ModelReward
from coati.runs.folder import read_record
from coati.strategies import Strategy, StrategyOptions, create_strategy
from coati.strategies.remote import RemoteStrategy
from coati.strategies.spec import ModelSpec

log = logging.getLogger(__name__)


def open_model(config: TrainConfig, location: str | Path | None, family: str | None, prefix: str = "") -> Source:
    """The model at `location`, else a tiny random one of `family`. `prefix` is that of the two flags."""
    flag, family_flag = f"--{prefix}pretrain", f"--{prefix}model"
    if location is not None:
        return Source.open(location, flag, config.seed, config.trust_remote_code).expect_family(family, family_flag)
    source = Source.random(family_named(family or "llama", family_flag), built_in_tokenizer(), config.seed)
    log.info("No %s: building a tiny random %s model with the built-in tokenizer.", flag, source.family.name)
    return source


def with_state_dict(config: ComputeConfig, source: Source, file: str | Path | None, flag: str) -> Source:
    return source if file is None else source.with_state_dict(StateDictFile(file, flag, config.loralib_alpha))


def open_reward_model(
    config: ComputeConfig, location: str | Path, flag: str = "--rm_path", seed: int = 0, base: str | Path | None = None
) -> Source:
    """A classifier's folder or hub name, or a state-dict file over the model at `base`."""
    if not Path(location).is_file():
        return Source.open(location, flag, seed, config.trust_remote_code).as_classifier()
    if base is None:
        raise UserError(
            f"{flag} {location} is a state-dict file. Name the model that it belongs to with --rm_pretrain."
        )
    source = Source.open(base, "--rm_pretrain", seed, config.trust_remote_code)
    return with_state_dict(config, source.as_classifier(new_head=True), location, flag)


def start_strategy(config: ComputeConfig, world: World) -> Strategy:
    """The first thing that a recipe does, because a plug-in may bring the strategy or the model's family."""
    if config.plugin is not None:
        import_file(config.plugin, f"--plugin {config.plugin}")
    options: dict[str, Any] = {
        setting.name: getattr(config, setting.name, setting.default) for setting in fields(StrategyOptions)
    }
    return create_strategy(getattr(config, "strategy", None), world, StrategyOptions(**options))


def spec_of(kind: Callable[..., Network], source: Source, *arguments: object) -> ModelSpec:
    return ModelSpec(partial(kind, source, *arguments), may_skip_parameters=source.family.packs is None)


def codec_of(source: Source, config: Options | None = None) -> Codec:
    return Codec(source.tokenizer, source.stop_tokens, causal=not source.is_encoder, options=config)


def model_reward(
    strategy: Strategy | RemoteStrategy, source: Source, label: str | None, max_len: int | None
) -> ModelReward:
    spec = spec_of(MeanRewardNetwork, source) if source.state_dict else spec_of(RewardNetwork, source, None, label)
    return ModelReward(strategy.prepare(spec), codec_of(source), max_len)


def trained_max_len(location: str | Path | None, source: Source) -> int | None:
    """A reward model reads as much of a text as it did in training, so that a text has one score everywhere."""
    record = read_record(location) if location is not None else {}
    return (record.get("command") == "reward" and record.get("settings", {}).get("max_len")) or source.context


def within_context(length: int, flag: str, source: Source) -> int:
    if source.context is not None and length > source.context:
        raise UserError(f"{flag} is {length} tokens, but {source.label} has a context of {source.context}. Lower it.")
    return length


def default_max_len(source: Source) -> int:
    return min(1024, source.context or 1024)


def reads_as_far(judge: Source, actor: Source) -> bool:
    return judge.context is None or (actor.context is not None and judge.context >= actor.context)


def reply_lengths(config: RLConfig, source: Source) -> tuple[int, int]:
    """The most tokens in a prompt and in a reply."""
    prompt, reply = config.max_input_len, config.max_new_tokens
    given = " plus ".join(flag for flag, value in (("--max_input_len", prompt), ("--max_new_tokens", reply)) if value)
    least = (prompt or 1) + (reply or 1)
    if config.max_seq_len is None:
        within_context(least, given + (", with room for the other," if not (prompt and reply) else ""), source)
        total = source.context or least + 1024
        reply = reply or min(128, total - (prompt or total // 2))
        return prompt or min(512, total - reply), reply
    total = within_context(config.max_seq_len, "--max_seq_len", source)
    if least > total:
        raise UserError(f"--max_seq_len {total} leaves no room for a prompt and a reply within {given}. Raise it.")
    reply = reply or total - (prompt or total // 2)
    return prompt or total - reply, reply
