"""What images add to a plan: tokens in each row, and the tower that encodes them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from coati.images.processor import Processor, blank
from coati.models.features import MOST_CACHED_BYTES, MOST_CACHED_IMAGES

Size = tuple[int, int]  # an image's width and height


@dataclass(frozen=True)
class RowImages:
    """The images of one row."""

    count: int = 0
    tokens: int = 0  # in the row
    patches: int = 0  # in the tower
    most_patches: int = 0  # of one image

    @staticmethod
    def of(processor: Processor, sizes: Sequence[Size]) -> "RowImages":
        by_size = {size: _patches(processor, size) for size in set(sizes)}
        tokens = sum(processor.text_for_size(*size).count(processor.spelling) for size in sizes)
        return RowImages(len(sizes), tokens, sum(by_size[size] for size in sizes), max(by_size.values()))

    def cached_bytes(self, token_bytes: int) -> float:
        """The features that a frozen tower keeps in host memory, once its cache is full."""
        return min(MOST_CACHED_BYTES, MOST_CACHED_IMAGES * token_bytes * self.tokens / max(1, self.count))


NO_IMAGES = RowImages()


def _patches(processor: Processor, size: Size) -> int:
    pixels = processor.inputs([blank(*size)])["pixel_values"]
    if pixels.ndim == 2:  # Qwen's processor has cut the patches already
        return len(pixels)
    return math.ceil(pixels.numel() / (3 * processor.config.vision_config.patch_size**2))
