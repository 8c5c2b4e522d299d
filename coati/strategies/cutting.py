"""Cut groups of rows into ranks' shares and micro-batches, so that rows which start alike stay together."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate, pairwise

from coati.batch import Row
from coati.distributed.world import World
from coati.prefixes import lenders, shared_length

BORROWED_COST = 1 / 8  # a row copies the keys and values of a token that it borrows: about so much of its activations


class Lineup:
    """Groups in an order in which neighbours share most, so that any stretch of it is cheap to compute together.

    Costs are in tokens. Groups that share nothing stand longest first.
    """

    def __init__(self, groups: Sequence[Sequence[Row]]) -> None:
        self.groups = groups
        self.firsts = [min(row.tokens for row in group) for group in groups]
        self.longest = [max(len(row.tokens) for row in group) for group in groups]
        self.alone = [_cost([row.tokens for row in group]) for group in groups]
        chains: list[list[int]] = []
        for index in sorted(range(len(groups)), key=self.firsts.__getitem__):
            if not chains or not self.saving(chains[-1][-1], index):
                chains.append([])
            chains[-1].append(index)
        chains.sort(key=lambda chain: (-max(self.longest[index] for index in chain), min(chain)))
        self.order = [index for chain in chains for index in chain]
        self.savings = [0.0, *(self.saving(*pair) for pair in pairwise(self.order))]  # by place in the order
        self._costs = [0.0, *accumulate(self.alone[i] - self.savings[place] for place, i in enumerate(self.order))]
        self._trained = [0, *accumulate(sum(len(row.trained) for row in groups[i]) for i in self.order)]

    def saving(self, earlier: int, later: int) -> float:
        """The least that a group saves by running beside an earlier one."""
        lender, row = self.firsts[earlier], self.firsts[later]
        return (1 - BORROWED_COST) * shared_length(lender, row) if lender <= row else 0.0

    def cost(self, start: int, stop: int) -> float:
        """Of a stretch of the order. Its first group has nobody to borrow from."""
        return self._costs[stop] - self._costs[start] + self.savings[start] if start < stop else 0.0

    def micro_batches(self, budget: int) -> list[list[int]]:
        """Indices of groups. Neither cost nor trained tokens go over `budget`, but for a group that runs alone."""
        batches, start = [], 0
        while start < len(self.order):
            stop = max(start + 1, self._furthest(start, budget, trained=budget))
            if stop < len(self.order):  # rather a batch that is only half full than a prefix computed twice
                stop = min(range(stop, (start + stop - 1) // 2, -1), key=self.savings.__getitem__)
            batches.append(sorted(self.order[start:stop], key=lambda index: -self.longest[index]))
            start = stop
        return batches

    def share(self, world: World) -> list[int]:
        """This rank's groups: a stretch of the order, unless dealing them out leaves the busiest rank less to do."""
        places, ranks = range(len(self.order)), [World(rank, world.size) for rank in range(world.size)]
        dealt = [sorted(rank.share(places, lambda place: round(self.alone[self.order[place]]))) for rank in ranks]
        candidates = [self._even_stretches(world.size), dealt] if any(self.savings) else [dealt]
        best = min(candidates, key=lambda shares: max(map(self._cost_of, shares)))
        return [self.order[place] for place in best[world.rank]]

    def _even_stretches(self, count: int) -> list[list[int]]:
        """So many stretches, of which the costliest is as cheap as can be."""

        def stops(limit: int) -> list[int]:
            return list(accumulate(range(count), lambda start, _: self._furthest(start, limit), initial=0))

        limits = range(int(self._costs[-1]) + 2)
        limit = bisect_left(limits, len(self.order), key=lambda limit: stops(limit)[-1])
        return [list(range(*stretch)) for stretch in pairwise(stops(limit))]

    def _furthest(self, start: int, limit: int, trained: float = float("inf")) -> int:
        """Where the longest stretch from `start` ends that is within the limits."""

        def is_over(stop: int) -> bool:
            return self.cost(start, stop) > limit or self._trained[stop] - self._trained[start] > trained

        return bisect_left(range(len(self.order) + 1), True, start, key=is_over) - 1

    def _cost_of(self, places: list[int]) -> float:
        indices = [self.order[place] for place in places]
        return sum(self.alone[index] for index in indices) - sum(self.saving(*pair) for pair in pairwise(indices))


def _cost(rows: list[list[int]]) -> float:
    return sum(map(len, rows)) - (1 - BORROWED_COST) * sum(length for *_, length in lenders(rows))
