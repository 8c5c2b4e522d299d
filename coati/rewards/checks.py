"""Rewards for tasks whose rows hold the right answer."""

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from decimal import Decimal
from fractions import Fraction
from typing import Any

from coati.config.options import each
from coati.errors import UserError
from coati.rewards.base import Reward
from coati.trajectory import Trajectory

GOLD_COLUMNS = ("answer", "solution", "output", "completion", "response", "label")

# A dash after a word or a bracket subtracts, and a comma belongs to a number only before three digits.
_NUMBER = r"(?:(?<![\w)])-)?\$?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)(?:/\d+)?"
_MARKED = re.compile(rf"(?:#### *(?!\d+\. +\w)|\\boxed\{{ *)({_NUMBER})")  # "#### 1. Plan" is a heading
_LATEX_FRACTION = re.compile(r"\\[dt]?frac\{(-?\d+)\}\{(\d+)\}")


def exact_match(reply: str, gold: str) -> bool:
    return reply.strip() == gold.strip()


def final_number(reply: str, gold: str) -> bool | None:
    wanted = _final_number_in(gold)
    return None if wanted is None else _final_number_in(reply) == wanted


CHECKS: dict[str, Callable[[str, str], bool | None]] = {"exact_match": exact_match, "final_number": final_number}


class AnswerCheck(Reward):
    """1 for a right answer and 0 for a wrong one. A row without a usable answer is not judged."""

    def __init__(self, name: str, columns: Iterable[str]) -> None:
        self.check, found = CHECKS[name], sorted(columns)
        if not set(found) & set(GOLD_COLUMNS):
            problem = f"--reward_fn {name} needs the right answer in a column named {' or '.join(GOLD_COLUMNS)}"
            raise UserError(f"{problem}. The data's other columns: {', '.join(found) or 'none'}.")

    def __call__(self, completions: Sequence[Trajectory]) -> list[float | None]:
        return [self._judge(completion) for completion in completions]

    def _judge(self, completion: Trajectory) -> float | None:
        verdicts = {self.check(completion.text, _as_text(gold)) for gold in each(gold_of(completion))} - {None}
        return float(any(verdicts)) if verdicts else None


def gold_of(completion: Trajectory) -> Any:
    """The row's answer. Tables fill a cell that a row lacks with null, NaN or nothing."""
    cells = map(completion.columns.get, GOLD_COLUMNS)
    return next((c for c in cells if c not in (None, "") and not (isinstance(c, float) and math.isnan(c))), None)


def _as_text(gold: Any) -> str:
    if isinstance(gold, Mapping):  # a message
        return str(gold.get("content", gold))
    return format(Decimal(str(gold)), "f") if isinstance(gold, float) else str(gold)


def _final_number_in(text: str) -> Fraction | None:
    """The last number that is marked as the answer, else the last of all."""
    text = _LATEX_FRACTION.sub(r"\1/\2", text).replace("{,}", ",").replace("\\$", "$").replace("\N{MINUS SIGN}", "-")
    numbers = _MARKED.findall(text) or re.findall(_NUMBER, text)
    if not numbers:
        return None
    above, _, below = re.sub("[$,]", "", numbers[-1]).partition("/")
    divisor = Fraction(Decimal(below or 1))
    return Fraction(Decimal(above)) / divisor if divisor else None
