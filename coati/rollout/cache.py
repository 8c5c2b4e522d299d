"""The fast route's cache holds the keys and values of all rows, in blocks. It grows as blocks are given out."""

from collections.abc import Callable

import torch
from torch import Tensor

from coati.models import ActorNetwork
from coati.models.attention import Attend, Scoring
from coati.planner.limits import BLOCK
from coati.rollout.blocks import BlockManager, HybridManager
from coati.rollout.states import StateCache

# Attention over the cache. It takes a query [T, heads, D] and a layer's keys and values, and gives [T, heads, Dv].
Read = Callable[[Tensor, Tensor, Tensor, Scoring], Tensor]


class KVCache:
    """The cache's tensors. A layer has keys [blocks, kv heads, D, BLOCK] and values [blocks, kv heads, BLOCK, Dv]."""

    def __init__(self, actor: ActorNetwork, device: torch.device) -> None:
        """Run the model on one token, to find out the shapes that its layers need."""
        self.pools: list[tuple[Tensor, ...]] = []
        self.pool_of_layer: list[int] = []  # Gemma 4's last layers read those of earlier ones
        self.states = StateCache()  # empty, unless the model is a hybrid
        seen: list[Tensor] = []

        def allocate(query: Tensor, key: Tensor, value: Tensor, _: Scoring) -> Tensor:
            pool = next((index for index, earlier in enumerate(seen) if earlier is value), len(seen))
            self.pool_of_layer.append(pool)
            if pool == len(seen):
                seen.append(value)
                dtype = torch.float32 if value.is_cpu else value.dtype  # the CPU's route computes in the pool's type
                shapes = (1, key.shape[1], key.shape[3], BLOCK), (1, value.shape[1], BLOCK, value.shape[3])
                self.pools.append(tuple(value.new_zeros(shape, dtype=dtype) for shape in shapes))
            return value.new_zeros(1, 1, query.shape[1], value.shape[3])

        zero = torch.zeros(1, 1, dtype=torch.long, device=device)
        # The head runs in every pass, because a sharded model's ranks must all make the same calls.
        actor.logits(actor.run_backbone(zero, zero, allocate, self.states)[0])
        self.size = 1  # in blocks
        self.block_bytes = sum(stored.nbytes for pool in self.pools for stored in pool)

    @property
    def nbytes(self) -> int:
        return self.size * self.block_bytes + self.states.size * self.states.slot_bytes

    def manager(self, budget: int) -> BlockManager:
        """Make a manager that gives out `budget` bytes. In a hybrid model, half of them are for recurrent states."""
        if not self.states.pools:
            return BlockManager(budget // self.block_bytes)
        return HybridManager(budget // 2 // self.block_bytes, budget // 2 // self.states.slot_bytes)

    def release(self) -> None:
        """Give the memory back."""
        self.resize(1)
        self.states.resize(1)

    def resize(self, size: int) -> None:
        """Change the number of blocks. It goes a layer at a time, so that there are never two whole caches."""
        for index, pool in enumerate(self.pools):
            # Zeros, because a mask does not hide the NaNs that unwritten memory may hold.
            self.pools[index] = tuple(stored.new_zeros(size, *stored.shape[1:]) for stored in pool)
            for new, old in zip(self.pools[index], pool, strict=True):
                new[: len(old)] = old[:size]
        self.size = size

    def clear(self) -> None:
        for keys, values in self.pools:
            keys.zero_()
            values.zero_()

    def copy(self, targets: Tensor, sources: Tensor) -> None:
        """Fill blocks [N] from other blocks [N]."""
        for keys, values in self.pools:
            keys[targets], values[targets] = keys[sources], values[sources]

    def attend(self, blocks: Tensor, positions: Tensor, read: Read, fresh: Attend | None = None) -> Attend:
        """Make the attention function for one forward pass over T tokens.

        It stores their keys and values in `blocks` [T], at their `positions` [T], and then attends with `read`. If
        nothing of their rows was cached before, the quicker `fresh` can be given, which does not read the cache.
        """
        layers, offsets, written = iter(self.pool_of_layer), positions % BLOCK, set()

        def attend(query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
            keys, values = self.pools[pool := next(layers)]
            if pool not in written:
                written.add(pool)
                keys[blocks, :, :, offsets] = _by_token(key, keys.dtype)
                values[blocks, :, offsets] = _by_token(value, keys.dtype)
            if fresh:
                return fresh(query, key, value, scoring)
            output = read(_by_token(query, keys.dtype), keys, values, scoring)
            return output.to(value.dtype).view(query.shape[0], query.shape[2], *output.shape[1:])

        return attend


def _by_token(heads: Tensor, dtype: torch.dtype) -> Tensor:
    """Reshape [B, heads, L, D] to [B * L, heads, D]."""
    return heads.transpose(1, 2).flatten(0, 1).to(dtype)
