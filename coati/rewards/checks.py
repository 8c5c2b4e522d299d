"""The built-in checks: reward functions for tasks whose rows hold the right answer, which is called the gold.

Each gives 1 for a right reply, 0 for a wrong one, and None where the row has no usable answer.
"""

import logging
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from decimal import Decimal
from typing import Any

import numpy as np

from coati.data.replies import answer_in
from coati.errors import UserError, require_extra
from coati.rewards.answers import lone_number, number_in, right_number_in
from coati.rewards.expressions import expression_judge
from coati.rewards.numbers import Ambiguous, same_number

log = logging.getLogger(__name__)
log.setLevel(logging.WARNING)  # on every rank, because each sees other rows

GOLD_COLUMNS = ("answer", "solution", "output", "completion", "response", "label")
# The keys of an object that hold answers: verl has `target`, TriviaQA `value` and `aliases`, and SQuAD `text`.
_ANSWER_KEYS = ("target", "ground_truth", "answer", "answers", "solution", "value", "aliases", "text", "content")

Gold = str | int | float | Decimal  # one right answer
Text = str | Sequence[Mapping[str, Any]]  # or messages
Judge = Callable[[str], bool]  # tells whether a reply gives one right answer
MakeJudge = Callable[[Gold], Judge | None]  # gives None for a gold that the check cannot read


def exact_match(prompts: Sequence[Text], completions: Sequence[Text], **columns: Any) -> list[float | None]:
    """The reply, without its reasoning, equals the answer, apart from white space at its ends."""
    return _rewards("exact_match", _text_judge, prompts, completions, columns)


def final_number(prompts: Sequence[Text], completions: Sequence[Text], **columns: Any) -> list[float | None]:
    """The reply's final number equals the answer's."""
    return _rewards("final_number", _number_judge, prompts, completions, columns)


def math_answer(prompts: Sequence[Text], completions: Sequence[Text], **columns: Any) -> list[float | None]:
    """The reply's final expression equals the answer, by `math-verify`, whose time limit needs the main thread."""
    return _rewards("math_answer", _math_judge, prompts, completions, columns)


CHECKS = {check.__name__: check for check in (exact_match, final_number, math_answer)}


def require_inputs(name: str, columns: Iterable[str]) -> None:
    """Refuse a check that could not run on data with these columns."""
    found = sorted(columns)
    if not set(found) & set(GOLD_COLUMNS):
        problem = f"--reward_fn {name} needs the right answer in a column named {' or '.join(GOLD_COLUMNS)}"
        raise UserError(f"{problem}. The data's other columns: {', '.join(found) or 'none'}.")
    if name == "math_answer":
        require_extra("math", "--reward_fn math_answer", package="math-verify", module="math_verify")


def _rewards(
    name: str, judge_for: MakeJudge, prompts: Sequence[Text], completions: Sequence[Text], columns: Mapping[str, Any]
) -> list[float | None]:
    """Run the check called `name`, and warn of the replies that it cannot judge or is in doubt about."""
    require_inputs(name, columns)
    names = [column for column in GOLD_COLUMNS if column in columns]
    rewards: list[float | None] = []
    skipped, unpaid = list[str](), list[str]()  # the reason for each such reply
    for prompt, completion, *cells in zip(prompts, completions, *(columns[column] for column in names), strict=True):
        reply = _without_reasoning(prompt, completion)
        gold = gold_of(dict(zip(names, cells, strict=True)))
        try:
            judges = _judges(gold, judge_for)
        except Ambiguous as error:
            judges = []
            skipped.append(f"The answer {gold!r:.200} cannot be used: {error}")
        try:
            rewards.append(_reward(reply, judges))
        except Ambiguous as error:
            rewards.append(0.0)
            unpaid.append(f"A reply ends in {reply[-60:]!r}, and the answer is {gold!r:.200}: {error}")
    for reasons, outcome in ((skipped, "cannot judge"), (unpaid, "is in doubt about, and does not pay,")):
        if reasons:
            log.warning("%s %s %d of %d replies. %s.", name, outcome, len(reasons), len(rewards), reasons[0])
    return rewards


