"""Rows as other tools and public data sets lay them out -> rows with coati's columns, before they are recognised."""

import math
import re
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, Literal

from coati.data import limits
from coati.data.columns import MERIT, RANKED, is_blank
from coati.data.record import Record

Task = Literal["answers", "pairs", "prompts", "texts"]
Messages = list[dict[str, Any]]

_TREE_MESSAGE = ("message_tree_id", "message_id", "parent_id", "role", "text")
_STEERLM_TURN = re.compile(r"\n?<extra_id_1>(User|Assistant)\n")
# The prompt, two answers, and a number that is above 0 if the second is better: HelpSteer2 and HelpSteer3.
_COMPARISONS = (
    ("prompt", "response_1", "response_2", "preference_strength"),
    ("context", "response1", "response2", "overall_preference"),
)
# A row without any of these columns is of no other layout, which saves time on most data.
_MARKS = {"message_tree_id", "helpfulness", "instances", "human_ref_A", "preference_strength", "overall_preference"}
_MARKS |= {"scores", "reward_model", "input", "preferred_output"}


def group_of(record: Record, task: Task) -> Hashable | None:
    """Neighbours with the same group make one row. None for a row that stands alone."""
    if task != "texts" and not record.mapping and record.has(*_TREE_MESSAGE):
        return "tree", str(record.columns["message_tree_id"])
    if task == "pairs" and _is_rated(record):
        return "rated", str(record.columns["prompt"])
    return None


def converted(group: Sequence[Record], task: Task) -> list[Record]:
    """Any number of rows. A row of no other layout stays as it is."""
    record = group[0]
    row = record.columns
    if _MARKS.isdisjoint(row):
        return [record]
    if _is_rated(record):
        return [_rated(group, task)]
    if group_of(record, task):
        return list(_exchanges(record, _tree_of(group), [], _TREE_MESSAGE))
    if record.has("message_tree_id") and isinstance(row.get("prompt"), Mapping) and not record.mapping:
        return list(_exchanges(record, row["prompt"], [], ("prompt",)))
    if record.has("instruction", "instances") and not record.first("output"):
        return _instances(record)
    if record.has("history", "human_ref_A", "human_ref_B", "labels"):
        return [_reddit_pair(record)]
    for names in _COMPARISONS:
        if record.has(*names):
            return [_comparison(record, *names)]
    if task != "texts" and (scored := _without_unscored(record)) is not None:
        return scored
    return [_with_ground_truth(_openai(record)) if task == "prompts" else _openai(record)]


def _with_ground_truth(record: Record) -> Record:
    """verl's gold answer."""
    rule = record.columns.get("reward_model")
    if isinstance(rule, Mapping) and "ground_truth" in rule and not record.first("answer"):
        return record.rewritten((), answer=rule["ground_truth"])
    return record


def _openai(record: Record) -> Record:
    request = record.columns.get("input")
    if isinstance(request, Mapping) and "messages" in request:
        tools = {"tools": request["tools"]} if request.get("tools") else {}
        record = record.rewritten(["input"], prompt=request["messages"], **tools)
    if record.has(*(sides := ("preferred_output", "non_preferred_output"))):
        record = record.rewritten(sides, chosen=record.columns[sides[0]], rejected=record.columns[sides[1]])
    return record


def _instances(record: Record) -> list[Record]:
    """Self-instruct. The `datasets` library turns its list of objects into an object of lists."""
    items = record.columns["instances"]
    if isinstance(items, Mapping) and all(map(_is_list, items.values())) and len(set(map(len, items.values()))) == 1:
        items = [dict(zip(items, values, strict=True)) for values in zip(*items.values(), strict=True)]
    if not _is_list(items) or not len(items) or not all(isinstance(item, Mapping) for item in items):
        return [record]
    return [record.rewritten(["instances"], input=item.get("input"), output=item.get("output")) for item in items]


def _reddit_pair(record: Record) -> Record:
    """SHP: `labels` is 1 if A is preferred."""
    names = ["human_ref_A", "human_ref_B"] if _number(record, "labels") else ["human_ref_B", "human_ref_A"]
    chosen, rejected = (record.columns[name] for name in names)
    prompt = record.columns["history"]
    return record.rewritten(["history", "labels", *names], prompt=prompt, chosen=chosen, rejected=rejected)


def _comparison(record: Record, *names: str) -> Record:
    prompt, *answers = (record.columns[name] for name in names[:3])
    lead = _number(record, names[3])
    return record.rewritten(names, prompt=_steerlm_turns(prompt), responses=answers, ranks=[lead, 0])


def _is_rated(record: Record) -> bool:
    """HelpSteer: a row for each answer, and those to one prompt are neighbours."""
    if not record.has("prompt", "response", "helpfulness") or record.first("chosen", "output", "completion", *RANKED):
        return False
    return _as_number(record.columns["helpfulness"]) is not None


