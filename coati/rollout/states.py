"""The states of a hybrid model's recurrent layers while it decodes. A row's states lie in one slot of a pool."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from coati.models.delta_rule import Scan, Tokens
from coati.models.recurrence import Convolution


class Storage:
    """Tensors [places, ...] that grow and are copied together. A place is a block of tokens, or a slot of states."""

    def __init__(self) -> None:
        self.pools: list[Tensor] = []
        self.size = 1  # in places

    @property
    def place_bytes(self) -> int:
        return sum(pool[0].nbytes for pool in self.pools)

    def resize(self, size: int) -> None:
        """Change the number of places. It goes a tensor at a time, so that there are never two whole caches."""
        for index, old in enumerate(self.pools):
            # Zeros, because a mask does not hide the NaNs that unwritten memory may hold.
            self.pools[index] = old.new_zeros(size, *old.shape[1:])
            self.pools[index][: len(old)] = old[:size]
        self.size = size

    def copy(self, targets: Tensor, sources: Tensor) -> None:
        """Fill places [N] from other places [N]."""
        for pool in self.pools:
            pool[targets] = pool[sources]


class StateCache(Storage):
    """It holds a tensor [slots, ...] for each convolution and each delta rule, in the order of the forward pass."""

    def convolve(self, inputs: Tensor, weight: Tensor) -> Tensor:
        """In the first pass, the cache itself is the `Recurrence`, and notes what each layer needs."""
        self.pools.append(inputs.new_zeros(1, weight.shape[1] - 1, inputs.shape[1]))
        return inputs

    def delta_rule(self, tokens: Tokens) -> Tensor:
        self.pools.append(tokens.zero_state(1))
        return tokens.value

    @contextmanager
    def restored(self, slots: Tensor) -> Iterator[None]:
        """Undo what the `with` block does to these slots, so that a step can be tried more than once."""
        before = [pool[slots] for pool in self.pools]
        try:
            yield
        finally:
            for pool, states in zip(self.pools, before, strict=True):
                pool[slots] = states


class CachedRecurrence:
    """A `Recurrence` for one pass, in which B rows read `lengths` tokens, from the states in their `slots` [B]."""

    def __init__(self, cache: StateCache, slots: Tensor, lengths: list[int]) -> None:
        self.pools, self.slots, self.lengths = iter(cache.pools), slots, lengths
        self.scan = Scan(lengths, slots.device)
        self._convolutions: dict[int, Convolution] = {}  # made once for all layers

    def convolve(self, inputs: Tensor, weight: Tensor) -> Tensor:
        pool, reach = next(self.pools), weight.shape[1] - 1
        earlier = pool.index_select(0, self.slots)
        if len(inputs) == len(self.lengths):  # a decoding step, which a CUDA graph must be able to record
            window = torch.cat([earlier, inputs[:, None]], 1)
            pool.index_copy_(0, self.slots, window[:, 1:])
            return (window * weight.float().T.contiguous()).sum(1).to(inputs.dtype)
        if reach not in self._convolutions:
            before = torch.arange(len(earlier) * reach).view(-1, reach) + len(inputs)
            self._convolutions[reach] = Convolution(self.lengths, before.tolist(), inputs.device)
        convolution, inputs = self._convolutions[reach], torch.cat([inputs, earlier.flatten(0, 1)])
        pool.index_copy_(0, self.slots, inputs[convolution.tails].view_as(earlier))
        return convolution(inputs, weight)

    def delta_rule(self, tokens: Tokens) -> Tensor:
        pool = next(self.pools)
        output, states = self.scan(tokens, pool.index_select(0, self.slots))
        pool.index_copy_(0, self.slots, states)
        return output
