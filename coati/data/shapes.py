"""Recognise a record's columns as an answer to learn, preference pairs, feedback, a prompt, or texts to score."""

import re
from dataclasses import replace
from itertools import combinations
from typing import Any

from coati.config.templates import template_kwargs
from coati.data import limits
from coati.data.columns import ANSWER, CONTEXT, DIALOGUE, IMAGES, QUESTION, RANKED, folded, is_missing
from coati.data.conversation import Conversation, Pair, Prompt, Texts, Turn, common_start
from coati.data.messages import conversation_of, refuse_other_media, text_of, value_of
from coati.data.ranked import ended_only, ranked_answers
from coati.data.record import BadRow, Record
from coati.data.row_images import with_column_images, with_read_images
from coati.data.tool_rows import checked_json, tools_of, with_unpadded_calls

_LABELS = dict.fromkeys(("true", "1", "1.0"), "desirable") | dict.fromkeys(("false", "0", "0.0"), "undesirable")


def as_answer(record: Record) -> Conversation:
    """An answer that is labelled false is unwanted, so it has nothing to train."""
    [conversation] = _with_options(record, _answer(record))
    label = "" if conversation.is_bare_text else str(record.fields.get("label")).strip().lower()
    if label in ("0", "0.0"):
        record.notes["'label' is 0, and the answer is trained all the same; only false leaves it out"] += 1
    if label != "false":
        return conversation
    record.notes["'label' is false, so the answer is not trained"] += 1
    return _trained_from(conversation, len(conversation.turns))


def _answer(record: Record) -> Conversation:
    if _is_ranked(record) and not record.first(*ANSWER, *DIALOGUE, "text"):
        return max(_ranked_and_ended(record), key=lambda answer: answer[1])[0]
    if (name := record.first(*DIALOGUE)) and not _is_only_asked(record, name):
        return _with_system(record, conversation_of(record, name, "assistant"))
    question = _question(record) or _history(record)
    if question and (name := record.first(*ANSWER)):
        return _joined(record, question, conversation_of(record, name, "assistant"))
    if question and record.first("chosen") and record.first("rejected"):
        return _pair(record).chosen
    if question and record.first("chosen"):
        return _joined(record, question, conversation_of(record, "chosen", "assistant"))
    if name := record.first("text", "chosen"):
        return conversation_of(record, name, "assistant")
    raise _missing(record, "prompt and completion, instruction and output, question and answer, messages, or text")


def is_pair(record: Record) -> bool:
    return not {"chosen", "rejected"}.isdisjoint((*record.columns, *record.fields))


def as_pair(record: Record) -> Pair:
    return Pair(*_with_options(record, *_pair(record)))


def _pair(record: Record) -> Pair:
    if not (record.first("chosen") and record.first("rejected")):
        raise _missing(record, "chosen and rejected or a ranked list, with or without prompt")
    return Pair(*_answered(record, [conversation_of(record, name, "assistant") for name in ("chosen", "rejected")]))


def as_pairs(record: Record) -> list[Pair]:
    """A ranked list gives every two answers that are not tied."""
    if not _is_ranked(record):
        return [as_pair(record)]
    answers, merits = zip(*_ranked_and_ended(record), strict=True)
    best_first = sorted(zip(_with_options(record, *answers), merits, strict=True), key=lambda answer: -answer[1])
    pairs = [Pair(good, bad) for (good, high), (bad, low) in combinations(best_first, 2) if high > low]
    if not pairs:
        record.notes["no answer is ranked above another, so they are dropped"] += 1
    return pairs


def as_prompt(record: Record) -> Prompt:
    name = record.first(*QUESTION, *DIALOGUE, "text", "chosen")
    if name is None:
        raise _missing(record, "prompt, instruction, question, messages or text")
    conversation = _question(record, is_prompt=True) or _with_system(record, conversation_of(record, name, "user"))
    if name == "chosen" and conversation.style == "plain" and record.first("rejected"):
        good, bad = (text_of(record, side, record.fields[side]) for side in ("chosen", "rejected"))
        shared = good[: common_start(good, bad)]
        conversation = conversation.with_turns(Turn("user", re.sub(r"^\S*\s*", "", shared[::-1])[::-1]))  # whole words
    is_prefilled = name in QUESTION and _has_prefill(record, conversation)
    as_written = conversation if is_prefilled else _unanswered(conversation)
    [conversation] = _with_options(record, as_written)
    original: str | list[dict[str, Any]] = conversation.messages
    if isinstance(value := value_of(record, name), str) and conversation.turns:
        whole_transcript = conversation.style == "transcript" and name in QUESTION
        original = value if whole_transcript or is_prefilled else as_written.turns[-1].text
    columns = {**record.columns, **{ours: record.fields[ours] for ours in record.mapping if ours in record.fields}}
    columns = with_read_images(record, columns) if conversation.images else columns
    return Prompt(conversation, original, {key: value for key, value in columns.items() if key != "prompt"})


