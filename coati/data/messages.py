"""One column's value -> a conversation."""

import json
import re
from collections.abc import Mapping, Sequence, Sized
from typing import Any

from coati.data import limits
from coati.data.columns import DIALOGUE, IMAGES, RANKED, is_blank, is_missing
from coati.data.conversation import IMAGE, REASONING_KEYS, Conversation, Turn
from coati.data.parts import IMAGE_PARTS, ONLY_TEXT_AND_IMAGES, OTHER_MEDIA, TEXT_PARTS, image_in, kind_of
from coati.data.record import Doubtful, Record
from coati.data.row_images import PLACE, image_of
from coati.data.store import is_json
from coati.data.tool_rows import calls_of, checked_json
from coati.images import Image

_ROLES = {
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "bing", "bard"), "assistant"),
    **dict.fromkeys(("system", "developer"), "system"),
    "tool": "tool",
}
_WITH_TOOL_ROLES = {
    **_ROLES,
    "function_call": "assistant",
    **dict.fromkeys(("observation", "function", "ipython"), "tool"),
}
_SPEAKER = re.compile(r"(?:^\s*|\r?\n\r?\n)(Human|Assistant): ?")
_MESSAGES = re.compile(r"""\s*\[\s*\{\s*(["'])(role|content|from|value)\1""")
_CALL_KEYS = ("tool_calls", "function_call")
_READ_KEYS = {"role", "from", "content", "value", "weight", *_CALL_KEYS, *REASONING_KEYS}


def conversation_of(record: Record, name: str, role: str, value: Any = None) -> Conversation:
    """A list of messages, a Human/Assistant transcript, or what `role` says. `value` is by default the column's."""
    value = value_of(record, name) if value is None else value
    if isinstance(value, list):
        if len(value) > limits.MESSAGES:
            raise record.error(f"{name!r} has more than {limits.MESSAGES:,} messages. Split or remove that row.")
        return Conversation(tuple(_turn(record, name, message) for message in value), "dialogue")
    if name in DIALOGUE:
        raise record.error(f"{name!r} must be a list of messages, each with a role and content.")
    text = text_of(record, name, value)
    if (opening := _SPEAKER.match(text)) and opening[1] == "Human":
        _, *parts = _SPEAKER.split(text)
        if "Assistant" in parts[::2]:
            messages = [{"role": who, "content": said} for who, said in zip(parts[::2], parts[1::2], strict=True)]
            return Conversation(conversation_of(record, name, role, messages).turns, "transcript")
    return Conversation((Turn(role, text),), "plain")


def value_of(record: Record, name: str) -> Any:
    """A column's text or list. A table's cell may hold a list as JSON."""
    value = record.fields[name]
    if isinstance(value, str):
        found = _MESSAGES.match(value)
        if found and found[1] == "'":
            raise record.error(f"{name!r} holds messages as Python prints them. Write them with json.dumps.")
        if found or (name in (*DIALOGUE, *RANKED) and value.lstrip().startswith("[")):
            return parsed(record, name, value)
        return value
    if isinstance(value, Mapping):
        return [value]
    value = value.tolist() if hasattr(value, "tolist") else value
    return list(value) if isinstance(value, Sequence) and not isinstance(value, bytes) else value


def parsed(record: Record, name: str, cell: str) -> Any:
    try:
        return limits.parsed_json(cell)
    except RecursionError:
        raise record.error(limits.TOO_DEEP) from None
    except ValueError as error:
        raise record.error(f"{name!r} is invalid JSON ({getattr(error, 'msg', error)}). Fix that cell.") from None


def text_of(record: Record, name: str, value: Any) -> str:
    if isinstance(value, Doubtful):
        problem = f"the spreadsheet holds a date, an error or a formula in {name!r} ({value:.40})"
        raise record.error(f"{problem}. Format that cell as Text, and type it again.")
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise record.error(f"{name!r} must hold text, not {type(value).__name__}. Fix or remove that row.")
    try:
        return str(value).encode().decode()
    except UnicodeEncodeError:
        raise record.error(f"{name!r} holds half of a Unicode surrogate pair. Fix or remove that row.") from None


def keys_of(item: Any) -> dict[str, Any]:
    """An object's values that are not null, by lower-case keys."""
    pairs = item.items() if isinstance(item, Mapping) else ()
    return {str(key).strip().lower(): value for key, value in pairs if value is not None}


def refuse_other_media(record: Record, where: str, fields: Mapping[str, Any]) -> None:
    if key := _first_filled(fields, ("video", "videos", "audio", "audios")):
        raise record.error(f"{where} has {key!r}, but {ONLY_TEXT_AND_IMAGES}. Remove it.")


def _first_filled(fields: Mapping[str, Any], keys: Sequence[str]) -> str | None:
    given = (key for key in keys if key in fields and not is_blank(fields[key]))
    return next((key for key in given if not isinstance(fields[key], Sized) or len(fields[key])), None)


