"""A picture that is known by its content, and is decoded only when it is needed."""

import hashlib
import io
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import PIL.Image


@dataclass(frozen=True)
class Image:
    """Two images are equal if their files hold the same bytes."""

    digest: str
    source: Path | bytes = field(compare=False, repr=False)

    @staticmethod
    def of(source: Path | bytes) -> "Image":
        data = source if isinstance(source, bytes) else source.read_bytes()
        return Image(hashlib.sha256(data).hexdigest(), source)

    def open(self) -> "PIL.Image.Image":
        """The upright picture, in RGB."""
        import PIL.Image
        import PIL.ImageOps

        file = io.BytesIO(self.source) if isinstance(self.source, bytes) else self.source
        return PIL.ImageOps.exif_transpose(PIL.Image.open(file)).convert("RGB")
