"""Which blocks of the cache hold which row's tokens. Rows that start alike share blocks, until one writes to them."""

from coati.planner.limits import BLOCK
from coati.rollout.rows import RowState

SCRATCH = 0  # the block that padding reads and writes, which no row gets


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK)


class BlockManager:
    def __init__(self, limit: int) -> None:
        self.limit = limit  # the scheduler keeps to it, unless a single row needs more
        self.users = [1]  # for each block that has ever been given out, how many rows hold it
        self.free: list[int] = []
        self._copies: dict[int, int] = {}  # to, from

    @property
    def available(self) -> int:
        return self.limit - len(self.users) + len(self.free)

    def needed(self, row: RowState, length: int) -> int:
        """How many blocks `reserve` would take."""
        return max(0, blocks_for(length) - len(row.blocks)) + self._writes_to_shared(row)

    def reserve(self, row: RowState, length: int) -> None:
        """Give `row` blocks of its own for the tokens from `row.cached` up to `length`."""
        if self._writes_to_shared(row):
            shared, own = row.blocks[-1], self._take()
            self.users[shared] -= 1
            row.blocks[-1], self._copies[own] = own, self._copies.get(shared, shared)
        row.blocks += [self._take() for _ in range(blocks_for(length) - len(row.blocks))]

    def share(self, source: RowState, row: RowState, length: int) -> None:
        """Let `row` hold the first `length` tokens of `source`, in place of what it held."""
        self.truncate(row, 0)
        row.blocks, row.cached = source.blocks[: blocks_for(length)], length
        for block in row.blocks:
            self.users[block] += 1

    def truncate(self, row: RowState, length: int) -> None:
        """Forget all but the first `length` tokens of `row`."""
        row.cached = min(row.cached, length)
        while len(row.blocks) > blocks_for(row.cached):
            block = row.blocks.pop()
            self.users[block] -= 1
            if not self.users[block]:
                self.free.append(block)
                self._copies.pop(block, None)

    def take_copies(self) -> dict[int, int]:
        """The blocks that must be filled from others, all at once, before the next forward pass."""
        copies, self._copies = self._copies, {}
        return copies

    def _writes_to_shared(self, row: RowState) -> bool:
        return row.cached % BLOCK > 0 and self.users[row.blocks[row.cached // BLOCK]] > 1

    def _take(self) -> int:
        if not self.free:
            self.free.append(len(self.users))
            self.users.append(0)
        block = self.free.pop()
        self.users[block] = 1
        return block
