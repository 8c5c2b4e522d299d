"""The fast route's cache holds the keys and values of all rows, in blocks. It grows as blocks are given out."""

from collections.abc import Callable

import torch
from torch import Tensor

from coati.models import ActorNetwork
from coati.models.attention import Attend, Scoring
from coati.planner.limits import BLOCK
from coati.rollout.blocks import BlockManager, HybridManager
from coati.rollout.states import StateCache, Storage

# Attention over the cache. It takes a query [T, heads, D] and a layer's keys and values, and gives [T, heads, Dv].
Read = Callable[[Tensor, Tensor, Tensor, Scoring], Tensor]


class KVCache(Storage):
    """The cache's tensors. A layer has keys [blocks, kv heads, D, BLOCK] and values [blocks, kv heads, BLOCK, Dv]."""

    def __init__(self, actor: ActorNetwork, device: torch.device) -> None:
        """Run the model on one token, to find out the shapes that its layers need."""
        super().__init__()  # `pools` has keys and values in turn
        self.pair_of_layer: list[int] = []  # Gemma 4's last layers read the keys and values of earlier ones
        self.states = StateCache()  # empty, unless the model is a hybrid
        seen: list[Tensor] = []

        def allocate(query: Tensor, key: Tensor, value: Tensor, _: Scoring) -> Tensor:
            pair = next((index for index, earlier in enumerate(seen) if earlier is value), len(seen))
            self.pair_of_layer.append(pair)
            if pair == len(seen):
                seen.append(value)
                dtype = torch.float32 if value.is_cpu else value.dtype  # the CPU's route computes in the pool's type
                shapes = (1, key.shape[1], key.shape[3], BLOCK), (1, value.shape[1], BLOCK, value.shape[3])
                self.pools += [value.new_zeros(shape, dtype=dtype) for shape in shapes]
            return value.new_zeros(1, 1, query.shape[1], value.shape[3])

        zero = torch.zeros(1, 1, dtype=torch.long, device=device)
        # The head runs in every pass, because a sharded model's ranks must all make the same calls.
        actor.logits(actor.run_backbone(zero, zero, allocate, self.states)[0])

    @property
    def nbytes(self) -> int:
        return self.size * self.place_bytes + self.states.size * self.states.place_bytes

    def manager(self, budget: int) -> BlockManager:
        """Make a manager that gives out `budget` bytes. In a hybrid model, half of them are for recurrent states."""
        if not self.states.pools:
            return BlockManager(budget // self.place_bytes)
        return HybridManager(budget // 2 // self.place_bytes, budget // 2 // self.states.place_bytes)

    def release(self) -> None:
        """Give the memory back."""
        self.resize(1)
        self.states.resize(1)

    def clear(self) -> None:
        for pool in self.pools:
            pool.zero_()

    def attend(self, blocks: Tensor, positions: Tensor, read: Read, fresh: Attend | None = None) -> Attend:
        """Make the attention function for one forward pass over T tokens.

        It stores their keys and values in `blocks` [T], at their `positions` [T], and then attends with `read`. If
        nothing of their rows was cached before, the quicker `fresh` can be given, which does not read the cache.
        """
        layers, offsets, written = iter(self.pair_of_layer), positions % BLOCK, set()

        def attend(query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
            pair = next(layers)
            keys, values = self.pools[2 * pair : 2 * pair + 2]
            if pair not in written:
                written.add(pair)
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
