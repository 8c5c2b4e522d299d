"""Tell whether two written numbers are the same answer, and reduce the many spellings of a number to a few."""

import math
import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction

import numpy as np

ENOUGH_DIGITS = 6  # with so many significant digits, a decimal stands for a number such as 1/3
FLOAT32_DIGITS = 9  # enough to write any float32, so further digits are noise
FLOAT64_DIGITS = range(16, 18)  # as Python prints the result of a calculation, such as 0.1 + 0.2


class Ambiguous(Exception):
    """It cannot be told whether a reply is right. The message says why, and what to change."""


@dataclass(frozen=True)
class Number:
    """An exact value and how it was written, which tells whether it may have been rounded."""

    value: Fraction
    decimal: Decimal | None = None  # its digits, unless it was written as a fraction
    is_percent: bool = False
    has_comma: bool = False  # as in 3,5, which may also be a list

    @property
    def places(self) -> int:
        """How many digits it has after the point."""
        return 0 if self.decimal is None else max(0, -int(self.decimal.as_tuple().exponent))

    @property
    def digits(self) -> int:
        """The significant digits of a decimal. Whole numbers and fractions are exact, and count as having none."""
        return len(self.decimal.as_tuple().digits) if self.decimal is not None and self.places else 0

    @property
    def is_endless(self) -> bool:
        """Whether its decimals never end, as those of 1/3, or go on for as long as a float has any."""
        denominator = self.value.denominator
        return pow(10, denominator.bit_length(), denominator) != 0 or self.digits >= min(FLOAT64_DIGITS)

    def as_share(self) -> "Number":
        """Turn 50% into 0.5."""
        return Number(self.value / 100, None if self.decimal is None else self.decimal.scaleb(-2))


def same_number(given: Number, wanted: Number) -> bool:
    """Whether a reply's number is the right one. Raises `Ambiguous` if that depends on what the task means."""
    if given.is_percent != wanted.is_percent:
        percentage, bare = (given, wanted) if given.is_percent else (wanted, given)
        if _are_equal(percentage.as_share(), bare):
            return True
        if given.is_percent and 0 < abs(wanted.value) < 1 and _are_equal(given, wanted):
            raise Ambiguous("the answer may be a share or a percentage. If it is a percentage, write it with %")
    if _are_equal(given, wanted):
        return True
    if any(short.digits > 1 and _is_rounding(short, long) for short, long in ((given, wanted), (wanted, given))):
        cure = "Say in the prompt how to round, or give a list of all the answers that count"
        raise Ambiguous(f"the two agree only after rounding. {cure}")
    return False


def _are_equal(first: Number, second: Number) -> bool:
    return first.value == second.value or _stands_for(first, second) or _stands_for(second, first)


def _stands_for(decimal: Number, other: Number) -> bool:
    """Whether `decimal` differs from `other` only by a float's noise, or by the end of a long decimal."""
    if decimal.digits >= ENOUGH_DIGITS and other.is_endless and _is_rounding(decimal, other):
        return True
    if decimal.digits <= FLOAT32_DIGITS or decimal.value.denominator == 1 or abs(decimal.value - other.value) >= 1:
        return False
    if abs(decimal.value) >= 2**53:  # no float has decimals there
        return False
    near, exact = float(decimal.value), float(other.value)
    if Decimal(repr(near)) != decimal.decimal:  # no program has printed it, so each digit is meant
        return False
    has_noise = decimal.digits in FLOAT64_DIGITS and math.isclose(near, exact, rel_tol=1e-12)
    return near == float(np.float32(exact)) or (has_noise and abs(near - exact) < 1e-6)


def _is_rounding(short: Number, long: Number) -> bool:
    """Whether `short` is `long`, rounded or cut off after the places that `short` has."""
    shifted, written = abs(long.value) * 10**short.places, abs(short.value) * 10**short.places
    return short.value * long.value > 0 and written in (math.floor(shifted), math.floor(shifted + Fraction(1, 2)))


_SIGNS = str.maketrans(
    dict.fromkeys("\N{MINUS SIGN}\N{EN DASH}\N{HYPHEN}\N{NON-BREAKING HYPHEN}\N{FIGURE DASH}", "-")
    | dict.fromkeys("\N{SMALL HYPHEN-MINUS}\N{FULLWIDTH HYPHEN-MINUS}", "-")
    | dict.fromkeys("\N{FULLWIDTH FULL STOP}\N{ARABIC DECIMAL SEPARATOR}", ".")
    | dict.fromkeys("\N{FRACTION SLASH}\N{DIVISION SLASH}\N{FULLWIDTH SOLIDUS}", "/")
    | dict.fromkeys("\N{FULLWIDTH PERCENT SIGN}\N{ARABIC PERCENT SIGN}", "%")
    | dict.fromkeys("\N{EURO SIGN}\N{POUND SIGN}\N{YEN SIGN}\N{INDIAN RUPEE SIGN}", "$")
    | {"\N{ARABIC THOUSANDS SEPARATOR}": ","}
)
_STARTS = r"(?<![\d_^])(?<!\d[.,])"  # not in the middle of another number
_TIMES = r"(?:\\times|\\cdot|[x*\u00d7\u00b7\u22c5])"
_PART = r"-?[\d,]+(?:\.\d+)?"  # of a fraction