def _turn(record: Record, name: str, message: Any) -> Turn:
    fields = keys_of(message)
    speaker, content = fields.get("role") or fields.get("from"), fields.get("content", fields.get("value"))
    if not record.rules.reads_template_inputs:
        if any(isinstance(calls := fields.get(key), str | list | dict) and calls for key in _CALL_KEYS):
            raise record.error(f"a message in {name!r} has tool calls, which this --data_version does not read.")
    elif content is None and not fields.keys().isdisjoint((*_CALL_KEYS, *REASONING_KEYS)):
        content = ""
    if speaker is None or content is None:
        problem = f"each message in {name!r} needs role and content (or from and value)."
        is_column = all(map(str.isdigit, fields))
        raise record.error(problem + ' If this is a whole column, save it by rows (orient="records").' * is_column)
    speaker = text_of(record, "role", speaker).strip().lower()
    role = (_WITH_TOOL_ROLES if record.rules.reads_template_inputs else _ROLES).get(speaker)
    if role is None:
        raise record.error(f"the role {speaker[:40]!r} in {name!r} is unknown. Use system, user, assistant or tool.")
    is_context = role == "assistant" and fields.get("weight") in (0, "0")
    if not record.rules.reads_template_inputs:
        return Turn(role, _text_parts(record, name, content), is_context)
    if speaker == "function_call":  # ShareGPT writes the call as the text
        fields["tool_calls"], content = content, ""
    elif role == "tool" and not _is_content(content):
        content = json.dumps(checked_json(record, f"a tool's result in {name!r}", content), ensure_ascii=False)
    reasoning, content = _without_reasoning(record, name, fields, content)
    text, images = _text_and_images(record, name, content)
    if images and role == "assistant":
        raise record.error(f"an answer in {name!r} has an image, which a model cannot write. Move it to a question.")
    return Turn(role, text, is_context, reasoning, _extra(record, name, fields), images=images)


def _without_reasoning(record: Record, name: str, fields: dict[str, Any], content: Any) -> tuple[str, Any]:
    """The reasoning, which has a key of its own or is a part of the content, and the rest of the content."""
    thoughts = [fields[key] for key in REASONING_KEYS if isinstance(fields.get(key), str) and fields[key]][:1]
    if isinstance(content, list):
        thoughts += [keys_of(part).get("thinking", "") for part in content if keys_of(part).get("type") == "thinking"]
        content = [part for part in content if keys_of(part).get("type") != "thinking"]
    return "".join(_text_parts(record, name, thought) for thought in thoughts), content


def _text_and_images(record: Record, name: str, content: Any) -> tuple[str, tuple[Image, ...]]:
    if not isinstance(content, list):
        return _part(record, name, content), ()
    texts, images = [], []
    for part in content:
        if kind_of(fields := keys_of(part)) in IMAGE_PARTS:
            texts.append(IMAGE)
            is_place = (value := image_in(fields)) is None and kind_of(fields) == "image"
            images.append(PLACE if is_place else image_of(record, value))
        else:
            texts.append(_part(record, name, part))
    return "".join(texts), tuple(images)


def _extra(record: Record, name: str, fields: dict[str, Any]) -> dict[str, Any]:
    """A message's calls, and those of its other keys that a template can read."""
    extra = {key: value for key, value in fields.items() if key not in _READ_KEYS}
    if extra:
        refuse_other_media(record, f"a message in {name!r}", extra)
        if key := _first_filled(extra, IMAGES):
            cure = 'Put each image in its content, as {"type": "image", "image": ...}'
            raise record.error(f"a message in {name!r} has {key!r} beside its content. {cure}.")
        extra = {key: value for key, value in extra.items() if is_json(value) and not is_missing(value)}
        checked_json(record, f"a message in {name!r}", extra)
    for key in _CALL_KEYS:
        if isinstance(given := fields.get(key), Sized) and len(given) and (calls := calls_of(record, name, given)):
            return extra | {"tool_calls": calls}
    return extra


def _is_content(result: Any) -> bool:
    """A tool's result is text or a list of parts, or else data."""
    if isinstance(result, list):
        kinds = [keys_of(part).get("type", "text" * (keys_of(part).keys() == {"text"})) for part in result]
        return bool(kinds) and all(kind in (*TEXT_PARTS, *IMAGE_PARTS, *OTHER_MEDIA) for kind in kinds)
    return not isinstance(result, Mapping | bool)


def _text_parts(record: Record, name: str, content: Any) -> str:
    if not isinstance(content, list):
        return _part(record, name, content)
    return "".join(_part(record, name, part) for part in content)


def _part(record: Record, name: str, part: Any) -> str:
    if isinstance(part, Mapping):
        fields = keys_of(part)
        if (kind := kind_of(fields)) not in TEXT_PARTS or "text" not in fields:
            problem = f"a message in {name!r} has a part that is not text ({kind[:40]!r})"
            why = ", and an image belongs in a list of parts" if kind in IMAGE_PARTS else f": {ONLY_TEXT_AND_IMAGES}"
            raise record.error(f"{problem}{why}. Fix or remove it.")
        part = fields["text"]
    return text_of(record, name, part)
