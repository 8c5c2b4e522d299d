"""The ways in which users give an image, and which files a path may name. Nothing is fetched from the network."""

import base64
import binascii
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from coati.images.image import BadImage, Image, is_pil_image

_DATA_URL = re.compile(r"\s*data:(?P<kind>[\w.+-]*)[^,]{0,200};base64,", re.IGNORECASE)
_LOGGED = re.compile(r"<image \d+x\d+>")
_URL = re.compile(r"\s*(data:|[a-z][a-z0-9+.-]*://)", re.IGNORECASE)


@dataclass(frozen=True)
class Folders:
    """Where the images of some rows may lie."""

    bases: Sequence[Path] = (Path(),)  # a relative path starts at the first of these that has the file
    allowed: Sequence[Path] | None = None  # None allows any file

    def find(self, name: str) -> Path:
        spellings = dict.fromkeys([name, name.strip().replace("\\", "/")])  # a table may come from Windows
        try:
            # Links are followed, so that none leads out of the allowed folders.
            paths = [Path(os.path.realpath(base / spelling)) for base in self.bases for spelling in spellings]
        except ValueError:
            raise BadImage(f"the path {name!r:.200} holds a character that no path can. Check it.") from None
        inside = [path for path in paths if self._allows(path)]
        found = next(filter(os.path.exists, inside), None)
        if found is None and not self._allows(paths[0]):
            problem = f"the image {name!r:.200} lies outside the data's folder"
            raise BadImage(f"{problem}. If it is meant to be read, name a folder above it with --image_root.")
        return found or inside[0]

    def _allows(self, path: Path) -> bool:
        return self.allowed is None or any(path.is_relative_to(os.path.realpath(folder)) for folder in self.allowed)


def read_image(value: Any, origin: str, folders: Folders | None = None) -> Image:
    """Read a PIL image, a file's bytes, a `data:` URL or a path. Without `folders`, a path is refused."""
    if (isinstance(value, Mapping) and "thumbnail" in value) or (isinstance(value, str) and _LOGGED.fullmatch(value)):
        raise BadImage("a log has only small copies of its images. Write rows to train on with `coati generate`.")
    if isinstance(value, Mapping):  # as `datasets` stores an image, or as OpenAI gives a URL
        value = next((value[key] for key in ("bytes", "path", "url") if value.get(key)), value)
    if isinstance(value, Image):
        return value
    if isinstance(value, bytes | bytearray | memoryview):
        return Image.of(bytes(value), origin)
    if is_pil_image(value):
        return Image.of(value, origin)
    if isinstance(value, str) and _URL.match(value):
        return Image.of(_bytes_in(value), origin)
    if folders is not None and isinstance(value, str | os.PathLike):
        return Image.of(folders.find(os.fspath(value)), origin)
    forms = "a PIL image, a file's bytes, a path or a data: URL" if folders else "a data: URL, bytes or a PIL image"
    raise BadImage(f"an image must be {forms}, not {value!r:.60}.")


def _bytes_in(url: str) -> bytes:
    found = _DATA_URL.match(url)
    if found is None:
        problem = "the image is a URL, but nothing is fetched from the network"
        raise BadImage(f"{problem}. Download it, or give it as data:image/png;base64,... instead.")
    if found["kind"].lower() in ("video", "audio"):
        raise BadImage(f"the data: URL holds {found['kind'].lower()}, but coati reads no video or audio. Remove it.")
    try:
        return base64.b64decode("".join(url[found.end() :].split()), validate=True)
    except (binascii.Error, ValueError):
        raise BadImage("the image's data: URL is not valid base64. Encode the file again.") from None
