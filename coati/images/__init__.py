"""Images: how they are read, and how they stand among a row's tokens. Pillow is imported only when one is met."""

from coati.images.image import Image, has_images, map_images
from coati.images.tokens import ImageToken, image_spans, image_tokens

__all__ = ["Image", "ImageToken", "has_images", "image_spans", "image_tokens", "map_images"]
