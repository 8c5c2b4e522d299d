"""A message's content as a list of parts, in the forms of `transformers` and of OpenAI."""

from collections.abc import Mapping
from typing import Any

from coati.data.conversation import Turn
from coati.errors import UserError
from coati.images.files import read_image

TEXT_PARTS = ("text", "input_text", "output_text")
IMAGE_PARTS = ("image", "image_url", "input_image")
OTHER_MEDIA = ("video", "videos", "video_url", "audio", "audios", "audio_url", "input_audio")
ONLY_TEXT_AND_IMAGES = "coati reads text and images, and no video or audio"

_IMAGE_KEYS = ("image", "image_url", "url", "path")


def kind_of(part: Mapping[str, Any]) -> str:
    """A part's type. Some writers leave it out, as in {"image": "cat.png"}."""
    keys = [str(key) for key, value in part.items() if value is not None]
    return str(part.get("type") or ("text" if "text" in keys else ", ".join(keys)))


def image_in(part: Mapping[str, Any]) -> Any:
    """What an image part gives as its image. It is None where the part only marks the place of one."""
    if part.get("base64"):
        return f"data:image;base64,{str(part['base64']).rpartition(',')[2]}"
    values = (part.get(key) for key in _IMAGE_KEYS)
    return next((value for value in values if value is not None and not (isinstance(value, str) and not value)), None)


def read_message(message: Mapping[str, Any], origin: str = "A message") -> Turn:
    """Read a message from another program, whose content is a text or a list of text and image parts.

    An image is a `data:` URL, bytes or a PIL image, and never a path. `origin` names the message in later errors.
    """
    content = message.get("content")
    parts = content if isinstance(content, list) else ["" if content is None else content]
    turn = Turn.of({**message, "content": [_read_part(part, origin) for part in parts]})
    if turn.images and turn.role == "assistant":
        raise UserError("an assistant's message has an image, which a model cannot write. Move it to a user's.")
    return turn


def with_data_urls(message: Mapping[str, Any]) -> dict[str, Any]:
    """A turn's message in OpenAI's form, which is JSON and which `read_message` reads back."""
    if not isinstance(message["content"], list):
        return dict(message)
    parts = [
        {"type": "image_url", "image_url": {"url": part["image"].data_url()}} if part["type"] == "image" else part
        for part in message["content"]
    ]
    return {**message, "content": parts}


def _read_part(part: Any, origin: str) -> dict[str, Any]:
    part = part if isinstance(part, Mapping) else {"type": "text", "text": part}
    kind, text = kind_of(part), part.get("text")
    if kind in IMAGE_PARTS:
        return {"type": "image", "image": read_image(image_in(part), origin)}
    if kind not in TEXT_PARTS:
        raise UserError(f"a part has the type {kind!r:.40}, but {ONLY_TEXT_AND_IMAGES}. Remove it.")
    if not isinstance(text, str):
        raise UserError(f"a message must hold text, not {type(text).__name__}.")
    # A tokenizer refuses half of a surrogate pair, as in a file name that is not UTF-8. One also marks an image.
    return {"type": "text", "text": text.encode(errors="backslashreplace").decode()}
