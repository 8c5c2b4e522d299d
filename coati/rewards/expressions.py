"""Compare mathematical expressions with `math-verify`, which is imported only when it is used.

Left to itself it rounds to six places, so that 0.0000001 equals 0.0000002, and it reads 1e-7 as e - 7. So coati
reads and compares plain numbers itself, and hands decimals over as the exact fractions that they are.
"""

import logging
import re
from collections.abc import Callable
from decimal import Decimal
from functools import partial
from typing import Any

from coati.rewards.answers import lone_number, marked_answer, number_in, right_number_in
from coati.rewards.numbers import ENOUGH_DIGITS, Number, same_number

MATH_SECONDS = 5  # for reading an expression, and again for each comparison
PLACES = 100  # to which two exact expressions must agree


def expression_judge(gold: str) -> Callable[[str], bool] | None:
    """Make a function that tells whether a reply gives this answer. None if the answer holds no expression."""
    logging.getLogger("math_verify").setLevel(logging.ERROR)  # it would print each reply that takes too long
    wanted = _read(gold, right_number_in)
    return partial(_is_right, wanted) if wanted else None


def _is_right(wanted: Number | list[Any], reply: str) -> bool:
    from math_verify import verify
    from sympy import Float

    given = _read(reply, number_in)
    if isinstance(given, Number) and isinstance(wanted, Number):
        return same_number(given, wanted)
    sides = [[_exact(form) for form in _forms(side)] for side in (wanted, given)]
    decimals = [atom for side in sides for form in side if not isinstance(form, str) for atom in form.atoms(Float)]
    places = max((-int(_digits_of(decimal).exponent) for decimal in decimals), default=PLACES)
    return verify(*sides, float_rounding=places, numeric_precision=PLACES, timeout_seconds=MATH_SECONDS)


def _read(text: str, number_in_prose: Callable[[str], Number | None]) -> Number | list[Any]:
    """Parse a text's answer. It is found first, since math-verify would take the 2 out of an unmarked `2\\sqrt{3}`."""
    from math_verify import LatexExtractionConfig, parse

    answer, is_boxed = marked_answer(text) or (text, False)
    is_prose = not is_boxed and re.search(r"(?<![\\{A-Za-z])[A-Za-z]{2,}(?![A-Za-z(])", answer)
    number = number_in_prose(text) if is_prose else lone_number(answer)
    if number is not None and (is_prose or not number.has_comma):  # in a formula, 3,5 is a list
        return number
    latex = answer if is_prose else "$\\boxed{" + answer.strip("$*. \n") + "}$"
    return parse(latex, [LatexExtractionConfig()], parsing_timeout=MATH_SECONDS) if answer.strip() else []


def _forms(answer: Number | list[Any]) -> list[Any]:
    """List the answer's readings as sympy expressions. A percentage has two."""
    from sympy import Float, Rational

    if not isinstance(answer, Number):
        return answer
    readings = [answer, answer.as_share()] if answer.is_percent else [answer]
    return [Float(number.decimal) if number.digits else Rational(number.value) for number in readings]


def _exact(form: Any) -> Any:
    """Turn short decimals into fractions, which math-verify compares exactly, and work out a constant expression."""
    from math_verify.errors import TimeoutException
    from math_verify.utils import timeout
    from sympy import Float, Rational, evaluate

    if isinstance(form, str):
        return form
    fractions = {decimal: Rational(str(decimal)) for decimal in form.atoms(Float) if not _may_be_rounded(decimal)}
    with evaluate(False):
        form = form.xreplace(fractions)
    try:
        return timeout(MATH_SECONDS)(form.doit)() if getattr(form, "is_number", False) else form
    except (TimeoutException, Exception):  # math-verify may still find that the two are written alike
        return form


def _may_be_rounded(decimal: Any) -> bool:
    """Whether a decimal is long enough to stand for an endless one, as 1.414214 does for the root of 2."""
    _, digits, exponent = _digits_of(decimal)
    return len(digits) >= ENOUGH_DIGITS and exponent < 0


def _digits_of(decimal: Any) -> Any:
    return Decimal(str(decimal)).normalize().as_tuple()
