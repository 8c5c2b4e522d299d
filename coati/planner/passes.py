"""The bytes that a pass through a model holds beside its weights. tests/planner holds them against real passes."""

from dataclasses import dataclass

from coati.models.heads import KEPT_LOGITS, tile_width
from coati.planner.shape import Shape
from coati.strategies.compute import Compute


@dataclass(frozen=True)
class Pass:
    """One micro-batch."""

    shape: Shape
    compute: Compute
    in_fp32: bool  # the trained weights are in fp32, and autocast rounds them
    tokens: int
    scored: int  # of them go through the output head
    length: int  # of a row

    def scoring(self) -> float:
        """Without gradients, a block's tensors are gone before the next block starts."""
        block = self.shape.block
        inner = (3 if block.inner_kept > 1 else 2) * self._size + self.shape.adapted * (8 - self._size)
        per_token = inner * block.inner + 4 * self._stream * block.width + 2 * self._scores
        return self.tokens * per_token + self._unpacked

    def kept(self, grad_checkpoint: bool) -> float:
        """For the backward pass, when the forward pass ends."""
        shape, width = self.shape, self.shape.block.width
        block = self._stream * width * self.tokens if grad_checkpoint else self._kept_in_block * self.tokens
        return shape.layers * block + self.tokens * (self._norm + self._stream * width)

    def working(self, grad_checkpoint: bool) -> float:
        """What the backward pass through one block adds."""
        block = self.shape.block
        per_token = self._size * block.inner * (2 if block.inner_kept > 1 else 1) + 2 * self._scores
        again = self._kept_in_block * self.tokens + self.rounded() / self.shape.layers
        return self.tokens * per_token + again * grad_checkpoint + self._unpacked

    def rounded(self) -> float:
        """Autocast's copies of the trained matrices."""
        return self._size * self.shape.block.matrices * self.shape.layers if self._rounds else 0

    def logits(self, training: bool) -> float:
        shape, size, scored = self.shape, self._size, self.scored
        if not shape.vocabulary:
            return 0
        tile = scored * min(shape.vocabulary, tile_width(scored, self.compute.world.device))
        hidden = scored * shape.block.width * (size + 4 + size if training else size)
        kept = 4 * min(scored * shape.vocabulary, KEPT_LOGITS) * training
        others = min(8 * tile, 4 * scored * shape.vocabulary - kept)  # the tile at hand, and the one before
        slopes = 4 * tile * shape.capped_logits
        return kept + others + slopes + tile * size * (size < 4) + hidden

    def head_gradient(self) -> float:
        return 0 if self.shape.adapted else self._stream * self.shape.head

    def cache_per_token(self) -> int:
        return 2 * self.shape.layers * self.shape.block.keys * self._size

    @property
    def _size(self) -> int:
        return self.compute.dtype.itemsize

    @property
    def _rounds(self) -> bool:
        return self.in_fp32 and self._size < 4

    @property
    def _stream(self) -> int:
        """The residual stream has the type of the embeddings."""
        return 4 if self.in_fp32 and not self.shape.adapted else self._size

    @property
    def _on_gpu(self) -> bool:
        return self.compute.world.device.type == "cuda"

    @property
    def _norm(self) -> int:
        """An RMS norm keeps its input in fp32, and so does a layer norm under a GPU's autocast."""
        block = self.shape.block
        if block.rms:
            return block.width * (4 + (0 if self.shape.adapted else self._stream))
        return block.width * (4 if self._on_gpu else self._stream)

    @property
    def _scores(self) -> int:
        return 4 * self.shape.block.heads * self.length * self.shape.whole_attention

    @property
    def _unpacked(self) -> int:
        return 4 * self.shape.block.widest * self.shape.quantized

    @property
    def _kept_in_block(self) -> float:
        block, size = self.shape.block, self._size
        # Layers that read one tensor share it, unless each rounds a copy of its own.
        inputs = block.inputs if self._rounds else min(block.inputs, 2 * block.width + block.queries + block.inner)
        # The GPU's kernel takes keys and values for every head, and its output is the next layer's input.
        in_kernel = self._on_gpu and size < 4
        attention = 3 * block.queries if in_kernel else 2 * block.queries + 2 * block.keys
        if in_kernel and self._rounds and self.shape.adapted:
            attention += block.queries
        scores = self._scores * (1 + size / 4 * (size < 4))
        return block.norms * self._norm + size * (inputs + attention + block.inner_kept * block.inner) + scores
