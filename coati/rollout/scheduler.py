"""The fast route's scheduler decides which rows are decoded next. It counts rows and blocks, and reads no clock."""

from collections import deque

from coati.data.conversation import common_start
from coati.rollout.base import RowState
from coati.rollout.blocks import BlockManager


class Scheduler:
    """A row waits for a place, runs until it has its reply, and is then paused. A paused row keeps its cache."""

    def __init__(self, blocks: BlockManager, most_rows: int) -> None:
        self.blocks, self.most_rows = blocks, most_rows
        self.waiting: deque[RowState] = deque()
        self.running: list[RowState] = []
        self.paused: dict[int, RowState] = {}  # by number, in the order in which they paused
        self._just_finished: list[RowState] = []
        self._resumed = 0  # how many rows have gone to the front of `waiting` since the last `admit`
        # A prefill costs a forward pass, so waiting rows join several at once, when no more than this many are running.
        self._refill_at = 0

    @property
    def idle(self) -> list[RowState]:
        """The rows that are not being decoded, but may hold blocks."""
        return [*self.waiting, *self.paused.values()]

    def add(self, row: RowState) -> None:
        """Queue a row. If it continues a paused one, it takes over that one's cache and goes before new rows."""
        self._refill_at = self.most_rows
        if (earlier := self.paused.pop(row.number, None)) is None:
            self.waiting.append(row)
            return
        # The prompt's last token is always read again, because its logits are needed.
        self.blocks.truncate(earlier, common_start(earlier.tokens, row.tokens[:-1]))
        row.blocks, row.cached = earlier.blocks, earlier.cached
        row.slot, row.turn_start = earlier.slot, earlier.turn_start
        self.waiting.insert(self._resumed, row)
        self._resumed += 1

    def drop(self, row: RowState) -> None:
        self.blocks.truncate(row, 0)
        if not self.paused.pop(row.number, None):
            (self.running if row in self.running else self.waiting).remove(row)
        if row not in self._just_finished:  # it has held blocks that a waiting row may need
            self._refill_at = self.most_rows

    def admit(self) -> list[list[RowState]]:
        """Move waiting rows into the free places. Return those that need a prefill, in groups with the same tokens.

        Only the first row of a group is given blocks. The others share them after the prefill.
        """
        self._resumed = 0
        if not self.waiting or len(self.running) > self._refill_at:
            return []
        groups: dict[tuple[int, ...], list[RowState]] = {}
        running_by_prompt = {tuple(row.request.prompt): row for row in self.running}
        while self.waiting and len(self.running) < self.most_rows:
            row = self.waiting[0]
            tokens = tuple(row.tokens)
            if tokens in running_by_prompt:
                self.blocks.share(running_by_prompt[tokens], row, len(tokens) - 1)
            if tokens not in groups and not self._make_room(row) and self.running:
                break
            self.running.append(self.waiting.popleft())
            if tokens in groups:
                groups[tokens].append(row)
            elif row.cached < len(tokens) - 1 or not row.ends_in_text:  # the next step reads a last token of text
                self.blocks.reserve(row, len(tokens))
                groups[tokens] = [row]
        self._refill_at = 7 * len(self.running) // 8
        return list(groups.values())

    def reserve(self, steps: int) -> None:
        """Give the running rows blocks for `steps` more tokens. If the cache is full, the newest rows wait again."""
        for row in self.running:
            while not self.blocks.has_room(row, row.cached + steps):
                if self._evict(self.idle):
                    continue
                if len(self.running) == 1:
                    break
                if self._preempt() is row:
                    return
            self.blocks.reserve(row, row.cached + steps)

    def pause_finished(self) -> list[RowState]:
        """Pause the running rows that have their reply, and return them."""
        self._just_finished = finished = [row for row in self.running if not row.room]
        self.running = [row for row in self.running if row.room]
        for row in finished:
            self.blocks.truncate(row, len(row.tokens) - 1)
            self.paused[row.number] = row
        return finished

    def start_over(self, blocks: BlockManager, most_rows: int) -> None:
        """Go on with an empty cache. All rows keep their tokens, and the unfinished ones wait to be read again."""
        self.waiting.extendleft(row for row in reversed(self.running) if row.room)
        self.blocks, self.most_rows = blocks, most_rows
        self.running = [row for row in self.running if not row.room]
        for row in self.running + self.idle:
            row.blocks, row.cached, row.slot, row.turn_start = [], 0, None, None

    def _make_room(self, row: RowState) -> bool:
        """Evict later waiting rows until `row` fits, with blocks to spare for all to grow. Return whether it does."""
        while not self.blocks.has_room(row, len(row.tokens), spare=2 * (len(self.running) + 1)):
            if not self._evict(list(self.waiting)[1:]):
                return False
        return True

    def _evict(self, rows: list[RowState]) -> bool:
        """Free the cache of the last of these rows that has one. Return whether there was such a row."""
        row = next((row for row in reversed(rows) if row.blocks), None)
        if row:
            self.blocks.truncate(row, 0)
        return row is not None

    def _preempt(self) -> RowState:
        """Free the cache of the newest running row, which waits again."""
        row = self.running.pop()
        self.blocks.truncate(row, 0)
        self.waiting.appendleft(row)
        self._refill_at = 7 * len(self.running) // 8
        return row
