"""A picture that is known by its content, and is decoded only when it is needed."""

import base64
import hashlib
import io
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from coati.errors import UserError, brief, require_extra
from coati.images.stored import Stored

if TYPE_CHECKING:
    import PIL.Image

MOST_PIXELS = 64_000_000
MOST_BYTES = 200_000_000
THUMBNAIL_SIDE = 160  # pixels

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")  # Pillow reads more, and some by running another program
_WEB_FORMATS = ("PNG", "JPEG", "WEBP")
_ORIENTATION, _SIDEWAYS = 0x0112, (5, 6, 7, 8)  # EXIF's tag, and its values that swap width and height
_PNG_METADATA = re.compile(rb"eXIf|Raw profile type|XML:com\.adobe\.xmp")


class BadImage(UserError):
    """An image cannot be used. The message gives the cause and the cure, and whoever catches it says where."""


@dataclass(frozen=True)
class Image:
    """Two images are equal if their files hold the same bytes."""

    digest: str
    size: tuple[int, int] = field(compare=False)  # its width and height, once it is upright
    source: Path | bytes | Stored = field(compare=False, repr=False)
    origin: str = field(default="An image", compare=False, repr=False)  # where it was given, for messages

    @staticmethod
    def of(source: "Path | bytes | PIL.Image.Image", origin: str = "An image") -> "Image":
        """Check a file, its bytes or a PIL image. One that is missing, broken or too large raises `BadImage`."""
        require_pillow()
        with _reading():
            if not isinstance(source, Path | bytes):
                _check_pixels(source)
                source = _encoded(_upright_rgb(source), "PNG", compress_level=1)
            data = _bytes_of(source)
            return Image(hashlib.sha256(data).hexdigest(), _checked_size(data), source, origin)

    def read_bytes(self) -> bytes:
        """The content of its file."""
        with self._naming_origin():
            data = _bytes_of(self.source)
            if isinstance(self.source, Path) and hashlib.sha256(data).hexdigest() != self.digest:
                raise BadImage(f"{str(self.source)!r} has changed since it was read. Put it back, or start afresh.")
            return data

    def open(self) -> "PIL.Image.Image":
        """The upright picture, in RGB."""
        data = self.read_bytes()
        with self._naming_origin():
            return _upright_rgb(_opened(data))

    def data_url(self) -> str:
        """Its file as a `data:` URL."""
        data = self.read_bytes()
        return _data_url(data, str(_opened(data).format).replace("MPO", "JPEG"))

    def plain(self) -> "Image":
        """The picture that `open` gives, in a file that every program reads alike."""
        picture = _opened(self.read_bytes())
        if picture.format in _WEB_FORMATS and _is_plain(picture):
            return self
        is_photo = picture.format in ("JPEG", "MPO")
        return Image.of(_encoded(self.open(), "JPEG" if is_photo else "PNG", quality=95), self.origin)

    def __str__(self) -> str:
        return "<image {}x{}>".format(*self.size)

    @contextmanager
    def _naming_origin(self) -> Iterator[None]:
        try:
            with _reading():
                yield
        except BadImage as error:
            raise UserError(f"{self.origin}: {error}") from None


@lru_cache(maxsize=64)  # the samples of a group share their images
def thumbnail(image: Image) -> str:
    """A small copy, as a `data:` URL."""
    picture = image.open()
    picture.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
    return _data_url(_encoded(picture, "JPEG", quality=80), "JPEG")


def require_pillow() -> None:
    require_extra("images", "An image", package="Pillow", module="PIL")


def is_pil_image(value: object) -> bool:
    """It does not import Pillow, without which there can be none."""
    return "PIL.Image" in sys.modules and isinstance(value, sys.modules["PIL.Image"].Image)


def has_images(value: Any) -> bool:
    """Whether there is an image in nested lists and mappings."""
    items = value.values() if isinstance(value, Mapping) else value if isinstance(value, list) else ()
    return isinstance(value, Image) or any(map(has_images, items))


