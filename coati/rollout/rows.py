"""A row while it is being decoded."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from coati.rollout.base import Reply, Request, Sampling
from coati.rollout.sampler import Draw

Watch = Callable[[list[int]], None]  # is shown a reply's tokens whenever it grows


class State(NamedTuple):
    """The states of a hybrid model's recurrent layers, after so many of a row's tokens."""

    length: int
    slot: int


@dataclass(eq=False)
class RowState:
    number: int
    request: Request  # of its present turn
    watch: Watch | None = None
    blocks: list[int] = field(default_factory=list)  # where the cache holds its tokens
    cached: int = 0  # how many of `tokens` the cache holds
    slot: int | None = None  # in a hybrid model, where its recurrent states are after those tokens
    turn_start: State | None = None  # and where they were when its turn began

    def __post_init__(self) -> None:
        self.begin(self.request)

    def begin(self, request: Request) -> None:
        self.request, self.tokens, self.ended = request, list(request.prompt), False
        self.new_tokens: list[int] = []
        self.log_probs: list[float] = []
        self.entropies: list[float] = []

    @property
    def room(self) -> int:
        """How many more tokens this turn may have."""
        return 0 if self.ended else self.request.max_new_tokens - len(self.new_tokens)

    def append(self, token: int, log_prob: float, entropy: float, sampling: Sampling) -> None:
        self.tokens.append(token)
        self.new_tokens.append(token)
        self.log_probs.append(log_prob)
        self.entropies.append(entropy)
        self.ended = sampling.stops_at(self.new_tokens, len(self.new_tokens))
        if self.watch:
            self.watch(self.new_tokens.copy())

    def reply(self) -> Reply:
        return Reply(self.new_tokens, self.log_probs, self.entropies, self.ended)


def append_draw(rows: Sequence[RowState], draw: Draw, sampling: Sampling) -> None:
    """Give each row whose turn is not over its token. The draw may have padding after the rows."""
    for row, token, log_prob, entropy in zip(rows, *(part.tolist() for part in draw), strict=False):
        if row.room:
            row.append(token, log_prob, entropy, sampling)