def as_texts(record: Record) -> Texts:
    if is_pair(record):
        return Texts(record.where, dict(zip(("chosen_score", "rejected_score"), as_pair(record), strict=True)))
    if _is_ranked(record) and not record.first(*ANSWER, "text"):
        texts = _with_options(record, *(text for text, _ in _ranked(record)))
        return Texts(record.where, {f"score_{i}": text for i, text in enumerate(texts, 1)})
    return Texts(record.where, {"score": _with_options(record, _answer(record))[0]})


def as_feedback(record: Record) -> list[Texts]:
    """Read a row as answers with a thumbs-up or thumbs-down, for KTO. A preference pair gives one of each kind.

    A label is about the whole completion, or in a row of messages about what follows the last question.
    """
    if is_pair(record):
        chosen, rejected = as_pair(record)
        shared = common_start(chosen.turns, rejected.turns)
        sides = {"desirable": chosen, "undesirable": rejected}
        return [Texts(record.where, {label: _trained_from(side, shared)}) for label, side in sides.items()]
    given = record.fields.get("label")
    if (label := _LABELS.get(str(given).strip().lower())) is None:
        problem = "'label' is missing" if given is None else f"'label' is {given!r:.60}"
        raise record.error(f"{problem}, but must be true or false, or 1 or 0. --columns label=NAME maps another name.")
    answer, *others = as_texts(record).named.values()
    if others:
        raise record.error("the row has one label for several answers. Give each answer a row of its own.")
    has_completion = not record.fields.used.isdisjoint(ANSWER) and "history" not in record.fields.used
    if has_completion and record.rules.prompt_is_context:
        return [Texts(record.where, {label: answer})]  # the prompt's answers are context already
    last_question = max((index for index, turn in enumerate(answer.turns) if turn.role == "user"), default=0)
    return [Texts(record.where, {label: _trained_from(answer, last_question)})]


def answer_of(item: Texts) -> Conversation:
    return next(iter(item.named.values()))


def _trained_from(conversation: Conversation, since: int) -> Conversation:
    """Mark the answers before turn `since` as context, which is read but not trained."""
    earlier = (turn._replace(is_context=turn.role == "assistant") for turn in conversation.turns[:since])
    return conversation.with_turns(*earlier, *conversation.turns[since:])


def _with_options(record: Record, *conversations: Conversation) -> list[Conversation]:
    """With what the row has for the template besides messages: images, tools and variables."""
    if not record.rules.reads_template_inputs:
        return list(conversations)
    refuse_other_media(record, "the row", {folded(name): value for name, value in record.columns.items()})
    if record.first(*IMAGES) or any(item.images for item in conversations):
        conversations = tuple(with_column_images(record, item) for item in conversations)
    tools, given = tools_of(record), record.fields.get("chat_template_kwargs")
    try:
        kwargs = checked_json(record, "'chat_template_kwargs'", template_kwargs(given)) if given else {}
    except ValueError as error:
        raise record.error(f"'chat_template_kwargs' {error}. Fix or remove that row.") from None
    kwargs = {name: value for name, value in kwargs.items() if value is not None}  # tables fill gaps with null

    def with_options(item: Conversation) -> Conversation:
        style = "dialogue" if tools and item.style == "plain" else item.style
        item = with_unpadded_calls(item, tools) if tools and record.rules.strips_arrow_padding else item
        return item if item.is_bare_text else replace(item, style=style, tools=tools, template_kwargs=kwargs)

    return list(map(with_options, conversations) if tools or kwargs else conversations)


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


def _ranked_and_ended(record: Record) -> list[tuple[Conversation, float]]:
    answers = _ranked(record)
    if len(ended := ended_only(record, answers)) < len(answers):
        record.notes["some answers were cut off ('ended' is false), so those are left out"] += 1
    return ended