def _rated(group: Sequence[Record], task: Task) -> Record:
    record = group[0].rewritten((), prompt=_steerlm_turns(group[0].columns["prompt"]))
    if task in ("prompts", "texts"):
        return record
    answers, scores = ([row.columns[name] for row in group] for name in ("response", "helpfulness"))
    return record.rewritten(["response", "helpfulness"], responses=answers, scores=scores)


def _steerlm_turns(prompt: Any) -> Any:
    """HelpSteer2 writes earlier turns into the prompt, in the markup of NVIDIA's models."""
    if not isinstance(prompt, str) or not _STEERLM_TURN.search(prompt):
        return prompt
    parts = ["User", *_STEERLM_TURN.split(prompt)]
    return [_context(role.lower(), text) for role, text in zip(parts[::2], parts[1::2], strict=True)]


def _without_unscored(record: Record) -> list[Record] | None:
    """A reward may decline to judge an answer, whose score is then null. None if the row has no such answer."""
    name = record.first(*RANKED)
    if not name or record.first(*MERIT) != "scores" or record.mapping:
        return None
    answers, scores = record.columns.get(name), record.columns.get("scores")
    if not (isinstance(answers, list) and isinstance(scores, list) and len(answers) == len(scores)):
        return None
    kept = [index for index, score in enumerate(scores) if score is not None]
    if len(kept) == len(scores):
        return None
    record.notes[f"{'some' if kept else 'all'} answers have a null score, so they are left out"] += 1
    lists = {name: answers, "scores": scores}
    if isinstance(ended := record.columns.get("ended"), list) and len(ended) == len(scores):
        lists["ended"] = ended
    columns = {key: [values[index] for index in kept] for key, values in lists.items()}
    return [record.rewritten((), **columns)] if kept else []


def _tree_of(group: Sequence[Record]) -> dict[str, Any] | None:
    """Open-Assistant's table of messages, as its tree."""
    record = group[0]
    if len(group) > limits.MESSAGES:
        raise record.error(f"the tree has more than {limits.MESSAGES:,} messages. Split or remove it.")
    replies: dict[str | None, list[dict[str, Any]]] = defaultdict(list)
    for message in (dict(row.columns) for row in group):
        replies[None if is_blank(message["parent_id"]) else str(message["parent_id"])].append(message)
    placed = replies.pop(None, [])[:1]
    for message in placed:  # which grows
        message["replies"] = replies.pop(str(message["message_id"]), [])
        placed += message["replies"]
    if len(placed) < len(group):
        record.notes["messages are left out, as their parent is not beside them (sort by message_tree_id)"] += 1
    return placed[0] if placed else None


def _exchanges(record: Record, message: Any, before: Messages, used: Sequence[str]) -> Iterator[Record]:
    """Open-Assistant: a ranked row for each question at or below `message` that has answers. Rank 0 is the best."""
    if message is None:
        return
    if len(before) > limits.NESTING:
        raise record.error(limits.TOO_DEEP)
    turns, replies = [*before, _context(message.get("role"), message.get("text"))], _replies(record, message)
    if message.get("role") == "prompter" and replies:
        ranked = [reply for reply in replies if not is_blank(reply.get("rank"))]
        if 0 < len(ranked) < len(replies):
            record.notes["answers without a rank are left out beside ranked ones"] += 1
        texts = [reply.get("text") for reply in ranked or replies]
        ranks = [reply["rank"] for reply in ranked] or [0] * len(replies)
        yield record.rewritten([*used, "rank"], prompt=turns, responses=texts, ranks=ranks)
    elif not before and not replies:
        record.notes["the tree has no answer, so it is dropped"] += 1
    for reply in replies:
        yield from _exchanges(record, reply, turns, used)


def _replies(record: Record, message: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    replies = [] if message.get("replies") is None else message["replies"]
    if not _is_list(replies) or not all(isinstance(reply, Mapping) for reply in replies):
        raise record.error("'replies' must be a list of messages. Fix or remove that row.")
    kept = [reply for reply in replies if not _is_withdrawn(reply)]
    if len(kept) < len(replies):
        record.notes["messages that were deleted or failed their review are left out, with their replies"] += 1
    return kept


def _is_withdrawn(message: Mapping[str, Any]) -> bool:
    return str(message.get("deleted")).lower() == "true" or str(message.get("review_result")).lower() == "false"


def _context(role: Any, text: Any) -> dict[str, Any]:
    """An earlier answer may be a poor one, so it is read but not trained."""
    return {"role": role, "content": text, "weight": 0}


def _number(record: Record, name: str) -> float:
    number = _as_number(record.columns[name])
    if number is None:
        raise record.error(f"{name!r} must hold a number. Fix or remove that row.")
    return number


def _as_number(value: Any) -> float | None:
    try:
        return float(value) if math.isfinite(float(value)) else None
    except (TypeError, ValueError, OverflowError):
        return None


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple) or getattr(value, "ndim", 0) == 1  # a DataFrame holds arrays
