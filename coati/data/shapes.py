"""Recognise a record's columns as an answer to learn, a preference pair or a prompt."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from coati.data.columns import ANSWER, CONTEXT, DIALOGUE, QUESTION
from coati.data.conversation import Conversation, Pair, Prompt, Turn
from coati.data.readers import Record
from coati.errors import UserError

_ROLES = {"human": "user", "user": "user", "gpt": "assistant", "assistant": "assistant", "bot": "assistant"}
_ROLES |= {"model": "assistant", "chatgpt": "assistant", "system": "system", "tool": "tool"}
_SPEAKER = re.compile(r"(?:^\s*|\r?\n\r?\n)(Human|Assistant): ?")


def as_answer(record: Record) -> Conversation:
    if name := _first(record, DIALOGUE):
        return _with_system(record, _read(record, name, "assistant"))
    question = _question(record)
    if question and (name := _first(record, (*ANSWER, "chosen"))):
        return _joined(question, _read(record, name, "assistant"))
    if name := _first(record, ("text", "chosen")):
        return _read(record, name, "assistant")
    raise _missing(record, "prompt and completion, instruction and output, question and answer, messages, or text")


def is_pair(record: Record) -> bool:
    return "chosen" in record.columns or "rejected" in record.columns


def as_pair(record: Record) -> Pair:
    if not (_first(record, ["chosen"]) and _first(record, ["rejected"])):
        raise _missing(record, "chosen and rejected, with or without prompt")
    question = _question(record)
    if question is None and (name := _first(record, DIALOGUE)):
        question = _unanswered(_with_system(record, _read(record, name, "user")))
    sides = [_read(record, name, "assistant") for name in ("chosen", "rejected")]
    return Pair(*(_joined(question, side) if question else side for side in sides))


def as_prompt(record: Record) -> Prompt:
    name = _first(record, (*QUESTION, *DIALOGUE, "text", "chosen"))
    if name is None:
        raise _missing(record, "prompt, instruction, question, messages or text")
    conversation = _unanswered(_question(record) or _with_system(record, _read(record, name, "user")))
    original: str | list[dict[str, str]] = conversation.messages
    if isinstance(_value(record, name), str) and conversation.turns:
        whole_transcript = conversation.style == "transcript" and name in QUESTION
        original = record.columns[name] if whole_transcript else conversation.turns[-1].content
    return Prompt(conversation, original, {key: value for key, value in record.columns.items() if key != "prompt"})


def _question(record: Record) -> Conversation | None:
    name = _first(record, QUESTION)
    if name is None:
        return None
    question = _read(record, name, "user")
    if name != "prompt" and question.style == "plain":
        parts = [question.turns[0].content]
        if name != "input" and (context := _first(record, CONTEXT)):
            parts.append(_text(record, context, record.columns[context]))
        question = Conversation((Turn("user", "\n\n".join(part for part in parts if part.strip())),), "dialogue")
    return _with_system(record, question)


def _with_system(record: Record, conversation: Conversation) -> Conversation:
    system = record.columns.get("system")
    if not isinstance(system, str) or not system.strip() or any(turn.role == "system" for turn in conversation.turns):
        return conversation
    return Conversation((Turn("system", system), *conversation.turns), "dialogue")


def _joined(question: Conversation, answer: Conversation) -> Conversation:
    if any(turn.role == "user" for turn in answer.turns[:2]):  # the answer repeats its prompt
        return answer
    if question.style == "transcript":
        question = _unanswered(question)
        answer = answer.with_turns(*(Turn(role, content.removeprefix(" ")) for role, content in answer.turns))
    return Conversation(question.turns + answer.turns, answer.style if question.style == "plain" else question.style)


def _unanswered(conversation: Conversation) -> Conversation:
    turns = list(conversation.turns)
    while turns and turns[-1].role == "assistant":
        turns.pop()
    return conversation.with_turns(*turns)


def _read(record: Record, name: str, role: str) -> Conversation:
    """A column holds a list of messages, a Human/Assistant transcript, or what `role` says."""
    value = _value(record, name)
    if isinstance(value, list):
        return Conversation(tuple(_turn(record, name, message) for message in value), "dialogue")
    if name in DIALOGUE:
        raise record.error(f"{name!r} must be a list of messages, each with a role and content.")
    text = _text(record, name, value)
    before, *parts = _SPEAKER.split(text)
    if not before and parts[:1] == ["Human"] and "Assistant" in parts[::2]:
        turns = (Turn(_ROLES[speaker.lower()], said) for speaker, said in zip(parts[::2], parts[1::2], strict=True))
        return Conversation(tuple(turns), "transcript")
    return Conversation((Turn(role, text),), "plain")


def _value(record: Record, name: str) -> Any:
    value = record.columns[name]
    if isinstance(value, str) and re.match(r'\s*\[\s*\{\s*"(role|content|from|value)"', value):
        try:
            return json.loads(value)  # messages in a spreadsheet cell
        except json.JSONDecodeError as error:
            raise record.error(f"the messages in {name!r} are invalid JSON ({error.msg}). Fix that cell.") from None
    if isinstance(value, Mapping):
        return [value]
    return value if isinstance(value, str | list) or not isinstance(value, Sequence) else list(value)


def _turn(record: Record, name: str, message: Any) -> Turn:
    fields = {str(key).strip().lower(): value for key, value in message.items()} if isinstance(message, Mapping) else {}
    speaker, content = fields.get("role") or fields.get("from"), fields.get("content", fields.get("value"))
    if speaker is None or content is None:
        raise record.error(f"each message in {name!r} needs role and content (or from and value).")
    role = _ROLES.get(str(speaker).strip().lower())
    if role is None:
        raise record.error(f"the role {speaker!r} in {name!r} is unknown. Use system, user, assistant or tool.")
    return Turn(role, _text(record, name, content))


def _text(record: Record, name: str, value: Any) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise record.error(f"{name!r} must hold text, not {type(value).__name__}. Fix or remove that row.")
    try:
        return str(value).encode().decode()
    except UnicodeEncodeError:
        raise record.error(f"{name!r} holds half of a Unicode surrogate pair. Fix or remove that row.") from None


def _first(record: Record, names: Sequence[str]) -> str | None:
    """Tables fill a column that a row lacks with null or NaN."""
    values = ((name, record.columns.get(name)) for name in names)
    return next((name for name, v in values if v is not None and not (isinstance(v, float) and math.isnan(v))), None)


def _missing(record: Record, wanted: str) -> UserError:
    found = ", ".join(name for name in record.columns if _first(record, [name])) or "none"
    return record.error(f"a column is missing or null. A row needs {wanted}; this one has: {found}.")