def _answered(record: Record, answers: list[Conversation]) -> list[Conversation]:
    """Each answer with the row's prompt before it, once."""
    question = _question(record) or _history(record)
    if question is None:
        return [answer if answer.is_bare_text else _with_system(record, answer) for answer in answers]
    asked = question.turns[-1].content if question.turns and len(answers) > 1 else ""
    if asked.strip() and all(_repeats(record, asked, answer) for answer in answers):
        record.notes["all answers begin with the prompt, which is therefore taken off them"] += 1
        answers = [answer.with_turns(Turn("assistant", answer.turns[0].content[len(asked) :])) for answer in answers]
    return [_joined(record, question, answer) for answer in answers]


def _repeats(record: Record, asked: str, answer: Conversation) -> bool:
    """The answer begins with the prompt, in whole words: `Nothing` does not repeat `No`."""
    if not answer.is_bare_text or not answer.turns[0].content.startswith(asked):
        return False
    seam = answer.turns[0].content[len(asked) - 1 : len(asked) + 1]
    return not (record.rules.checks_guesses and re.fullmatch(r"\w\w", seam))


def _question(record: Record, is_prompt: bool = False) -> Conversation | None:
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
    elif name != "input" and record.rules.knows_layouts and record.first("input"):
        question = _with_input(record, question, is_prompt)
    if all(turn.is_empty for turn in question.turns):
        record.notes[f"{name!r} is empty"] += 1
    return _with_system(record, question)


def _with_input(record: Record, question: Conversation, is_prompt: bool) -> Conversation:
    """`input` beside `prompt`. In RL it is a column for reward functions, which the policy must not be shown."""
    given = record.fields["input"]
    if not isinstance(given, str | int | float) or any(str(given).strip() in turn.content for turn in question.turns):
        return question
    if is_prompt or not question.turns or question.turns[-1].role != "user":
        record.notes["the model does not see 'input'; to show it, write it into the prompt"] += 1
        return question
    *earlier, last = question.turns
    content = "\n\n".join(filter(None, (last.content, text_of(record, "input", given))))
    return question.with_turns(*earlier, last._replace(content=content))


def _has_prefill(record: Record, question: Conversation) -> bool:
    begins_answer = question.is_prefilled and not question.turns[-1].is_empty and len(question.turns) > 1
    return begins_answer and record.rules.reads_continuations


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


def _joined(record: Record, question: Conversation, answer: Conversation) -> Conversation:
    """The prompt's own assistant turns become context. Those of Alpaca's `history` are trained, as in LLaMA-Factory."""
    whole = _concatenated(record, question, answer)
    if not record.rules.prompt_is_context or len(question.turns) < 2 or "history" in record.fields.used:
        return whole
    given, turns = [turn for turn in question.turns if turn.role == "assistant"], list(whole.turns)
    for index, turn in enumerate(turns[:-1]):  # the answer may repeat the prompt, so they are found by their content
        if given and turn == given[0]:
            turns[index] = given.pop(0)._replace(is_context=True)
    return whole.with_turns(*turns)


def _concatenated(record: Record, question: Conversation, answer: Conversation) -> Conversation:
    goes_on = record.rules.reads_continuations and _answers_then_goes_on(record, question, answer)
    if not goes_on and any(turn.role == "user" for turn in answer.turns[:2]):
        return _overlapped(question, answer)
    if _has_prefill(record, question) and [turn.role for turn in answer.turns[:1]] == ["assistant"]:
        *earlier, prefill = question.turns
        return question.with_turns(*earlier, prefill.continued(answer.turns[0]), *answer.turns[1:])
    if question.style == "transcript":
        question = _unanswered(question)
        answer = answer.with_turns(*(turn._replace(content=turn.content.removeprefix(" ")) for turn in answer.turns))
    return Conversation(question.turns + answer.turns, answer.style if question.style == "plain" else question.style)


def _answers_then_goes_on(record: Record, question: Conversation, answer: Conversation) -> bool:
    """As in an environment: a reply to the last question, then what came of it."""
    roles = [turn.role for turn in (*question.turns[-1:], *answer.turns[:1])]
    if roles != ["user", "assistant"] or answer.style == "transcript":
        return False
    # It may also begin by repeating the prompt's end. One reply that the prompt has too does not show that.
    ends = [question.turns[index:] for index, turn in enumerate(question.turns) if turn == answer.turns[0]]
    return not any(not record.rules.prompt_is_context or answer.turns[: len(end)] == end for end in ends)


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
