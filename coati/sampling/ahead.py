"""With --overlap, the next episode is sampled ahead. A checkpoint holds it, as the weights that wrote it are gone."""

import base64
from collections.abc import Mapping
from dataclasses import asdict, fields, is_dataclass
from typing import Any, NamedTuple

import torch

from coati.batch import Row
from coati.data import Conversation, EncodedPrompt, Prompt, Turn
from coati.distributed.workers import Pending
from coati.errors import CoatiError
from coati.images import Image, ImageToken
from coati.rollout import Reply
from coati.trajectory import ToolCall, Trajectory

_RECORDS = {kind.__name__: kind for kind in (Trajectory, Row, ToolCall, EncodedPrompt, Prompt, Conversation, Turn)}


class Started(NamedTuple):
    """Single replies that a rollout has begun to write. Every rank gets those of the whole draw."""

    replies: Pending[list[Reply]]
    policy_version: int

    def state(self) -> dict[str, Any]:
        return {"ahead": lambda: list(map(asdict, self.replies()))}


class Playing(NamedTuple):
    """Trajectories of several turns that another thread is playing. Every rank gets those of the whole draw."""

    trajectories: Pending[list[Trajectory]]

    def state(self) -> dict[str, Any]:
        return {"played_ahead": self._saved}

    def _saved(self) -> dict[str, Any] | None:
        try:
            trajectories = self.trajectories()
        except CoatiError:  # they were interrupted, or failed; a resumed run plays them anew
            return None
        images: dict[Image, int] = {}
        plain = _plain(trajectories, images)
        return {"trajectories": plain, "images": [base64.b64encode(image.read_bytes()).decode() for image in images]}


def restored(state: Mapping[str, Any], policy_version: int) -> Started | Playing | None:
    """What a checkpoint's `state` holds of the next episode."""
    if replies := [Reply(**reply) for reply in state.get("ahead", ())]:
        return Started(lambda: replies, policy_version)
    if saved := state.get("played_ahead"):
        images = [Image.of(base64.b64decode(text)) for text in saved["images"]]
        return Playing(lambda: _rebuilt(saved["trajectories"], images))
    return None


def _plain(value: Any, images: dict[Image, int]) -> Any:
    """A value as JSON, in which each object has one key that names its type. Images are numbered in `images`."""
    if isinstance(value, ImageToken):
        return {"ImageToken": [int(value), _plain(value.image, images), value.index]}
    if isinstance(value, Image):
        return {"Image": images.setdefault(value, len(images))}
    if isinstance(value, torch.Tensor):
        return {"Tensor": value.tolist()}
    if isinstance(value, Turn) or is_dataclass(value):
        names = value._fields if isinstance(value, Turn) else [field.name for field in fields(value)]
        return {type(value).__name__: {name: _plain(getattr(value, name), images) for name in names}}
    if isinstance(value, Mapping):
        return {"dict": {key: _plain(item, images) for key, item in value.items()}}
    if isinstance(value, tuple):
        return {"tuple": _plain(list(value), images)}
    return [_plain(item, images) for item in value] if isinstance(value, list | range) else value


def _rebuilt(plain: Any, images: list[Image]) -> Any:
    if not isinstance(plain, dict):
        return [_rebuilt(item, images) for item in plain] if isinstance(plain, list) else plain
    [(kind, content)] = plain.items()
    match kind:
        case "ImageToken":
            return ImageToken(*_rebuilt(content, images))
        case "Image":
            return images[content]
        case "Tensor":
            return torch.tensor(content)
        case "tuple":
            return tuple(_rebuilt(content, images))
    items = {name: _rebuilt(item, images) for name, item in content.items()}
    return items if kind == "dict" else _RECORDS[kind](**items)
