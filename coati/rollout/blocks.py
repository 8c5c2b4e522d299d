"""The cache's bookkeeping: which blocks hold which row's tokens. A shared block is copied before it is written to."""

from coati.planner.limits import BLOCK
from coati.rollout.base import RowState, State

SCRATCH = 0  # no row gets this block or this slot of states, because padding reads and writes them
EMPTY = State(length=0, slot=1)  # the slot that stays zero, from which every row starts


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK)


class Pool:
    """A pool gives out numbered places, which are blocks or slots, and counts how many rows hold each."""

    def __init__(self, limit: int, reserved: int = 1) -> None:
        self.limit = limit  # the scheduler keeps to it, unless a single row needs more
        self.users = [1] * reserved  # for each place that has ever been given out
        self.free: list[int] = []
        self._copies: dict[int, int] = {}  # from each target to its source

    @property
    def available(self) -> int:
        return self.limit - len(self.users) + len(self.free)

    def take(self) -> int:
        if not self.free:
            self.free.append(len(self.users))
            self.users.append(0)
        return self.hold(self.free.pop())

    def hold(self, place: int) -> int:
        self.users[place] += 1
        return place

    def release(self, place: int) -> None:
        self.users[place] -= 1
        if not self.users[place]:
            self.free.append(place)
            self._copies.pop(place, None)

    def copy_of(self, shared: int) -> int:
        """Give up a shared place, and return a new one that will be filled with the same contents."""
        copy = self.take()
        self._copies[copy] = self._copies.get(shared, shared)
        self.release(shared)
        return copy

    def take_copies(self) -> dict[int, int]:
        """Return the copies that are due, and forget them. They must be made all at once, before the next pass."""
        copies, self._copies = self._copies, {}
        return copies


class BlockManager:
    """It gives blocks to rows and takes them back. It holds only their numbers, and `KVCache` holds the tensors."""

    def __init__(self, limit: int) -> None:
        self.blocks = Pool(limit)

    def has_room(self, row: RowState, length: int, spare: int = 0) -> bool:
        """Say whether `reserve` would stay within the limit, and leave `spare` blocks free."""
        needed = max(0, blocks_for(length) - len(row.blocks)) + self._writes_to_shared(row)
        return needed + spare <= self.blocks.available

    def reserve(self, row: RowState, length: int) -> None:
        """Give `row` blocks of its own for the tokens from `row.cached` up to `length`."""
        if self._writes_to_shared(row):
            row.blocks[-1] = self.blocks.copy_of(row.blocks[-1])
        row.blocks += [self.blocks.take() for _ in range(blocks_for(length) - len(row.blocks))]

    def share(self, source: RowState, row: RowState, length: int) -> None:
        """Let `row` hold the first `length` tokens of `source`, in place of what it held."""
        self.truncate(row, 0)
        row.blocks, row.cached = list(map(self.blocks.hold, source.blocks[: blocks_for(length)])), length

    def truncate(self, row: RowState, length: int) -> None:
        """Forget all but the first `length` tokens of `row`."""
        row.cached = min(row.cached, length)
        while len(row.blocks) > blocks_for(row.cached):
            self.blocks.release(row.blocks.pop())

    def _writes_to_shared(self, row: RowState) -> bool:
        return row.cached % BLOCK > 0 and self.blocks.users[row.blocks[row.cached // BLOCK]] > 1


class HybridManager(BlockManager):
    """A block manager that also gives each row a slot for the states of a hybrid model's recurrent layers.

    Unlike keys and values, a state cannot be cut back to an earlier token. So a row also keeps the state with which
    its turn began. Later rows with the same prompt start from that, as does the row itself if its reply is rewritten.
    """

    def __init__(self, blocks: int, slots: int) -> None:
        super().__init__(blocks)
        self.slots = Pool(slots, reserved=EMPTY.slot + 1)

    def has_room(self, row: RowState, length: int, spare: int = 0) -> bool:
        start = len(row.request.prompt) - 1
        is_shared = row.slot is None or self.slots.users[row.slot] > 1 or row.cached == start
        needed = is_shared + (row.cached < start)  # once it has read its prompt, it needs one more
        return super().has_room(row, length, spare) and needed <= max(0, self.slots.available)

    def reserve(self, row: RowState, length: int) -> None:
        super().reserve(row, length)
        if row.slot is None:
            row.slot = self.slots.hold(EMPTY.slot)
        if row.cached == len(row.request.prompt) - 1:
            self._set_turn_start(row, State(row.cached, row.slot))
        if self.slots.users[row.slot] > 1:
            row.slot = self.slots.copy_of(row.slot)

    def share(self, source: RowState, row: RowState, length: int) -> None:
        state = self._latest_state(source, length)
        super().share(source, row, state.length)
        self._set_state(row, state)

    def truncate(self, row: RowState, length: int) -> None:
        state = self._latest_state(row, length)
        super().truncate(row, state.length)
        self._set_state(row, state)
        if row.turn_start and row.turn_start.length > state.length:
            self._set_turn_start(row, None)

    def _latest_state(self, row: RowState, length: int) -> State:
        """Return the row's latest state that has read no more than `length` tokens."""
        present = None if row.slot is None else State(row.cached, row.slot)
        return next(state for state in (present, row.turn_start, EMPTY) if state and state.length <= length)

    def _set_state(self, row: RowState, state: State) -> None:
        former, row.slot = row.slot, self.slots.hold(state.slot) if state.length else None
        if former is not None:
            self.slots.release(former)

    def _set_turn_start(self, row: RowState, state: State | None) -> None:
        former, row.turn_start = row.turn_start, state if state and state.length else None
        if row.turn_start:
            self.slots.hold(row.turn_start.slot)
        if former:
            self.slots.release(former.slot)
