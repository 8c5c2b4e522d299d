"""Recognise a record's columns as an answer to learn, preference pairs, a prompt, or texts to score."""

import re
from itertools import combinations

from coati.data import limits
from coati.data.columns import ANSWER, CONTEXT, DIALOGUE, QUESTION, RANKED, is_missing
from coati.data.conversation import Conversation, Pair, Prompt, Texts, Turn, common_start
from coati.data.messages import conversation_of, text_of, value_of
from coati.data.ranked import ranked_answers
from coati.data.record import BadRow, Record


def as_answer(record: Record) -> Conversation:
    if _is_ranked(record) and not record.first(*ANSWER, *DIALOGUE, "text"):
        return max(_ranked(record), key=lambda answer: answer[1])[0]
    if (name := record.first(*DIALOGUE)) and not _is_only_asked(record, name):
        return _with_system(record, conversation_of(record, name, "assistant"))
    question = _question(record) or _history(record)
    if question and (name := record.first(*ANSWER)):
        return _joined(question, conversation_of(record, name, "assistant"))
    if question and record.first("chosen") and record.first("rejected"):
        return as_pair(record).chosen
    if question and record.first("chosen"):
        return _joined(question, conversation_of(record, "chosen", "assistant"))
    if name := record.first("text", "chosen"):
        return conversation_of(record, name, "assistant")
    raise _missing(record, "prompt and completion, instruction and output, question and answer, messages, or text")


def is_pair(record: Record) -> bool:
    return not {"chosen", "rejected"}.isdisjoint((*record.columns, *record.fields))


def as_pair(record: Record) -> Pair:
    if not (record.first("chosen") and record.first("rejected")):
        raise _missing(record, "chosen and rejected or a ranked list, with or without prompt")
    return Pair(*_answered(record, [conversation_of(record, name, "assistant") for name in ("chosen", "rejected")]))


def as_pairs(record: Record) -> list[Pair]:
    """A ranked list gives every two answers that are not tied."""
    if not _is_ranked(record):
        return [as_pair(record)]
    best_first = sorted(_ranked(record), key=lambda answer: -answer[1])
    pairs = [Pair(good, bad) for (good, high), (bad, low) in combinations(best_first, 2) if high > low]
    if not pairs:
        record.notes["no answer is ranked above another, so they are dropped"] += 1
    return pairs


def as_prompt(record: Record) -> Prompt:
    name = record.first(*QUESTION, *DIALOGUE, "text", "chosen")
    if name is None:
        raise _missing(record, "prompt, instruction, question, messages or text")
    conversation = _question(record) or _with_system(record, conversation_of(record, name, "user"))
    if name == "chosen" and conversation.style == "plain" and record.first("rejected"):
        good, bad = (text_of(record, side, record.fields[side]) for side in ("chosen", "rejected"))
        shared = good[: common_start(good, bad)]
        conversation = conversation.with_turns(Turn("user", re.sub(r"^\S*\s*", "", shared[::-1])[::-1]))  # whole words
    conversation = _unanswered(conversation)
    original: str | list[dict[str, str]] = conversation.messages
    if isinstance(value := value_of(record, name), str) and conversation.turns:
        whole_transcript = conversation.style == "transcript" and name in QUESTION
        original = value if whole_transcript else conversation.turns[-1].content
    columns = {**record.columns, **{ours: record.fields[ours] for ours in record.mapping if ours in record.fields}}
    return Prompt(conversation, original, {key: value for key, value in columns.items() if key != "prompt"})


def as_texts(record: Record) -> Texts:
    if is_pair(record):
        return Texts(record.where, dict(zip(("chosen_score", "rejected_score"), as_pair(record), strict=True)))
    if _is_ranked(record) and not record.first(*ANSWER, "text"):
        return Texts(record.where, {f"score_{i}": text for i, (text, _) in enumerate(_ranked(record), 1)})
    return Texts(record.where, {"score": as_answer(record)})


def _is_ranked(record: Record) -> bool:
    return bool(record.first(*RANKED)) and not record.first("chosen", "rejected")


def _is_only_asked(record: Record, name: str) -> bool:
    """The messages end with a question, and another column has the answer."""
    if not record.first(*ANSWER, "chosen") or record.first(*QUESTION):
        return False
    return [turn.role for turn in conversation_of(record, name, "user").turns[-1:]] == ["user"]


