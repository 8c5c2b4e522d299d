"""Reward functions for tasks whose rows hold the right answer.

Each gives 1 for a right reply, 0 for a wrong one, and None where the row has no usable answer.
"""

import importlib.util
import logging
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from decimal import Decimal
from typing import Any

from coati.data.replies import answer_in
from coati.errors import UserError
from coati.rewards.answers import lone_number, number_in, right_number_in
from coati.rewards.expressions import expression_judge
from coati.rewards.golds import GOLD_COLUMNS, Gold, as_text, gold_of, right_answers
from coati.rewards.numbers import Ambiguous, same_number

log = logging.getLogger(__name__)
log.setLevel(logging.WARNING)  # on every rank, because each sees other rows

Text = str | Sequence[Mapping[str, Any]]  # or messages
Judge = Callable[[str], bool]  # tells whether a reply gives one right answer


def exact_match(prompts: Sequence[Text], completions: Sequence[Text], **columns: Any) -> list[float | None]:
    """The reply, without its reasoning, equals the answer, apart from white space at its ends."""
    return _rewards("exact_match", _text_judge, _conclusions(prompts, completions), columns)


def final_number(prompts: Sequence[Text], completions: Sequence[Text], **columns: Any) -> list[float | None]:
    """The reply's final number equals the answer's."""
    return _rewards("final_number", _number_judge, _conclusions(prompts, completions), columns)


def math_answer(prompts: Sequence[Text], completions: Sequence[Text], **columns: Any) -> list[float | None]:
    """The reply's final expression equals the answer, by `math-verify`, whose time limit needs the main thread."""
    return _rewards("math_answer", _math_judge, _conclusions(prompts, completions), columns)


CHECKS: dict[str, Callable[..., list[float | None]]] = {
    check.__name__: check for check in (exact_match, final_number, math_answer)
}


def require_inputs(name: str, columns: Iterable[str]) -> None:
    """Refuse a check that could not run on data with these columns."""
    found = sorted(columns)
    if not set(found) & set(GOLD_COLUMNS):
        problem = f"--reward_fn {name} needs the right answer in a column named {' or '.join(GOLD_COLUMNS)}"
        raise UserError(f"{problem}. The data's other columns: {', '.join(found) or 'none'}.")
    if name == "math_answer" and importlib.util.find_spec("math_verify") is None:
        cure = 'Install it, in coati\'s folder, with: pip install ".[math]"'
        raise UserError(f"--reward_fn math_answer needs math-verify. {cure}")


def _rewards(
    name: str, judge_for: Callable[[Gold], Judge | None], replies: Iterable[str], columns: Mapping[str, Any]
) -> list[float | None]:
    """`judge_for` gives None for an answer that this check cannot read."""
    require_inputs(name, columns)
    names = [column for column in GOLD_COLUMNS if column in columns]
    rewards: list[float | None] = []
    skipped, unpaid = list[str](), list[str]()  # a reason for each sample that it concerns
    for reply, *cells in zip(replies, *(columns[column] for column in names), strict=True):
        gold = gold_of(dict(zip(names, cells, strict=True)))
        try:
            rewards.append(_reward(reply, _judges(gold, judge_for)))
        except _Unusable as error:
            rewards.append(None)
            skipped.append(f"The answer {gold!r:.200} cannot be used: {error}")
        except Ambiguous as error:
            rewards.append(0.0)
            unpaid.append(f"A reply ends in {reply[-60:]!r}, and the answer is {gold!r:.200}: {error}")
    for reasons, outcome in ((skipped, "cannot judge"), (unpaid, "is in doubt about, and does not pay,")):
        if reasons:
            log.warning("%s %s %d of %d replies. %s.", name, outcome, len(reasons), len(rewards), reasons[0])
    return rewards


class _Unusable(Exception):
    """A row has an answer, but none that a reply can be compared with."""


def _judges(gold: Any, judge_for: Callable[[Gold], Judge | None]) -> list[Judge]:
    """One for each right answer in a row's cell."""
    try:
        answers = right_answers(gold)
        judges = [judge for answer in answers if (judge := judge_for(answer))]
    except Ambiguous as error:
        raise _Unusable(error) from None
    if answers and not judges:
        raise _Unusable("it holds no answer of the kind that this check compares. Mend the row, or use another check")
    return judges


def _reward(reply: str, judges: Sequence[Judge]) -> float | None:
    """Doubt about one of several right answers does not matter if the reply clearly gives another."""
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


def _conclusions(prompts: Sequence[Text], completions: Sequence[Text]) -> list[str]:
    return [_conclusion(prompt, completion) for prompt, completion in zip(prompts, completions, strict=True)]


def _conclusion(prompt: Text, completion: Text) -> str:
    """What a reply says apart from its reasoning. Of messages, the model's last counts, and never a tool's."""
    if isinstance(completion, str):
        return answer_in(completion, prompt if isinstance(prompt, str) else "")
    said = [message.get("content") or "" for message in completion if message.get("role", "assistant") == "assistant"]
    return answer_in(said[-1]) if said else ""


def _text_judge(gold: Gold) -> Judge:
    """A cell that is no text has no spelling of its own. A table stores 4 as 4.0 if its column has a gap."""
    if isinstance(gold, bool):
        return lambda reply: reply.strip().lower() == str(gold).lower()
    if isinstance(gold, int | float | Decimal) and (wanted := lone_number(as_text(gold))):

        def is_right(reply: str) -> bool:
            given = re.fullmatch(r"-?(0|[1-9]\d*)(\.\d+)?(e[-+]?\d+)?", reply.strip()) and lone_number(reply)
            return given is not None and same_number(given, wanted)

        return is_right
    return lambda reply: reply.strip() == answer_in(as_text(gold)).strip()


def _number_judge(gold: Gold) -> Judge | None:
    wanted = right_number_in(answer_in(as_text(gold)))
    if wanted is None:
        return None
    return lambda reply: (given := number_in(reply)) is not None and same_number(given, wanted)


def _math_judge(gold: Gold) -> Judge | None:
    return expression_judge(answer_in(as_text(gold)))
