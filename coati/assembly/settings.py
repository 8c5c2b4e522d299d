"""A run's settings once they are resolved. Each part of a trainer reads one small group of them.

A field has the name of the flag that it comes from, and the flag's help says what it does.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from coati.config import RLConfig, TrainConfig
from coati.config.lengths import Lengths, Limit
from coati.strategies.spec import OptimizerConfig


@dataclass(frozen=True)
class Episodes:
    """How many samples an RL run draws, and how it trains on them. Sizes count the samples of all ranks."""

    samples: int  # in an episode
    group_size: int  # samples for each prompt
    minibatch_size: int  # samples in an optimizer step
    passes: int  # over an episode's samples
    ptx_size: int  # rows of --pretrain_dataset in an optimizer step


@dataclass(frozen=True)
class Objective:
    """The actor's loss."""

    policy_loss: str
    clip_range: float
    clip_range_high: float
    ratio: str
    ratio_cap: float
    loss_weighting: str
    loss_divisor: int
    entropy_coef: float
    ptx_coef: float
    mask_truncated_completions: bool
    importance_correction: str
    importance_cap: float


class TaskSettings(NamedTuple):
    """One task of a run. Its `config` is that of a run on this task alone."""

    config: RLConfig
    lengths: Lengths
    weight: float


def widest(lengths: Iterable[Lengths]) -> Lengths:
    """Limits that leave room for every one of these."""
    prompts, replies, totals, ptx = zip(*((one.prompt, one.reply, one.total, one.ptx) for one in lengths), strict=True)
    return Lengths(max(prompts), max(replies), max(totals), ptx[0])


@dataclass(frozen=True)
class Settings:
    """What every trainer reads. `config` is the same choices as flags, for run.json and for callbacks."""

    config: TrainConfig
    optimizers: Mapping[str, OptimizerConfig]  # by the role of each trained model


@dataclass(frozen=True)
class SupervisedSettings(Settings):
    row_limit: Limit


@dataclass(frozen=True)
class RLSettings(Settings):
    tasks: Mapping[str, TaskSettings]
    lengths: Lengths  # the widest of the tasks'
    episodes: Episodes
    objective: Objective
    max_kl_grows: bool  # the default of --max_kl grows with the length of the replies
