"""Answers with a thumbs-up or thumbs-down, as KTO reads them."""

from coati.data.columns import ANSWER
from coati.data.conversation import Conversation, Texts, common_start
from coati.data.record import Record
from coati.data.shapes import as_pair, as_texts, is_pair

_LABELS = {**dict.fromkeys(("true", "1", "1.0"), True), **dict.fromkeys(("false", "0", "0.0"), False)}


def as_feedback(record: Record) -> list[Texts]:
    """A label is about the whole completion, or in a row of messages about what follows the last question.

    A preference pair gives one answer of each kind.
    """
    if is_pair(record):
        chosen, rejected = as_pair(record)
        shared = common_start(chosen.turns, rejected.turns)
        return [_labelled(record, chosen, shared, True), _labelled(record, rejected, shared, False)]
    given = record.fields.get("label")
    if (desirable := _LABELS.get(str(given).strip().lower())) is None:
        problem = "'label' is missing" if given is None else f"'label' is {given!r:.60}"
        raise record.error(f"{problem}, but must be true or false, or 1 or 0. --columns label=NAME maps another name.")
    answer, *others = as_texts(record).named.values()
    if others:
        raise record.error("the row has one label for several answers. Give each answer a row of its own.")
    has_completion = not record.fields.used.isdisjoint(ANSWER) and "history" not in record.fields.used
    if has_completion and record.rules.prompt_is_context:
        return [_labelled(record, answer, 0, desirable)]  # the prompt's answers are context already
    last_question = max((index for index, turn in enumerate(answer.turns) if turn.role == "user"), default=0)
    return [_labelled(record, answer, last_question, desirable)]


def answer_of(item: Texts) -> Conversation:
    return next(iter(item.named.values()))


def _labelled(record: Record, answer: Conversation, since: int, desirable: bool) -> Texts:
    """The answers before turn `since` are only read."""
    earlier = (turn._replace(is_context=turn.role == "assistant") for turn in answer.turns[:since])
    name = "desirable" if desirable else "undesirable"
    return Texts(record.where, {name: answer.with_turns(*earlier, *answer.turns[since:])})
