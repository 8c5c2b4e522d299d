"""Where rewards come from."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from coati.config.common import FAMILY, LABEL, REWARD_MODEL, Location, TrainConfig
from coati.options import option

RewardFunction = Callable[..., Sequence[float]]


@dataclass(frozen=True, kw_only=True)
class RewardOptions(TrainConfig):
    rm_path: Location | None = option(None, REWARD_MODEL)
    rm_label: str | None = option(None, LABEL)
    rm_pretrain: Location | None = option(None, "the model under a state-dict --rm_path; alone, under a random head")
    rm_model: str | None = option(None, f"the reward model's family: {FAMILY}")
    reward_fn: str | RewardFunction | None = option(None, "FILE.py:NAME of fn(prompts, completions, **columns)")
