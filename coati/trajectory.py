"""The record of what the policy did with one prompt, from its tokens to its advantages."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from typing import Any, Literal

import torch
from torch import Tensor

from coati.batch import Row
from coati.config.tasks import DEFAULT_TASK
from coati.data import EncodedPrompt
from coati.images import Image

_EMPTY = partial(torch.empty, 0)

CallError = Literal["malformed", "unknown tool", "exception", "time-out", "too long"]
CutOff = Literal["max_new_tokens", "max_turns", "max_seq_len", "template"]


@dataclass(frozen=True)
class ToolCall:
    name: str
    text: str  # what the policy is told
    seconds: float = 0.0
    error: CallError | None = None
    images: tuple[Image, ...] = ()  # the text marks their places, as a turn's content does


@dataclass(eq=False)
class Trajectory:
    """What the policy did with one prompt. A single reply is the one-turn case.

    Each tensor is [N], with a number for each token that the policy wrote, over all its turns.
    """

    source: EncodedPrompt
    rows: list[Row] = field(default_factory=list)  # one, unless the chat template or an agent left a context behind
    text: str = ""  # the policy's last reply
    messages: list[dict[str, Any]] = field(default_factory=list)  # all that follows the prompt
    index: int = 0  # among the episode's samples, over all ranks
    ended: bool = True  # as opposed to being cut off
    answer: str = ""  # the last reply without its reasoning and its calls
    turn_lengths: list[int] = field(default_factory=list)  # the policy's tokens in each turn
    log_probs: Tensor = field(default_factory=_EMPTY)  # of the policy before the update
    entropies: Tensor = field(default_factory=_EMPTY)
    sampler_log_probs: Tensor | None = None  # where another engine, or older weights, drew the tokens
    reference_log_probs: Tensor | None = None
    teacher_log_probs: Tensor | None = None  # in distillation
    task: str = DEFAULT_TASK  # the name of the task that the prompt came from
    policy_version: int = 0  # how many episodes the policy had been trained on when it wrote this

    is_multi_turn: bool = False  # it was played with tools or an environment, however many turns it took
    is_by_agent: bool = False  # the user's own agent played it, through the endpoint
    turn_numbers: list[int] = field(default_factory=list)  # such an agent's turns lie row by row; this is their order
    side_dialogues: list[list[dict[str, Any]]] = field(default_factory=list)  # its others, beside the last one
    failed_at_limit: bool = False  # it failed after a limit had refused a call, and so gave no reward of its own
    calls: list[ToolCall] = field(default_factory=list)
    turn_rewards: list[float] = field(default_factory=list)  # an environment's, if it gives any; `reward` includes them
    environment: Any = None  # its instance, while rewards are computed
    cut_off: CutOff | None = None  # the limit that it last met
    fault: str | None = None  # why it was dropped; it then has no reward, and may have no rows

    reward: float = math.nan  # as the rewards gave it
    reward_parts: dict[str, float] = field(default_factory=dict)  # where several add up: each before its weight
    extras: dict[str, Any] = field(default_factory=dict)  # for the log: from `log_extra`, and a judge's reasons
    score: float = math.nan  # the reward after normalizing, scaling, clipping and penalties

    advantages: Tensor = field(default_factory=_EMPTY)
    values: Tensor = field(default_factory=_EMPTY)  # with a critic
    returns: Tensor = field(default_factory=_EMPTY)

    @property
    def prompt(self) -> str | list[dict[str, Any]]:
        """The prompt as the data has it: a text or a list of messages."""
        return self.source.prompt.original

    @property
    def columns(self) -> Mapping[str, Any]:
        """The other columns of the prompt's row."""
        return self.source.prompt.columns

    @property
    def completion_ids(self) -> list[int]:
        """The policy's own tokens."""
        return [row.tokens[index] for row in self.rows for index in row.trained]

    @property
    def turn_starts(self) -> list[int]:
        """For each turn, how many tokens the policy had read when it began."""
        places = [index for row in self.rows for index in row.trained]
        return [places[written] for written in accumulate(self.turn_lengths[:-1], initial=0)]

    @property
    def length(self) -> int:
        """N, the number of tokens that the policy wrote."""
        return sum(len(row.trained) for row in self.rows)

    @property
    def kl(self) -> float:
        """An unbiased estimate of the KL from the reference, in nats for the whole trajectory. 0 without one."""
        if self.reference_log_probs is None:
            return 0.0
        return math.fsum(self.log_probs.tolist()) - math.fsum(self.reference_log_probs.tolist())

    @property
    def sampler_gaps(self) -> Tensor:
        """The policy's log-probs minus those of the engine that drew the tokens [N]."""
        return self.log_probs - (self.log_probs if self.sampler_log_probs is None else self.sampler_log_probs)

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.reward + self.kl + self.sampler_gaps.sum().item())


def by_trajectory(outputs: Sequence[Tensor], trajectories: Sequence[Trajectory]) -> list[Tensor]:
    """Join a tensor for each row into one for each trajectory."""
    rows = iter(outputs)
    return [torch.cat([next(rows) for _ in trajectory.rows]) for trajectory in trajectories]
