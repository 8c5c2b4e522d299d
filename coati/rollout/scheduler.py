"""Decides which rows are decoded next. It counts rows, blocks and steps, and never looks at a clock."""

from collections import deque
from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

from coati.distributed.workers import Pending
from coati.rollout.base import Request, Respond
from coati.rollout.blocks import BlockManager
from coati.rollout.rows import RowState

PATIENCE = 128  # steps for which a row stays paused at least, if others are being decoded


class Paused(NamedTuple):
    row: RowState
    next_turn: Pending[Request | None]
    since: int


class Scheduler:
    """A row waits, runs until its turn ends, and is then done or paused. A paused row keeps its cache."""

    def __init__(self, rows: Sequence[RowState], respond: Respond, blocks: BlockManager, most_rows: int) -> None:
        self.respond, self.blocks, self.most_rows = respond, blocks, most_rows
        self.waiting = deque(rows)
        self.running: list[RowState] = []
        self.paused: list[Paused] = []
        self.steps = 0
        self.refill_at = 0  # rows join when so few are running, because reading their prompts costs a forward pass

    @property
    def is_done(self) -> bool:
        return not (self.waiting or self.running or self.paused)

    @property
    def idle(self) -> list[RowState]:
        """The rows that are not being decoded, but have not finished."""
        return [*self.waiting, *(paused.row for paused in self.paused)]

    def start_over(self, blocks: BlockManager, most_rows: int) -> None:
        """The cache has been emptied. Rows keep their tokens, and wait to be read again."""
        self.advance(0)
        self.waiting.extendleft(reversed(self.running))
        self.blocks, self.most_rows, self.running = blocks, most_rows, []
        for row in self.idle:
            row.blocks, row.cached, row.slot, row.turn_start = [], 0, None, None

    def admit(self) -> list[list[RowState]]:
        """Fill the free places. Returns the rows that need a prefill, in groups with the same tokens.

        The first row of a group has its blocks, which the others are to share.
        """
        self._rejoin()
        if not self.waiting or len(self.running) > self.refill_at:
            return []
        groups: dict[tuple[int, ...], list[RowState]] = {}
        siblings = {tuple(row.request.prompt): row for row in self.running}
        while self.waiting and len(self.running) < self.most_rows:
            row = self.waiting[0]
            tokens = tuple(row.tokens)
            if tokens in siblings:
                self.blocks.share(siblings[tokens], row, len(tokens) - 1)
            if tokens not in groups and not self._make_room(row) and self.running:
                break
            self.running.append(self.waiting.popleft())
            if tokens in groups:
                groups[tokens].append(row)
            elif row.cached < len(tokens) - 1:  # a last token needs no prefill: the next step reads it
                self.blocks.reserve(row, len(tokens))
                groups[tokens] = [row]
        self.refill_at = 7 * len(self.running) // 8
        return list(groups.values())

    def reserve(self, steps: int) -> None:
        """Make room for so many steps. Where the cache is full, the newest rows give theirs up and wait again."""
        for row in self.running:
            while not self.blocks.has_room(row, row.cached + steps):
                if self._evict(self.idle):
                    continue
                if len(self.running) == 1:
                    break
                if self._preempt() is row:
                    return
            self.blocks.reserve(row, row.cached + steps)

    def advance(self, steps: int) -> None:
        """Count these steps, and tell the caller of the turns that have ended."""
        self.steps += steps
        ended, self.running = [row for row in self.running if not row.room], [row for row in self.running if row.room]
        for row in ended:
            next_turn = self.respond(row.number, row.reply())
            self.blocks.truncate(row, len(row.tokens) - 1 if next_turn else 0)
            if next_turn:
                self.paused.append(Paused(row, next_turn, self.steps))

    def _rejoin(self) -> None:
        """Asking for a next turn may mean waiting, so ask for many at once, and late."""
        due = self.paused
        if self.running:
            due = list(takewhile(lambda paused: self.steps - paused.since >= PATIENCE, self.paused))
        if len(due) <= len(self.running):
            return
        self.paused, self.refill_at = self.paused[len(due) :], self.most_rows
        returning = []
        for row, next_turn, _ in due:
            request = next_turn()
            # The last token is always read again, for its logits.
            self.blocks.truncate(row, _common_length(row.tokens, request.prompt[:-1]) if request else 0)
            if request:
                row.begin(request)
                returning.append(row)
        self.waiting.extendleft(reversed(returning))

    def _make_room(self, row: RowState) -> bool:
        """Whether the first waiting row fits, with room for all to grow. It comes before the others' caches."""
        while not self.blocks.has_room(row, len(row.tokens), spare=2 * (len(self.running) + 1)):
            if not self._evict(list(self.waiting)[1:]):
                return False
        return True

    def _evict(self, idle: list[RowState]) -> bool:
        """Free the cache of the last of these rows that has one."""
        row = next((row for row in reversed(idle) if row.blocks), None)
        if row:
            self.blocks.truncate(row, 0)
        return row is not None

    def _preempt(self) -> RowState:
        row = self.running.pop()
        self.blocks.truncate(row, 0)
        self.waiting.appendleft(row)
        self.refill_at = 7 * len(self.running) // 8
        return row


def _common_length(first: list[int], second: list[int]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (one, other) in pairs if one != other), min(len(first), len(second)))
