"""Small pictures that differ from each other, in the forms in which users have them."""

import base64
import io

import numpy as np
import PIL.Image


def picture(seed=0, size=(40, 30)):
    """Blocks of colour, which survive JPEG."""
    colours = np.random.default_rng(seed).integers(0, 256, (2, 2, 3), dtype=np.uint8)
    return PIL.Image.fromarray(colours).resize(size, PIL.Image.Resampling.NEAREST)


def file_bytes(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def data_url(image):
    return "data:image/png;base64," + base64.b64encode(file_bytes(image)).decode()


def from_data_url(url):
    return PIL.Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2])))


def pixels(images):
    """Something to compare pictures by."""
    return [(image.size, image.mode, image.tobytes()) for image in images]


def said(role, *parts):
    """A message of texts and pictures. None marks the place of an image that a column gives."""

    def part(value):
        if isinstance(value, str):
            return {"type": "text", "text": value}
        return (
            {"type": "image"}
            if value is None
            else value
            if isinstance(value, dict)
            else {"type": "image", "image": value}
        )

    return {"role": role, "content": list(map(part, parts))}
