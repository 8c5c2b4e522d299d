"""A row's images: reading them, and putting those of its `image` or `images` column into its messages."""

from collections.abc import Iterator
from typing import Any

from coati.data import limits
from coati.data.columns import IMAGES, folded, is_blank
from coati.data.conversation import IMAGE, Conversation, Turn
from coati.data.record import Record
from coati.errors import written
from coati.images.files import read_image
from coati.images.image import BadImage, Image

PLACE = Image("", (0, 0), b"")  # stands in a turn for an image that the row's column has yet to give
TAG = "<image>"  # LLaMA-Factory's and LLaVA's mark for an image's place in a text


def image_of(record: Record, value: Any) -> Image:
    """Read one of the row's images."""
    if not record.rules.reads_images:
        raise record.error("the row has an image, which this --data_version does not read. Leave that flag out.")
    try:
        return read_image(value, record.where, record.image_folders)
    except BadImage as error:
        raise record.error(written(error)) from None


def column_images(record: Record) -> tuple[str | None, list[Image]]:
    """The column that holds the row's images, and those images. They stay in `record.fields`, to be read only once."""
    for name in filter(record.fields.__contains__, IMAGES):
        if values := _listed(record, name):
            if len(values) > limits.IMAGES:
                raise record.error(f"{name!r} has more than {limits.IMAGES:,} images. Split or remove that row.")
            images = record.fields[name] = [image_of(record, value) for value in values]
            return name, images
    return None, []


def with_column_images(record: Record, conversation: Conversation) -> Conversation:
    """The column's images go to the image parts, else to the `<image>` tags, else before the first question."""
    name, images = column_images(record)
    if images and not conversation.images:
        conversation = _with_places(record, conversation, len(images))
    places = conversation.images.count(PLACE)
    if not places and set(images) <= set(conversation.images):  # the messages hold the images themselves
        return conversation
    if places != len(images):
        found = f"{name!r} has {len(images)}" if name else "there is no 'image' or 'images' column with any"
        raise record.error(f"the messages have placeholders for {places} images, but {found}. Give one for each.")
    remaining = iter(images)
    return conversation.with_turns(*(_filled(turn, remaining) for turn in conversation.turns))


def with_read_images(record: Record, columns: dict[str, Any]) -> dict[str, Any]:
    """A prompt's columns, with the images themselves where the row has their paths or bytes."""
    name, images = column_images(record)
    if name is None:
        return columns
    value = images if name == "images" or len(images) > 1 else images[0]
    return {key: value if folded(key) in (name, record.mapping.get(name)) else old for key, old in columns.items()}


def _listed(record: Record, name: str) -> list[Any]:
    value = record.fields[name]
    if isinstance(value, str) and value.lstrip().startswith("[") and value.rstrip().endswith("]"):  # a table's cell
        try:
            value = limits.parsed_json(value)
        except (ValueError, RecursionError):
            raise record.error(f"{name!r} holds a list that is not JSON. Write it with json.dumps.") from None
    is_list = isinstance(value, list | tuple) or getattr(value, "ndim", 0) == 1  # a DataFrame holds arrays
    return [item for item in (value if is_list else [value]) if not is_blank(item)]


def _with_places(record: Record, conversation: Conversation, count: int) -> Conversation:
    turns = [turn if turn.role == "assistant" else _tags_as_places(turn) for turn in conversation.turns]
    if not any(turn.images for turn in turns):
        first = next((index for index, turn in enumerate(turns) if turn.role == "user"), None)
        if first is None:
            raise record.error("the row has an image, but no question for it to go with. Add a prompt.")
        turns[first] = turns[first]._replace(content=IMAGE * count + turns[first].content, images=(PLACE,) * count)
    return conversation.with_turns(*turns)


def _tags_as_places(turn: Turn) -> Turn:
    return turn._replace(content=turn.content.replace(TAG, IMAGE), images=(PLACE,) * turn.content.count(TAG))


def _filled(turn: Turn, remaining: Iterator[Image]) -> Turn:
    return turn._replace(images=tuple(next(remaining) if image == PLACE else image for image in turn.images))
