"""Reward functions for tasks whose rows hold the right answer.

Each gives 1 for a right reply, 0 for a wrong one, and None where the row has no usable answer.
"""

import importlib.util
import logging
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from decimal import Decimal
from typing import Any

from coati.config.options import each
from coati.errors import UserError
from coati.rewards.answers import marked_answer, number_in, without_reasoning

GOLD_COLUMNS = ("answer", "solution", "output", "completion", "response", "label")
MATH_SECONDS = 5  # for reading an expression, and again for each comparison

Text = str | Sequence[Mapping[str, Any]]  # or messages


def exact_match(prompts: Sequence[Text], completions: Sequence[Text], **columns: Any) -> list[float | None]:
    """The reply equals the answer, apart from white space at its ends."""
    return _rewards("exact_match", _same_text, map(_reply, completions), columns)


def final_number(prompts: Sequence[Text], completions: Sequence[Text], **columns: Any) -> list[float | None]:
    """The reply's final number equals the answer's."""
    return _rewards("final_number", _same_number, _conclusions(prompts, completions), columns)


def math_answer(prompts: Sequence[Text], completions: Sequence[Text], **columns: Any) -> list[float | None]:
    """The reply's final expression equals the answer, by `math-verify`, whose time limit needs the main thread."""
    return _rewards("math_answer", _same_expression, _conclusions(prompts, completions), columns)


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


def gold_of(row: Mapping[str, Any]) -> Any:
    """The row's answer. Tables fill a cell that a row lacks with null, NaN or nothing."""
    cells = map(row.get, GOLD_COLUMNS)
    return next((c for c in cells if c not in (None, "") and not (isinstance(c, float) and math.isnan(c))), None)


def _rewards(
    name: str, is_right: Callable[[str, str], bool | None], replies: Iterable[str], columns: Mapping[str, Any]
) -> list[float | None]:
    require_inputs(name, columns)
    names = [column for column in GOLD_COLUMNS if column in columns]
    rewards = []
    for reply, *cells in zip(replies, *(columns[column] for column in names), strict=True):
        golds = each(gold_of(dict(zip(names, cells, strict=True))))
        verdicts = {is_right(reply, _as_text(gold)) for gold in golds} - {None}
        rewards.append(float(any(verdicts)) if verdicts else None)
    return rewards


def _reply(completion: Text) -> str:
    """Of messages, the model's last. What a tool said is not the model's answer."""
    if isinstance(completion, str):
        return completion
    said = [message.get("content") or "" for message in completion if message.get("role", "assistant") == "assistant"]
    return said[-1] if said else ""


def _conclusions(prompts: Sequence[Text], completions: Sequence[Text]) -> list[str]:
    """What each reply says after its reasoning, which its prompt may have opened."""
    openings = [re.search(r"<think>\s*\Z", prompt) if isinstance(prompt, str) else None for prompt in prompts]
    return [
        without_reasoning((opening[0] if opening else "") + _reply(completion))
        for opening, completion in zip(openings, completions, strict=True)
    ]


def _as_text(gold: Any) -> str:
    if isinstance(gold, Mapping):  # a message
        return str(gold.get("content", gold))
    return format(Decimal(str(gold)), "f") if isinstance(gold, float) else str(gold)


def _same_text(reply: str, gold: str) -> bool:
    return reply.strip() == gold.strip()


def _same_number(reply: str, gold: str) -> bool | None:
    wanted = number_in(without_reasoning(gold))
    return None if wanted is None else number_in(reply) == wanted


def _same_expression(reply: str, gold: str) -> bool | None:
    from math_verify import verify

    logging.getLogger("math_verify").setLevel(logging.ERROR)  # it would print each reply that takes too long
    wanted = _expression_in(without_reasoning(gold))
    return verify(wanted, _expression_in(reply), timeout_seconds=MATH_SECONDS) if wanted else None


def _expression_in(text: str) -> list[Any]:
    """Left to search a whole text, math-verify would take the 2 out of an unmarked `2\\sqrt{3}`."""
    from math_verify import LatexExtractionConfig, parse
    from sympy import Rational

    answer, is_boxed = marked_answer(text) or (text, False)
    is_prose = not is_boxed and re.search(r"(?<![\\{A-Za-z])[A-Za-z]{2,}(?![A-Za-z(])", answer)
    if is_prose and (number := number_in(text)) is not None:
        return [Rational(number.numerator, number.denominator)]
    latex = answer if is_prose else "$\\boxed{" + answer.strip("$*. \n") + "}$"
    return parse(latex, [LatexExtractionConfig()], parsing_timeout=MATH_SECONDS) if answer.strip() else []
