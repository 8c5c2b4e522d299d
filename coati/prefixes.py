"""Rows that start alike, as a tree in which each shared token stands once."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate, pairwise

import torch
from torch import Tensor, nn

SHORTEST_SHARED = 16  # tokens, and at least the same fraction of the row: less saves less than finding its keys costs


def shared_length(earlier: list[int], row: list[int]) -> int:
    """How many of its first tokens `row` takes from `earlier` instead of computing them."""
    least = max(SHORTEST_SHARED, len(row) // SHORTEST_SHARED)
    if len(row) < least or earlier[:least] != row[:least]:
        return 0
    return bisect_left(range(min(len(earlier), len(row))), True, least, key=lambda i: earlier[: i + 1] != row[: i + 1])


def lenders(rows: Sequence[list[int]]) -> list[tuple[int, int, int]]:
    """(row, the row that it takes its prefix from, that prefix's length). A lender comes before those it lends to."""
    order = sorted(range(len(rows)), key=rows.__getitem__)  # now no earlier row shares more than the one just before
    loans = [(row, lender, shared_length(rows[lender], rows[row])) for lender, row in pairwise(order)]
    return [loan for loan in loans if loan[2]]


class PrefixTree:
    """Of the rows' T tokens, U are computed: what each row does not take from another, end to end in row order."""

    def __init__(self, rows: Sequence[list[int]], device: torch.device, shares: bool = True) -> None:
        loans = lenders(rows) if shares else []
        self.borrowed = [0] * len(rows)  # the length of the prefix that each row takes from others
        for row, _, length in loans:
            self.borrowed[row] = length
        own = [row[start:] for row, start in zip(rows, self.borrowed, strict=True)]
        self.lengths = [len(tokens) for tokens in own]
        paths = [list(range(*bounds)) for bounds in pairwise([0, *accumulate(self.lengths)])]
        for row, lender, length in loans:
            paths[row] = paths[lender][:length] + paths[row]
        positions = [range(start, len(row)) for row, start in zip(rows, self.borrowed, strict=True)]

        def joined(parts: Sequence[Sequence[int]]) -> Tensor:
            return torch.tensor([value for part in parts for value in part], dtype=torch.long, device=device)

        self.computed = [token for tokens in own for token in tokens]  # unlike a tensor, a list keeps their images
        self.tokens = torch.tensor(self.computed, dtype=torch.long, device=device)  # [U]
        self.positions = joined(positions)  # [U]
        self.paths = paths  # for each row, where in U each of its tokens is
        self.places = joined(paths)  # [T]: the same, end to end


def take(values: Tensor, places: Tensor) -> Tensor:
    """`values[places]`. As an embedding, its backward pass adds up repeated places in a fixed order on any device."""
    return nn.functional.embedding(places, values.flatten(1)).unflatten(1, values.shape[1:])