def _digits_only(number: re.Match[str]) -> str:
    return re.sub(r"\D", "", number[0])


def _as_ascii(found: re.Match[str]) -> str:
    return unicodedata.normalize("NFKC", found[0]).translate(_SIGNS)


def _repeating(decimal: re.Match[str]) -> str:
    """Turn 0.1\\overline{6} into 1/6."""
    start, places, period = Fraction(decimal[1] + "0"), len(decimal[1].partition(".")[2]), decimal[2]
    return str(start + Fraction(int(period), 10**places * (10 ** len(period) - 1)))


_RULES: list[tuple[str, str | Callable[[re.Match[str]], str]]] = [
    # Markup.
    (r"<<[^<>]*>>", ""),  # GSM8K's notes for a calculator
    (r"(?<![^\s=:])\N{EM DASH}(?=\d)", "-"),
    (r"(?<=\d)\{,\}(?!\d{3}(?!\d))|(?<=\b0)\{,\}", "."),
    (r"\{,\}|,\\! *|(?<=\d)\\,(?=\d{3}(?!\d))", ","),
    (r"\\(?=[$%])|\\!|\\(?:left|right|displaystyle)\b|\^\{?\\circ\}?|(?<!\d)\*\*|\*\*(?![-\d(])", ""),
    (r"\\[,;: ()\[\]]|\\q?quad\b|</?[a-z_]+>|[~\t\u00a0\u2009\u202f]", " "),
    (r"\\approx\b", "="),
    (r"\\(?:text|mbox|mathrm)\{ *([A-Za-z][A-Za-z ./]*)\}(?:\^\{?[23]\}?)?", r" \1 "),
    (r"\\(?:text|textbf|mathbf|mathrm)\{([^{}]*)\}", r"\1"),
    # Thousands: 1 000, 1'000 and 1_000; India's 1,00,000; and 1.000.000 or 1.000,5.
    (rf"{_STARTS}(?<!\d )[1-9]\d{{0,2}}([ '\u2019_])\d{{3}}(?:\1\d{{3}})*(?![\d/])", _digits_only),
    (rf"{_STARTS}[1-9]\d?(?:,\d\d)+,\d{{3}}(?!,?\d)", _digits_only),
    (rf"{_STARTS}([1-9]\d{{0,2}}(?:\.\d{{3}})+),(\d+)(?![.,]?\d)", lambda n: f"{n[1].replace('.', '')}.{n[2]}"),
    (rf"{_STARTS}[1-9]\d{{0,2}}(?:\.\d{{3}}){{2,}}(?!\.?\d)", _digits_only),
    # Fractions.
    (r"[\u00bc-\u00be\u2150-\u215e]", lambda fraction: " " + _as_ascii(fraction)),
    (r"(?<![\w}^_])(\d+) *\\[dt]?frac(?=\{\d+\}\{\d+\}|\d\d)", r"\1 \\frac"),
    (rf"\\[dt]?frac *(?:\{{({_PART})\}}|(\d)) *(?:\{{({_PART})\}}|(\d))", r"\1\2/\3\4"),
    (rf"{_STARTS}(\d{{1,20}}\.\d{{0,20}})\\(?:overline|bar)\{{(\d{{1,20}})\}}", _repeating),
    # Powers of ten.
    (r"(?<=10)[\u207a\u207b]?[\u2070\u00b9\u00b2\u00b3\u2074-\u2079]+", lambda power: "^" + _as_ascii(power)),
    (rf"{_STARTS}10\^(?:\{{([-+]?\d{{1,3}})\}}|([-+]?\d{{1,3}})(?!\.?\d))", r"1e\1\2"),
    (rf"(?<=\d) ?{_TIMES} ?1e(?=[-+]?\d)", "e"),
    (r" {2,}", " "),
]
_COMPILED = [(re.compile(pattern), plain) for pattern, plain in _RULES]


def plainly_spelled(text: str) -> str:
    """Rewrite the numbers that a text spells in LaTeX, Markdown or Unicode with plain digits and signs."""
    text = text.translate(_SIGNS)
    for spelling, plain in _COMPILED:
        text = spelling.sub(plain, text)
    return text
