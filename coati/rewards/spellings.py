"""Rewrite the many ways to spell a number, in LaTeX, Markdown and Unicode, into a few plain ones."""

import re
import unicodedata
from collections.abc import Callable
from fractions import Fraction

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


def _without_marks(number: re.Match[str]) -> str:
    return re.sub(r"\D", "", number[0])


def _compatible(found: re.Match[str]) -> str:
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
    (rf"{_STARTS}(?<!\d )[1-9]\d{{0,2}}([ '\u2019_])\d{{3}}(?:\1\d{{3}})*(?![\d/])", _without_marks),
    (rf"{_STARTS}[1-9]\d?(?:,\d\d)+,\d{{3}}(?!,?\d)", _without_marks),
    (rf"{_STARTS}([1-9]\d{{0,2}}(?:\.\d{{3}})+),(\d+)(?![.,]?\d)", lambda n: f"{n[1].replace('.', '')}.{n[2]}"),
    (rf"{_STARTS}[1-9]\d{{0,2}}(?:\.\d{{3}}){{2,}}(?!\.?\d)", _without_marks),
    # Fractions.
    (r"[\u00bc-\u00be\u2150-\u215e]", lambda fraction: " " + _compatible(fraction)),
    (r"(?<![\w}^_])(\d+) *\\[dt]?frac(?=\{\d+\}\{\d+\}|\d\d)", r"\1 \\frac"),
    (rf"\\[dt]?frac *(?:\{{({_PART})\}}|(\d)) *(?:\{{({_PART})\}}|(\d))", r"\1\2/\3\4"),
    (rf"{_STARTS}(\d{{1,20}}\.\d{{0,20}})\\(?:overline|bar)\{{(\d{{1,20}})\}}", _repeating),
    # Powers of ten.
    (r"(?<=10)[\u207a\u207b]?[\u2070\u00b9\u00b2\u00b3\u2074-\u2079]+", lambda power: "^" + _compatible(power)),
    (rf"{_STARTS}10\^(?:\{{([-+]?\d{{1,3}})\}}|([-+]?\d{{1,3}})(?!\.?\d))", r"1e\1\2"),
    (rf"(?<=\d) ?{_TIMES} ?1e(?=[-+]?\d)", "e"),
    (r" {2,}", " "),
]
_COMPILED = [(re.compile(pattern), plain) for pattern, plain in _RULES]


def plainly_spelled(text: str) -> str:
    text = text.translate(_SIGNS)
    for spelling, plain in _COMPILED:
        text = spelling.sub(plain, text)
    return text
