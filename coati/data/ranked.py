"""Rows with several answers, in order or with ranks or scores."""

import math
from itertools import compress
from typing import Any, TypeVar

from coati.data import limits
from coati.data.columns import ANSWER, MERIT, RANKED
from coati.data.conversation import Conversation
from coati.data.messages import conversation_of, keys_of, parsed, value_of
from coati.data.record import Record

T = TypeVar("T")

_TEXT_KEYS = (*ANSWER, "text", "content")
_MERIT_KEYS = ("rank", "score", "overall_score", "reward")


def ranked_answers(record: Record, name: str) -> list[tuple[Conversation, float]]:
    """Each answer in the row's order, with a merit that is higher for a better one."""
    items = value_of(record, name)
    if not isinstance(items, list) or not 0 < len(items) <= limits.RANKED_ANSWERS:
        raise record.error(f"{name!r} must be a list of up to {limits.RANKED_ANSWERS} answers. Fix or remove that row.")
    answers = [conversation_of(record, name, "assistant", _answer(record, name, item)) for item in items]
    return list(zip(answers, _merits(record, name, items), strict=True))


def ended_only(record: Record, answers: list[T]) -> list[T]:
    """Those of a ranked row's answers that were not cut off. Trained, these would teach the model to stop midway."""
    ended = _ended(record)
    if not isinstance(ended, list):
        return answers
    if len(ended) != len(answers):
        raise record.error("'ended' must give true or false for each answer. Fix or remove that row.")
    return list(compress(answers, ended))


def is_cut_off(record: Record) -> bool:
    """Whether the row's `ended` says that its completion, or each of its ranked answers, was cut off."""
    ended = _ended(record) if record.first("completion", *RANKED) else None
    return ended is False or (isinstance(ended, list) and not any(ended))


def _ended(record: Record) -> bool | list[bool] | None:
    """None where there is no such column, or where it holds something else than true and false."""
    if not record.rules.skips_cut_off_answers or not record.first("ended"):
        return None
    given = value_of(record, "ended")
    given = parsed(record, "ended", given.lower()) if isinstance(given, str) and given.startswith("[") else given
    words = [str(item).strip().lower() for item in (given if isinstance(given, list) else [given])]
    if not words or not {"true", "false"}.issuperset(words):
        return None
    return [word == "true" for word in words] if isinstance(given, list) else words == ["true"]


def best_score(record: Record) -> float | None:
    """Of a row that has been recognised. None unless its answer came from a list with scores: ranks are none."""
    name = record.first(*RANKED)
    if name is None or name not in record.fields.used:
        return None
    items = value_of(record, name)
    key = _merit_key(record, items)
    return None if key is None or key.startswith("rank") else max(ended_only(record, _merits(record, name, items)))


def _answer(record: Record, name: str, item: Any) -> Any:
    fields = keys_of(item)
    if fields.keys() & {"role", "from"}:
        return [item]
    answer = next((fields[key] for key in _TEXT_KEYS if key in fields), None) if fields else item
    if answer is None:
        raise record.error(f"an answer in {name!r} has no text. Give it as a string, or under the key 'response'.")
    return answer


def _merit_key(record: Record, items: list[Any]) -> str | None:
    """A column, or else a key in the answers."""
    inside = (key for key in _MERIT_KEYS if any(key in keys_of(item) for item in items))
    return record.first(*MERIT) or next(inside, None)


def _merits(record: Record, name: str, items: list[Any]) -> list[float]:
    key = _merit_key(record, items)
    if key is None:
        if not name.startswith("ranked"):
            record.notes[f"{name!r} has no ranks or scores, so its first answer counts as the best"] += 1
        return [-place for place in range(len(items))]
    if key == "ranking":
        cure = "If it holds each answer's rank, pass --columns ranks=ranking; if not, sort the answers best first"
        raise record.error(f"'ranking' may hold ranks, or the answers' indices in order. {cure}.")
    if key in MERIT:
        values = value_of(record, key)
        values = parsed(record, key, values) if isinstance(values, str) else values
    else:
        values = [keys_of(item).get(key) for item in items]
    try:
        merits = [float(value) * (-1 if key.startswith("rank") else 1) for value in values]
    except (TypeError, ValueError, OverflowError):
        merits = []
    if len(merits) != len(items) or not all(map(math.isfinite, merits)):
        raise record.error(f"{key!r} must give a number for each answer in {name!r}. Fix or remove that row.")
    return merits
