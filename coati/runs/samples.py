"""The lines of samples.jsonl: which are kept, how any value becomes JSON, and how they read as text."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence, Set
from itertools import chain, zip_longest
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from coati.data import Turn
from coati.images.image import thumbnail

if TYPE_CHECKING:  # the report reads these lines without torch
    from coati.trajectory import Trajectory

T = TypeVar("T")
Rows = Sequence[Mapping[str, Any]]

IMAGE_KEYS = ("images", "later_images")
MOST_DEPTH = 32
CUT = "…"  # stands for the rest of a value that is too long


def chosen_samples(samples: Rows, limit: int | Literal["all"], first_task: int = 0) -> Rows:
    """At most `limit` samples, in their order. Every task gets one, and then the tasks take turns with whole groups.

    The turns begin with task number `first_task`, which matters where there are more tasks than lines.
    """
    if limit == "all" or len(samples) <= limit:
        return samples
    by_task: dict[Any, dict[Any, list[int]]] = defaultdict(lambda: defaultdict(list))
    for place, sample in enumerate(samples):
        by_task[sample.get("task")][sample.get("group", place)].append(place)
    tasks = [list(groups.values()) for groups in by_task.values()]
    first_task = first_task % len(tasks) if limit < len(tasks) else 0
    tasks = tasks[first_task:] + tasks[:first_task]
    first_groups = [groups[0] for groups in tasks]
    if len(first_groups[0]) + len(tasks) - 1 > limit:  # no whole group fits, so the tasks share alike
        places = _in_turns(first_groups)
    else:
        places = [*(group[0] for group in first_groups), *chain.from_iterable(_in_turns(tasks))]
    return [samples[place] for place in sorted(list(dict.fromkeys(places))[:limit])]


def _in_turns(lists: Iterable[Sequence[T]]) -> list[T]:
    return [item for turn in zip_longest(*lists) for item in turn if item is not None]


def strict_json(value: Any, room: float = math.inf) -> Any:
    """A copy of any value in the types of strict JSON, cut after about `room` characters.

    It is the same in every process, so that a resumed run logs what an unbroken one would.
    """

    def convert(value: Any, parents: tuple[int, ...]) -> Any:
        nonlocal room
        room -= 1
        value = _built_in(value, room)
        if isinstance(value, str):
            text = value if len(value) <= room else value[: max(0, int(room))] + CUT
            room -= len(text)
            return text
        if not isinstance(value, Mapping | list | tuple):
            room -= len(str(value))
            return value
        if id(value) in parents or len(parents) >= MOST_DEPTH:
            return CUT
        parents, is_mapping = (*parents, id(value)), isinstance(value, Mapping)
        pairs = []
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            if room <= 0:
                pairs.append((CUT, CUT))
                break
            pairs.append((str(convert(key, parents)) if is_mapping else "", convert(item, parents)))
        return dict(pairs) if is_mapping else [item for _, item in pairs]

    return convert(value, ())


def logged_images(trajectory: "Trajectory") -> dict[str, Any]:
    """What a line has for the images of its prompt, and for those that tools or an environment gave later."""
    later = [image for message in trajectory.messages for image in Turn.of(message).images]
    named = zip(IMAGE_KEYS, (trajectory.source.seen.images, later), strict=True)
    return {key: [{"thumbnail": thumbnail(image)} for image in images] for key, images in named if images}


def _built_in(value: Any, room: float) -> Any:
    """The nearest text, number, mapping or list. The items of the last two may still be anything."""
    try:
        if hasattr(value, "tolist") and hasattr(value, "shape"):  # an array or a tensor
            if math.prod(value.shape) > max(room, 1):
                return f"<{type(value).__name__} of shape {tuple(value.shape)}>"
            value = value.tolist()
        if isinstance(value, float):
            return value if math.isfinite(value) else None
        if isinstance(value, int) and value.bit_length() > 1000:  # other programs would read it as infinite
            return str(value)
        if isinstance(value, str | int | Mapping | list | tuple | None):
            return value
        if isinstance(value, bytes | bytearray):
            return f"<{len(value)} bytes>"
        if isinstance(value, Set):
            return sorted(value, key=str)
        return re.sub(r" at 0x[0-9a-fA-F]+", "", str(value))
    except Exception:  # the user's object may fail in any way
        return f"<{type(value).__name__}>"


def readable(sample: Mapping[str, Any]) -> dict[str, Any]:
    """A logged line for people: its `prompt`, its `reply` with all turns, and the rest as `notes`, all as text."""
    hidden = _SHOWN_ELSEWHERE | thumbnails_in(sample).keys()
    notes = {name: value for name, value in sample.items() if name not in hidden and value not in (None, {})}
    if isinstance(parts := notes.get("reward_parts"), dict):
        notes["reward_parts"] = ", ".join(f"{name} {_rounded(part)}" for name, part in parts.items())
    reply = _transcript(sample.get("messages") or sample.get("completion"))
    broke = f"\n(its environment broke: {sample['fault']})" if sample.get("fault") else ""
    return {
        "prompt": _transcript(sample.get("prompt")),
        "reply": reply + broke,
        "notes": {name: _text(value) for name, value in notes.items()},
    }


def thumbnails_in(sample: Mapping[str, Any]) -> dict[str, list[str]]:
    """A logged line's small images, by their keys. Only `data:` URLs count, so that a page fetches nothing."""
    found = defaultdict(list)
    for key in IMAGE_KEYS:
        for image in sample[key] if isinstance(sample.get(key), list) else ():
            if isinstance(image, dict) and _THUMBNAIL.fullmatch(str(image.get("thumbnail"))):
                found[key].append(image["thumbnail"])
    return dict(found)


_THUMBNAIL = re.compile(r"data:image/jpeg;base64,[A-Za-z0-9+/=]+")
_SHOWN_ELSEWHERE = {"step", "task", "group", "prompt", "completion", "messages", "reward", "advantage", "fault"}


def _rounded(value: Any) -> str:
    return f"{value:.4g}" if isinstance(value, float) else _text(value)


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _transcript(value: Any) -> str:
    if isinstance(value, list) and all(isinstance(turn, dict) and "content" in turn for turn in value):
        return "\n".join(map(_turn, value))
    return str(value)


def _turn(message: dict[str, Any]) -> str:
    thought = f"(thinks: {message['reasoning_content']})" if message.get("reasoning_content") else ""
    calls = message["tool_calls"] if isinstance(message.get("tool_calls"), list) else []
    called = [call.get("function", call) if isinstance(call, dict) else call for call in calls]
    parts = [thought, *_pieces(message["content"]), *(f"(calls {_text(call)})" for call in called)]
    return f"{message.get('role')}: {' '.join(str(part) for part in parts if part)}"


def _pieces(content: Any) -> list[Any]:
    """The texts of a message's parts. An image is logged as a text such as `<image 640x480>`."""
    if isinstance(content, list) and all(isinstance(part, dict) for part in content):
        return [part.get("text") or part.get("image") or part for part in content]
    return [content]