def _judges(gold: Any, judge_for: MakeJudge) -> list[Judge]:
    """Make a judge for each right answer in a row's cell. Raises `Ambiguous` if its answers cannot be used."""
    answers = _right_answers(gold)
    judges = [judge for answer in answers if (judge := judge_for(answer))]
    if answers and not judges:
        raise Ambiguous("it holds no answer of the kind that this check compares. Mend the row, or use another check")
    return judges


def _reward(reply: str, judges: Sequence[Judge]) -> float | None:
    """Pay if any judge accepts the reply. One judge's doubt is raised only if no other accepts it."""
    doubt = None
    for judge in judges:
        try:
            if judge(reply):
                return 1.0
        except Ambiguous as error:
            doubt = error
    if doubt:
        raise doubt
    return 0.0 if judges else None


def _without_reasoning(prompt: Text, completion: Text) -> str:
    """Return what a reply says apart from its reasoning. Of several messages, only the model's last counts."""
    if isinstance(completion, str):
        return answer_in(completion, prompt if isinstance(prompt, str) else "")
    said = [message.get("content") or "" for message in completion if message.get("role", "assistant") == "assistant"]
    return answer_in(said[-1]) if said else ""


def _text_judge(gold: Gold) -> Judge:
    """Compare texts exactly, but booleans and numbers by value: a table stores 4 as 4.0 if its column has a gap."""
    if isinstance(gold, bool):
        return lambda reply: reply.strip().lower() == str(gold).lower()
    if isinstance(gold, int | float | Decimal) and (wanted := lone_number(_as_text(gold))):

        def is_right(reply: str) -> bool:
            given = re.fullmatch(r"-?(0|[1-9]\d*)(\.\d+)?(e[-+]?\d+)?", reply.strip()) and lone_number(reply)
            return given is not None and same_number(given, wanted)

        return is_right
    return lambda reply: reply.strip() == answer_in(_as_text(gold)).strip()


def _number_judge(gold: Gold) -> Judge | None:
    wanted = right_number_in(answer_in(_as_text(gold)))
    if wanted is None:
        return None
    return lambda reply: (given := number_in(reply)) is not None and same_number(given, wanted)


def _math_judge(gold: Gold) -> Judge | None:
    return expression_judge(answer_in(_as_text(gold)))


def gold_of(row: Mapping[str, Any]) -> Any:
    """Return the row's cell that holds the right answer, or None."""
    cells = (_plain(row.get(column)) for column in GOLD_COLUMNS)
    return next((cell for cell in cells if not _is_empty(cell)), None)


def _right_answers(cell: Any) -> list[Gold]:
    """Unpack lists, objects and messages. Raises `Ambiguous` for an object that has no known place for an answer."""
    cell = _plain(cell)
    if _is_empty(cell):
        return []
    if isinstance(cell, Mapping):
        keys = [key for key in _ANSWER_KEYS if key in cell]
        if not keys:
            raise Ambiguous(f"it is an object with none of the keys {', '.join(_ANSWER_KEYS)}. Give it one of them")
        return _right_answers([cell[key] for key in keys])
    if not isinstance(cell, list | tuple):
        return [cell]
    if all(isinstance(item, Mapping) and "role" in item for item in cell):  # a dialogue, which ends with the answer
        cell = [message.get("content") for message in cell if message["role"] == "assistant"][-1:]
    return [answer for item in cell for answer in _right_answers(item)]


def _as_text(gold: Gold) -> str:
    """Write a gold as text. A number gets no exponent."""
    if not isinstance(gold, float | Decimal):
        return str(gold)
    number = Decimal(str(gold))
    if isinstance(gold, float) and abs(gold) > 2**53 and len(number.normalize().as_tuple().digits) > 14:
        raise Ambiguous("it is stored as a float, which has lost its last digits. Store it as text")
    return format(number, "f")


def _plain(cell: Any) -> Any:
    """Turn NumPy's arrays and numbers, which rows from pandas hold, into Python's."""
    return cell.tolist() if isinstance(cell, np.ndarray | np.generic) else cell


def _is_empty(cell: Any) -> bool:
    """Tell whether a cell is a gap, which tables fill with null, NaN or an empty value."""
    if isinstance(cell, float):
        return math.isnan(cell)
    return cell is None or (isinstance(cell, str | list | tuple | Mapping) and len(cell) == 0)
