"""Images: how they are read, and how they stand among a row's tokens. Pillow is imported only when one is met."""

from coati.images.image import Image
from coati.images.tokens import ImageToken, image_spans, image_tokens

__all__ = ["Image", "ImageToken", "image_spans", "image_tokens"]