def map_images(value: Any, change: Callable[[Image], Any]) -> Any:
    """A copy of nested lists and mappings, such as messages, with `change(image)` in the place of each image."""
    if isinstance(value, Image):
        return change(value)
    if isinstance(value, Mapping):
        return {key: map_images(item, change) for key, item in value.items()}
    return [map_images(item, change) for item in value] if isinstance(value, list) else value


@contextmanager
def _reading() -> Iterator[None]:
    import PIL.Image

    try:
        yield
    except UserError:
        raise
    except FileNotFoundError as error:
        raise BadImage(f"there is no image file {error.filename!r:.300}. Check the path.") from None
    except PIL.UnidentifiedImageError:
        raise BadImage("the image is no PNG, JPEG, WebP, GIF, BMP or TIFF file. Save it as one.") from None
    except (PIL.Image.DecompressionBombError, PIL.Image.DecompressionBombWarning):
        raise BadImage(f"the image has more than {MOST_PIXELS:,} pixels. Scale it down.") from None
    except Exception as error:  # each of Pillow's decoders has its own kinds
        raise BadImage(f"the image cannot be read ({brief(error):.200}). Replace it.") from None


def _bytes_of(source: Path | bytes | Stored) -> bytes:
    if isinstance(source, Path):
        if source.exists() and not source.is_file():  # reading a pipe would never end
            raise BadImage(f"{str(source)!r} is no image file. Check the path.")
        if source.stat().st_size > MOST_BYTES:
            raise BadImage(f"the image's file has more than {MOST_BYTES:,} bytes. Scale it down.")
    return source if isinstance(source, bytes) else source.read_bytes()


def _opened(data: bytes) -> "PIL.Image.Image":
    import PIL.Image

    return PIL.Image.open(io.BytesIO(data), formats=_FORMATS)


def _check_pixels(picture: "PIL.Image.Image") -> None:
    if not 0 < picture.width * picture.height <= MOST_PIXELS:
        problem = f"the image has {picture.width} by {picture.height} pixels"
        raise BadImage(f"{problem}, but may have from 1 to {MOST_PIXELS:,} in all. Scale it down.")
    if picture.mode in ("I", "F"):
        raise BadImage("the image has 32 bits in a pixel, with no known value for white. Save it with 8 or 16.")


def _checked_size(data: bytes) -> tuple[int, int]:
    """The upright size of a whole, still picture. It decodes as little as shows that the file is sound."""
    picture = _opened(data)
    _check_pixels(picture)
    if getattr(picture, "is_animated", False) and picture.format != "MPO":  # a camera's JPEG may hold a preview too
        raise BadImage("the image has several frames or pages, but coati reads no video. Save one frame.")
    width, height = picture.size
    if picture.format == "PNG" and not _PNG_METADATA.search(data):
        picture.verify()  # by its checksums
        return width, height
    picture.draft(None, (1, 1))  # a JPEG is then decoded at an eighth of its size
    picture.load()
    if picture.format == "TIFF":  # Pillow turns these as it reads them
        return picture.size
    return (height, width) if picture.getexif().get(_ORIENTATION) in _SIDEWAYS else (width, height)


def _is_plain(picture: "PIL.Image.Image") -> bool:
    return picture.mode == "RGB" and not picture.has_transparency_data and picture.getexif().get(_ORIENTATION, 1) == 1


def _upright_rgb(picture: "PIL.Image.Image") -> "PIL.Image.Image":
    """Pillow's own conversion would turn 16 bits white, and show whatever colour hides under transparent pixels."""
    import PIL.Image
    import PIL.ImageOps

    picture = PIL.ImageOps.exif_transpose(picture)
    if picture.mode.startswith("I;16"):
        picture = PIL.Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
    if picture.has_transparency_data:
        picture = PIL.Image.alpha_composite(PIL.Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    picture = picture.convert("RGB")
    picture.info.clear()  # a colour profile would no longer fit
    return picture


def _encoded(picture: "PIL.Image.Image", kind: str, **options: Any) -> bytes:
    file = io.BytesIO()
    picture.save(file, kind, **options)
    return file.getvalue()


def _data_url(data: bytes, kind: str) -> str:
    return f"data:image/{kind.lower()};base64,{base64.b64encode(data).decode()}"
