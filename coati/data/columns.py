"""The column names that coati knows. In each group, the first that a row has wins."""

import re
from collections.abc import Container, Mapping
from functools import lru_cache
from typing import Any

from coati.errors import UserError

DIALOGUE = ("messages", "conversations", "conversation")
QUESTION = ("instruction", "prompt", "question", "query", "input")
CONTEXT = ("input", "context")  # beside an instruction
ANSWER = ("output", "completion", "response", "answer")
RANKED = ("ranked", "ranked_responses", "ranked_outputs", "responses", "answers", "completions")
MERIT = ("ranks", "scores", "rewards", "ranking")  # beside a ranked list
IMAGES = ("images", "image", "image_url")

MAIN = frozenset((*DIALOGUE, *QUESTION, *CONTEXT, *ANSWER, "system", "text", "chosen", "rejected"))
CONTENT = MAIN | {*RANKED, *MERIT, "history"}  # these mark a table's header
KNOWN = CONTENT | {"tools", "functions", "chat_template_kwargs", "label", "ended", *IMAGES}

# A column that --columns names must win, so it hides those that could be taken in its place.
_RIVALS = {
    **dict.fromkeys(QUESTION[:-1], QUESTION[:-1] + DIALOGUE),
    **dict.fromkeys(ANSWER, ANSWER + DIALOGUE),
    **dict.fromkeys((*DIALOGUE, "text"), DIALOGUE + QUESTION),
    **{name: group for group in (CONTEXT, MERIT, IMAGES) for name in group},
    **dict.fromkeys(RANKED, (*RANKED, *ANSWER, "chosen", "rejected")),
}
_ABSENT = object()


@lru_cache(maxsize=1024)
def folded(name: str) -> str:
    """The same for `chosen_text` and ` Chosen Text`."""
    return re.sub(r"[\s_-]+", "_", name.replace("\ufeff", "").strip().lower())


def canonical(name: object) -> str:
    """Other names than the main ones keep their case, because reward functions ask for them by name."""
    text = str(name)
    return folded(text) if folded(text) in MAIN else text.strip()


def parse_mapping(text: str | None) -> dict[str, str]:
    """`--columns`, as coati's name -> the data's."""
    mapping: dict[str, str] = {}
    for entry in filter(str.strip, (text or "").split(",")):
        ours, _, theirs = map(folded, entry.partition("="))
        if ours not in KNOWN or not theirs:
            cure = f"Did you mean {theirs}={ours}?" if theirs in KNOWN else f"coati's are: {', '.join(sorted(KNOWN))}."
            raise UserError(f"--columns has {entry!r}, but each entry must be COATI_NAME=YOUR_NAME. {cure}")
        if mapping.setdefault(ours, theirs) != theirs:
            raise UserError(f"--columns names {ours} twice. Keep one.")
    return mapping


class Fields(dict[str, Any]):
    """Remembers which values were looked at, so that the log can name the other columns."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        super().__init__(values)
        self.used: set[str] = set()

    def __getitem__(self, name: str) -> Any:
        self.used.add(name)
        return super().__getitem__(name)

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401


def known_fields(columns: Mapping[str, Any], mapping: Mapping[str, str], known: Container[str]) -> Fields:
    """The row's `known` columns under coati's names, without the null or NaN that tables fill a gap with."""
    fields = {folded(name): value for name, value in columns.items()}
    if mapping and (mapped := mapped_values(columns, mapping)):
        hidden = {column_at(theirs, fields) for theirs in mapping.values()}
        hidden.update(rival for name in mapped for rival in _RIVALS.get(name, ()))
        fields = {name: value for name, value in fields.items() if name not in hidden} | mapped
    return Fields({name: value for name, value in fields.items() if name in known and not is_missing(value)})


def mapped_values(columns: Mapping[str, Any], mapping: Mapping[str, str]) -> dict[str, Any]:
    """What --columns finds in a row, by coati's names."""
    found = {ours: _reach(columns, theirs) for ours, theirs in mapping.items()}
    return {ours: value for ours, value in found.items() if value is not _ABSENT}


def mapped_columns(mapping: Mapping[str, str]) -> set[str]:
    """The names that the columns of --columns may have: `a.b` is a column, or lies in the column `a`."""
    return {name for theirs in mapping.values() for name in (theirs, theirs.partition(".")[0])}


def column_at(path: str, names: Container[str]) -> str:
    """The one of a row's folded `names` in which `path` starts."""
    return path if path in names else path.partition(".")[0]


def _reach(value: Any, path: str) -> Any:
    """`a.b` is the key `a.b`, or else `b` inside `a`. A list's keys are 0, 1 and so on."""
    value = value.tolist() if hasattr(value, "tolist") else value
    items = value.items() if isinstance(value, Mapping) else enumerate(value) if isinstance(value, list | tuple) else ()
    inside = {folded(str(key)): item for key, item in items}
    if path in inside:
        return inside[path]
    first, _, rest = path.partition(".")
    return _reach(inside[first], rest) if first in inside else _ABSENT


def is_missing(value: object) -> bool:
    return value is None or (isinstance(value, float) and value != value)


def is_blank(value: object) -> bool:
    return is_missing(value) or (isinstance(value, str) and not value.strip())