def _ranked(record: Record) -> list[tuple[Conversation, float]]:
    answers, merits = zip(*ranked_answers(record, record.first(*RANKED) or ""), strict=True)
    return list(zip(_answered(record, list(answers)), merits, strict=True))


def _answered(record: Record, answers: list[Conversation]) -> list[Conversation]:
    """Each answer with the row's prompt before it, once."""
    question = _question(record) or _history(record)
    if question is None:
        return [answer if answer.is_bare_text else _with_system(record, answer) for answer in answers]
    asked = question.turns[-1].content if question.turns and len(answers) > 1 else ""
    if asked.strip() and all(answer.is_bare_text and answer.turns[0].content.startswith(asked) for answer in answers):
        record.notes["all answers begin with the prompt, which is therefore taken off them"] += 1
        answers = [answer.with_turns(Turn("assistant", answer.turns[0].content[len(asked) :])) for answer in answers]
    return [_joined(question, answer) for answer in answers]


def _question(record: Record) -> Conversation | None:
    name = record.first(*QUESTION)
    if name is None:
        return None
    question = conversation_of(record, name, "user")
    if name != "prompt" and question.style == "plain":
        parts = [question.turns[0].content]
        if name != "input" and (context := record.first(*CONTEXT)):
            parts.append(text_of(record, context, record.fields[context]))
        asked = Turn("user", "\n\n".join(part for part in parts if part.strip()))
        question = Conversation((*_earlier_exchanges(record), asked), "dialogue")
    if not any(turn.content.strip() for turn in question.turns):
        record.notes[f"{name!r} is empty"] += 1
    return _with_system(record, question)


def _earlier_exchanges(record: Record) -> list[Turn]:
    """Alpaca's `history`: [[question, answer], ...]."""
    history = value_of(record, "history") if record.first("history") else None
    if not isinstance(history, list) or not all(isinstance(item, list | tuple) and len(item) == 2 for item in history):
        return []
    if 2 * len(history) > limits.MESSAGES:
        raise record.error(f"'history' has more than {limits.MESSAGES:,} messages. Split or remove that row.")
    roles = ("user", "assistant")
    return [Turn(roles[i], text_of(record, "history", said)) for item in history for i, said in enumerate(item)]


def _history(record: Record) -> Conversation | None:
    """The messages that another column answers."""
    name = record.first(*DIALOGUE)
    return _unanswered(_with_system(record, conversation_of(record, name, "user"))) if name else None


def _with_system(record: Record, conversation: Conversation) -> Conversation:
    system = record.fields.get("system")
    if not isinstance(system, str) or not system.strip() or any(turn.role == "system" for turn in conversation.turns):
        return conversation
    return Conversation((Turn("system", text_of(record, "system", system)), *conversation.turns), "dialogue")


def _joined(question: Conversation, answer: Conversation) -> Conversation:
    if any(turn.role == "user" for turn in answer.turns[:2]):
        return _overlapped(question, answer)
    if question.style == "transcript":
        question = _unanswered(question)
        answer = answer.with_turns(*(turn._replace(content=turn.content.removeprefix(" ")) for turn in answer.turns))
    return Conversation(question.turns + answer.turns, answer.style if question.style == "plain" else question.style)


def _overlapped(question: Conversation, answer: Conversation) -> Conversation:
    """The answer has questions of its own: it repeats the prompt, or its last question, or goes on from it."""
    turns = _unanswered(question).turns if question.style == "transcript" else question.turns
    if answer.turns[0].role == "system":
        return answer
    if answer.turns[0] in turns:
        before = turns[: turns.index(answer.turns[0])]
    elif turns and turns[-1].role == "user":  # the same prompt, worded a little otherwise
        before = tuple(turn for turn in turns if turn.role == "system")
    else:
        before = turns
    return Conversation(before + answer.turns, "dialogue") if before else answer


def _unanswered(conversation: Conversation) -> Conversation:
    turns = list(conversation.turns)
    while turns and turns[-1].role == "assistant":
        turns.pop()
    return conversation.with_turns(*turns)


def _missing(record: Record, wanted: str) -> BadRow:
    found = ", ".join(name for name, value in record.columns.items() if not is_missing(value)) or "none"
    cure = "--columns maps other names"
    return record.error(f"a column is missing or null. A row needs {wanted}; this one has: {found:.300}. {cure}.")
