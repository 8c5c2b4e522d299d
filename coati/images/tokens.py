"""Placeholder tokens that know their image, so that a row with images is still a list of tokens."""

from collections.abc import Iterator, Sequence
from typing import Any

from coati.images.image import Image


class ImageToken(int):
    """The model's placeholder id, at the place that takes feature number `index` of `image`.

    It equals only the same place of the same image. So whatever compares tokens, such as the prefix tree and the
    decoder's cache, tells two images apart without knowing of images. A tensor made of it holds the plain id.
    """

    image: Image
    index: int

    def __new__(cls, token: int, image: Image, index: int) -> "ImageToken":
        self = super().__new__(cls, token)
        self.image, self.index = image, index
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return ImageToken, (int(self), self.image, self.index)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ImageToken) and self.index == other.index and self.image.digest == other.image.digest

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash((self.image.digest, self.index))

    def __repr__(self) -> str:
        """Fingerprints of rows are hashes of this, so it must never change."""
        return f"ImageToken({int(self)}, {self.image.digest}, {self.index})"

    def __lt__(self, other: int) -> bool:
        return _order(self) < _order(other)

    def __gt__(self, other: int) -> bool:
        return _order(self) > _order(other)


def _order(token: int) -> tuple[int, str, int]:
    return (int(token), token.image.digest, token.index) if isinstance(token, ImageToken) else (token, "", 0)


def image_tokens(tokens: Sequence[int]) -> list[tuple[int, ImageToken]]:
    """Each image token with its position."""
    return [(position, token) for position, token in enumerate(tokens) if isinstance(token, ImageToken)]


def image_spans(tokens: Sequence[int]) -> Iterator[tuple[Image, range]]:
    """Each image, with the positions from its first placeholder to its last. Row breaks may stand between them."""
    found = image_tokens(tokens)
    starts = [number for number, (_, token) in enumerate(found) if number == 0 or token.index == 0]
    for start, end in zip(starts, [*starts[1:], len(found)], strict=False):
        yield found[start][1].image, range(found[start][0], found[end - 1][0] + 1)
