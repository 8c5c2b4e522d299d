"""Small pictures that differ from each other, in the forms in which users have them."""

import base64
import io

import numpy as np
import PIL.Image

from coati.assembly.builders import codec_of
from coati.images import image_spans
from coati.models import Source
from tests.support.templates import trl_template
from tests.support.vision import plain_inputs, plain_processor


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


def seeing_codec(folder, template=None):
    """The codec of a multimodal model, perhaps with one of trl's real chat templates in place of its own."""
    source = Source.open(str(folder), "--pretrain")
    if template:
        source.tokenizer.chat_template = trl_template(template)
    return codec_of(source, None)


def plain_tokens(folder, template, messages, **options):
    """What transformers' own processor makes of messages that hold PIL images."""
    processor = plain_processor(folder)
    text = processor.tokenizer.apply_chat_template(messages, chat_template=template, tokenize=False, **options)
    parts = [part for message in messages if isinstance(message["content"], list) for part in message["content"]]
    return plain_inputs(processor, text, [part["image"] for part in parts if "image" in part])["input_ids"][0].tolist()


def ids(tokens):
    return list(map(int, tokens))


def pictures_in(tokens):
    return pixels(image.open() for image, _ in image_spans(tokens))
