"""The interface of every rollout: a `Decoder` takes requests at any time, and a `Rollout` runs a loop over one."""

import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, Protocol

from coati.distributed.workers import Pending
from coati.distributed.world import World
from coati.errors import CoatiError
from coati.images import ImageToken
from coati.rollout.requests import Reply, Request, Sampling
from coati.rollout.sampler import Draw

# It is given a row's number and the reply that ended its turn, and must not wait. It returns None to end the row.
# Otherwise it returns work that it has started, such as tool calls, whose result is the row's next request or None.
Respond = Callable[[int, Reply], Pending[Request | None] | None]
Watch = Callable[[list[int]], None]  # it is shown a reply's tokens whenever there are more of them


class Guests(Protocol):
    """Callers whose requests come at times of their own, such as agents behind an endpoint. Their rows are negative."""

    def visiting(self, decoder: "Decoder") -> AbstractContextManager[None]:
        """The other methods are called inside this block."""

    def admit(self) -> bool:
        """Add and drop rows before a step, and return whether more may come. It may wait for a moment."""

    def receive(self, row: int, reply: Reply) -> None:
        """Take the reply of one of their rows."""


@dataclass
class MemoryLimits:
    """How much is decoded at a time. The limits are lowered when memory runs out, which changes no reply."""

    rows: int
    prefill_tokens: int
    cache_bytes: int
    can_fall: bool  # not with sharded weights: a pass cannot be tried again while other ranks wait inside it


class State(NamedTuple):
    """The slot that holds the states of a hybrid model's recurrent layers after a row's first `length` tokens."""

    length: int
    slot: int


@dataclass(eq=False)
class RowState:
    """One request while it is decoded: its tokens so far and, on the fast route, where the cache holds them."""

    number: int
    request: Request
    watch: Watch | None = None
    is_paused: bool = False  # the caller has got its reply, or has dropped it
    blocks: list[int] = field(default_factory=list)  # the cache's blocks that hold its keys and values
    cached: int = 0  # how many of `tokens` the cache holds
    slot: int | None = None  # in a hybrid model, the slot of its recurrent states after those tokens
    turn_start: State | None = None  # in a hybrid model, its states before the last token of the prompt
    shift: int = 0  # the rotary positions of its reply less their indices; an image may take fewer than it has tokens

    def __post_init__(self) -> None:
        self.tokens, self.ended = list(self.request.prompt), False
        self.new_tokens: list[int] = []
        self.log_probs: list[float] = []
        self.entropies: list[float] = []

    @property
    def room(self) -> int:
        """How many more tokens the reply may get."""
        return 0 if self.ended or self.is_paused else self.request.max_new_tokens - len(self.new_tokens)

    @property
    def ends_in_text(self) -> bool:
        """Whether a decoding step can read its last token. Only a prefill can read a part of an image."""
        return not isinstance(self.tokens[-1], ImageToken)

    def append(self, token: int, log_prob: float, entropy: float, sampling: Sampling) -> None:
        self.tokens.append(token)
        self.new_tokens.append(token)
        self.log_probs.append(log_prob)
        self.entropies.append(entropy)
        self.ended = sampling.stops_at(self.new_tokens, len(self.new_tokens), self.request.stop_strings)
        if self.watch:
            self.watch(self.new_tokens.copy())

    def reply(self) -> Reply:
        return Reply(self.new_tokens, self.log_probs, self.entropies, self.ended)


def append_draw(rows: Sequence[RowState], draw: Draw, sampling: Sampling) -> None:
    """Append its drawn token to each row that has room for it. The draw may have padding after the rows."""
    for row, token, log_prob, entropy in zip(rows, *(part.tolist() for part in draw), strict=False):
        if row.room:
            row.append(token, log_prob, entropy, sampling)


