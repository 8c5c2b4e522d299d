"""A preallocated key-value cache in which every row starts at column 0, whatever its length."""

from itertools import count

from torch import Tensor

from coati.batch import Row, TokenBatch
from coati.models.attention import Attend, PackedAttention, Scoring
from coati.rollout.token_attention import TokenAttention


class KVCache:
    """Each method gives the `Attend` for one forward pass, which the layers then call in order."""

    def __init__(self, rows: int, capacity: int) -> None:
        self.rows = rows
        self.capacity = capacity
        self.layers: list[tuple[Tensor, ...]] = []  # keys and values, each [rows, kv heads, capacity, D]

    def prefill(self, batch: TokenBatch[Row], rows: list[int]) -> Attend:
        """Attend over the packed prompts of `batch`, and store them in these rows."""
        packed = PackedAttention(batch.lengths, True, batch.device)
        owners = batch.index([row for row, length in zip(rows, batch.lengths, strict=True) for _ in range(length)])
        layer_numbers = count()

        def attend(query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
            layer = next(layer_numbers)
            if layer == len(self.layers):
                self.layers.append((self._allocate(key), self._allocate(value)))
            for stored, new in zip(self.layers[layer], (key, value), strict=True):
                stored[owners, :, batch.positions] = new[0].transpose(0, 1)
            return packed(query, key, value, scoring)

        return attend

    def step(self, positions: Tensor, width: int) -> Attend:
        """Store one token for each row at `positions` [B], and attend within the first `width` columns."""
        layers, attention = iter(self.layers), TokenAttention(positions, width)

        def attend(query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
            return attention(query[:, :, 0], key[:, :, 0], value[:, :, 0], *next(layers), scale=scoring.scale)[:, None]

        return attend

    def keep(self, rows: Tensor, width: int) -> None:
        """Keep these rows in this order, in place. Only the first `width` columns are in use."""
        self.rows = len(rows)
        for index, layer in enumerate(self.layers):
            for stored in layer:
                stored[: self.rows, :, :width] = stored[rows, :, :width]
            self.layers[index] = tuple(stored[: self.rows] for stored in layer)

    def _allocate(self, like: Tensor) -> Tensor:
        # Zeros, because a mask does not hide the NaNs that unwritten memory may hold.
        return like.new_zeros(self.rows, like.shape[1], self.capacity, like.shape[3])
