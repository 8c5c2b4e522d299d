"""Ragged token batches. Nothing here knows of padding ids: masks come from lengths."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, chain
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

MOST_PADDING = 0.25  # the share of a padded micro-batch that may be padding


@dataclass(frozen=True, eq=False)
class Row:
    """One sequence. A model gives one number for each index in `trained`."""

    tokens: list[int]
    trained: Sequence[int]

    @staticmethod
    def reply(prompt: list[int], reply: list[int]) -> "Row":
        return Row(prompt + reply, range(len(prompt), len(prompt) + len(reply)))

    @staticmethod
    def scored(tokens: list[int]) -> "Row":
        """A text that gets one number as a whole."""
        return Row(tokens, [len(tokens) - 1])


RowT = TypeVar("RowT", bound=Row, covariant=True)


@dataclass(frozen=True, eq=False)
class TokenBatch(Generic[RowT]):
    """Rows laid end to end: T tokens in all, N of them trained."""

    rows: Sequence[RowT]
    device: torch.device
    temperature: float | None = None  # of sampled rows, whose log-probs then leave out the tokens that cannot be drawn
    with_entropy: bool = False  # an actor then gives [N, 2]: log-probabilities and entropies
    teacher: Callable[["TokenBatch[Any]"], Any] | None = (
        None  # gives a teacher's distribution; the KL is a third column
    )
    groups: Sequence[Sequence[RowT]] = ()  # the same rows, in the groups that must share a pass; none: all must

    @cached_property
    def lengths(self) -> list[int]:
        return [len(row.tokens) for row in self.rows]

    @cached_property
    def starts(self) -> list[int]:
        return [0, *accumulate(self.lengths[:-1])]

    @cached_property
    def tokens(self) -> Tensor:
        """[T]"""
        return self.index(list(chain.from_iterable(row.tokens for row in self.rows)))

    @cached_property
    def positions(self) -> Tensor:
        """[T], counting from 0 in each row."""
        return self.index(list(chain.from_iterable(map(range, self.lengths))))

    @cached_property
    def trained(self) -> Tensor:
        """[N] indices into `tokens`."""
        return self.index([start + i for start, row in zip(self.starts, self.rows, strict=True) for i in row.trained])

    def of_groups(self, groups: Sequence[Sequence[RowT]]) -> "TokenBatch[RowT]":
        """A batch with the same settings and these rows."""
        return replace(self, rows=[row for group in groups for row in group], groups=groups)

    def index(self, values: Sequence[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.long, device=self.device)

    def padded(self, pad_id: int) -> tuple[Tensor, Tensor]:
        """Tokens [B, L], padded on the right, and the mask [B, L] of the real ones."""
        mask = torch.arange(max(self.lengths), device=self.device) < self.index(self.lengths)[:, None]
        return torch.full_like(mask, pad_id, dtype=torch.long).masked_scatter(mask, self.tokens), mask

    def split(self, values: Tensor) -> tuple[Tensor, ...]:
        """[N] -> one tensor for each row."""
        return values.split([len(row.trained) for row in self.rows])


def cut_by_budget(groups: Sequence[Sequence[int]], budget: int, padded: bool = False) -> list[list[int]]:
    """Sort groups of row lengths, longest first, into micro-batches of at most `budget` tokens; return their indices.

    A group (a preference pair, say) is never split, so one that is over the budget runs alone.
    """
    batches: list[list[int]] = []
    tokens = rows = width = 0
    for index in sorted(range(len(groups)), key=lambda i: -max(groups[i])):
        group = groups[index]
        tokens, rows = tokens + sum(group), rows + len(group)
        cost = rows * width if padded else tokens
        if not batches or cost > budget or tokens < (1 - MOST_PADDING) * cost:
            batches.append([])
            tokens, rows, width = sum(group), len(group), max(group)
        batches[-1].append(index)
    return batches


def trial_batch(device: torch.device | None = None) -> TokenBatch[Row]:
    """Short rows, two of which start alike, on which a fast route is held against the plain one."""
    prompt = [5, 9, 4, 7] * 4
    rows = [Row.reply(prompt, [7, 8]), Row.reply([8], [6, 3]), Row.reply(prompt, [3, 6])]
    return TokenBatch(rows, device or torch.device("cpu"))