@dataclass
class Decoder(ABC):
    """A running batch, which requests can join between any two steps.

    The caller gives each row a number. A row that has its reply is paused: it keeps what is cached of its tokens, until
    it gets another request or is dropped. A reply depends on its request alone, and not on the rest of the batch.

    A decoder belongs to the thread that runs the loop. Other threads hand their requests to that loop through a queue.
    """

    world: World  # the ranks that decode in lockstep, such as those that share one model's weights
    patience = math.inf  # after so many steps, `Rollout.interact` lets paused rows rejoin a running batch

    def __post_init__(self) -> None:
        self.rows: dict[int, RowState] = {}  # all that have not been dropped
        self.steps = 0  # counted only where `patience` is finite
        self._is_working, self._must_keep_pace = True, self.world.size > 1
        self._others_are_busy = False

    def add(self, number: int, request: Request, watch: Watch | None = None) -> None:
        """Start a new row, or give a paused row its next turn. `watch` is shown the reply's tokens as they come."""
        earlier = self.rows.get(number)
        if earlier and not earlier.is_paused:
            raise ValueError(f"Row {number} is still being decoded. Wait for its reply, or drop it.")
        self.rows[number] = RowState(number, request, watch)

    def step(self) -> dict[int, Reply]:
        """Decode a little further, and return the replies that this has finished, by their rows' numbers.

        With no row to decode, it only keeps pace with the other ranks.
        """
        if all(row.is_paused for row in self.rows.values()):
            if self._must_keep_pace:
                self._idle_step()
            return {}
        replies = self._step()
        for number in replies:
            self.rows[number].is_paused = True
        return replies

    def drop(self, number: int) -> None:
        """Forget a row and free its cache. A row that is not paused is cancelled, and gets no reply."""
        self.rows.pop(number).is_paused = True

    @property
    def unfinished(self) -> list[RowState]:
        return [row for row in self.rows.values() if not row.is_paused]

    @property
    def is_busy(self) -> bool:
        """Whether this rank has a row to decode, or another had one in the last step. If so, a wait would stall it."""
        return self._others_are_busy or bool(self.unfinished)

    @property
    def batch_size(self) -> int:
        """The number of rows that are being decoded."""
        return len(self.unfinished)

    def run(self, loop: Callable[["Decoder"], None]) -> None:
        """Call `loop` with this decoder, and then make idle steps until the loops of all ranks have ended."""
        try:
            loop(self)
        except CoatiError:  # it was raised between two steps, and the other ranks must not be left waiting
            self._wait_for_others()
            raise
        self._wait_for_others()

    def vote(self, *_: object) -> None:
        """Find out whether any rank's loop is still running. Every collective step must start with this."""
        working, busy = zip(*self.world.gather((self._is_working, bool(self.unfinished))), strict=True)
        self._must_keep_pace, self._others_are_busy = any(working), sum(busy) > busy[self.world.rank]

    def _wait_for_others(self) -> None:
        self._is_working = False
        while self._must_keep_pace:
            self._idle_step()

    @abstractmethod
    def _step(self) -> dict[int, Reply]:
        """Do the work of `step`. At least one row is unfinished."""

    @abstractmethod
    def _idle_step(self) -> None:
        """Take part in the collectives of one step of the other ranks."""


class Rollout(ABC):
    """A source of replies from the policy. All ranks of its `world` must call its methods together."""

    has_exact_log_probs = True  # its log-probs are those that the next update starts from
    world = World()

    @abstractmethod
    def decode(self, sampling: Sampling, loop: Callable[[Decoder], None]) -> None:
        """Open a decoder with the policy's present weights, and call `loop` with it.

        The loop is a callback, because a sharded model can only decode inside its engine's forward call.
        """

    def interact(
        self,
        requests: Sequence[Request],
        sampling: Sampling,
        respond: Respond,
        watch: Callable[[int, list[int]], None] | None = None,
        guests: Guests | None = None,
    ) -> None:
        """Play a row for each request, turn by turn, until `respond` has ended them all and any `guests` have left.

        `respond` and the work that it returns are called on this thread, in an order that no clock decides.
        `watch` is given a row's number and the tokens of its present turn, whenever there are more of them.
        """

        def loop(decoder: Decoder) -> None:
            def go_on(number: int, request: Request | None) -> None:
                if request:
                    decoder.add(number, request, watch and partial(watch, number))
                else:
                    decoder.drop(number)

            for number, request in enumerate(requests):
                go_on(number, request)
            paused: deque[tuple[int, Pending[Request | None], int]] = deque()
            with guests.visiting(decoder) if guests else nullcontext():
                while (guests and guests.admit()) or decoder.rows:
                    for number, reply in decoder.step().items():
                        if guests and number < 0:
                            guests.receive(number, reply)
                        elif next_turn := respond(number, reply):
                            paused.append((number, next_turn, decoder.steps))
                        else:
                            decoder.drop(number)
                    for _ in range(_due(decoder, [since for *_, since in paused])):
                        number, next_turn, _ = paused.popleft()
                        go_on(number, next_turn())

        self.decode(sampling, loop)

    def detached(self) -> "Rollout | None":
        """A rollout with the present weights that another thread can use alone, while this one trains.

        Only a rollout in other processes has one, and only on the ranks that brought workers.
        """
        raise NotImplementedError(f"{type(self).__name__} cannot decode during the update.")

    def complete(self, requests: Sequence[Request], sampling: Sampling) -> list[Reply]:
        """Return one reply for each request."""
        replies: dict[int, Reply] = {}
        self.interact(requests, sampling, replies.__setitem__)
        return [replies[number] for number in range(len(requests))]

    def generate(self, prompts: Sequence[list[int]], seeds: Sequence[int], sampling: Sampling) -> list[Reply]:
        """Return one reply for each prompt and its seed, within the limits of `sampling`."""
        return self.complete(sampling.requests(prompts, seeds), sampling)

    def start(self, prompts: Sequence[list[int]], seeds: Sequence[int], sampling: Sampling) -> Pending[list[Reply]]:
        """Start `generate` with the present weights. Only a rollout in other processes returns before it is done."""
        replies = self.generate(prompts, seeds, sampling)
        return lambda: replies


def _due(decoder: Decoder, paused_at: list[int]) -> int:
    """Decide how many of the rows that paused at these steps are asked for their next turn now, the oldest first.

    Asking may mean waiting for a tool, which stalls the batch. So rows are asked late, and only when they outnumber it.
    """
    if not paused_at or not (running := decoder.batch_size):
        return len(paused_at)
    overdue = sum(decoder.steps - since >= decoder.patience for since in paused_at)
    return overdue if overdue > running else 0
