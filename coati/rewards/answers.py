"""Find the answer in a text. Where a number may be only a part of the answer, there is no number."""

import re
from decimal import Decimal
from fractions import Fraction

_CONTEXT = 80  # characters on each side of a number that can change its meaning

# A dash after a word or a bracket subtracts, and a comma belongs to a number only before three digits.
_NUMBER = re.compile(
    r"(?P<minus>(?<![0-9A-Za-z)])-)?\$?(?:(?P<whole>\d+) (?=\d+/\d))?"
    r"(?P<above>(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)(?:[eE][-+]?\d{1,3}(?!\d))?)"
    r"(?:/(?P<below>\d+(?:\.\d+)?))?"
)
_MARK = re.compile(r"\\(?:boxed|fbox)\b *|#### *(?=[*$ ]*[-\N{MINUS SIGN}.\d\\(\[])(?![* ]*\d+\. +\w)")  # not a heading
_SCALE = r"(?:hundred|thousand|[mb]illion|trillion|dozen|tenth|third|quarter|fourth|fifth)(?:th)?s?|halves"
_FUNCTION = r"sqrt|root(?: of)?|log|ln|exp|sin|cos|tan|pi|times|plus|minus|negative"
_UNIT = r"(?:[cmk]m|[km]?g|m[lL]|lbs?|oz|ft|mph|min|hrs?|[ap]m|st|nd|rd|th)\b"
_LETTER = r"A-Za-z\u0370-\u03ff"  # other scripts put no space around a number
_OPERATOR = r"+*/^_<>|{}\u00b1\u00d7\u00f7\u00b7\u2200-\u2247\u2249-\u22ff"  # all mathematical signs but "about"

_CONTINUES = re.compile(
    rf"""(?:
        (?: [-{_OPERATOR}] | [<>!]= | \\[a-z]+ | \d\ x | \d\ (?:or|and|to|over) | [(\[][-\d.,$\ ]+,
          | \b(?:{_FUNCTION.replace(" ", "[ ]")}|not|than|least|most|power\ of|divided\ by) ) [ (\[$]*
        | [{_LETTER}\d)][(\[]* | \d[.:,]? | \d[ ]
    )\Z""",
    re.VERBOSE | re.IGNORECASE,
)
_IS_CONTINUED = re.compile(
    rf"""(?!{_UNIT})[{_LETTER}(] | [.]?[\u00b2\u00b3\u00b9\u00bc-\u00be\u2070-\u209f\u2150-\u215e]
        | [ )\]$]* (?: (?![-/]\ ?(?!pi|sqrt)[a-z]{{2}})[-{_OPERATOR}] | [.,]?\ ?\\[a-zA-Z] | [\u0370-\u03ff]
                     | (?i:{_SCALE}|pi|squared|cubed|factorial|and\ a\ half|or\ (?:more|less|fewer))\b
                     | [b-z]\b(?<![mgs])(?![-'.]\w) | ,\ ?[a-z][)\]] )""",
    re.VERBOSE,
)
_ENUMERATION = re.compile(r"\b(?!is|are|be|was|equals|answer|get)[a-z]{2,} (?:\d+[-,])+\Z", re.IGNORECASE)  # pages 3-5
_SPELLINGS = [
    (re.compile(pattern), plain)
    for pattern, plain in (
        (r"<<[^<>]*>>", ""),  # GSM8K's notes for a calculator
        (r"[\N{MINUS SIGN}\N{EN DASH}]", "-"),
        (r"\{,\}|,\\! *|(?<=\d)\\,(?=\d{3}(?!\d))", ","),
        (r"\\(?=[$%])|\\!|\\(?:left|right|displaystyle)\b|\^\{?\\circ\}?|(?<!\d)\*\*|\*\*(?![-\d(])", ""),
        (r"\\[,;: ()\[\]]|\\q?quad\b|</?[a-z_]+>|[~\t\u00a0\u2009\u202f]", " "),
        (r"\\approx\b", "="),
        (r"\\(?:text|mbox|mathrm)\{ *([A-Za-z][A-Za-z ./]*)\}(?:\^\{?[23]\}?)?", r" \1 "),
        (r"\\(?:text|textbf|mathbf|mathrm)\{([^{}]*)\}", r"\1"),
        (r"(?<![\w}^_])(\d+) *\\[dt]?frac(?=\{\d+\}\{\d+\}|\d\d)", r"\1 \\frac"),
        (r"\\[dt]?frac *(?:\{(-?\d+)\}|(\d)) *(?:\{(\d+)\}|(\d))", r"\1\2/\3\4"),
        (r" {2,}", " "),
    )
]


def without_reasoning(text: str) -> str:
    """A template may have opened the reasoning, and a reply may be cut off inside it."""
    after = re.split(r"</think(?:ing)?>", text)[-1]
    return re.split(r"<think(?:ing)?>", after)[0]


def marked_answer(text: str) -> tuple[str, bool] | None:
    """What the last `\\boxed{}` or `####` marks, and whether it is boxed. A box that is not closed marks nothing."""
    marks = list(_MARK.finditer(text))
    if not marks:
        return None
    rest = text[marks[-1].end() :]
    if marks[-1][0].startswith("#"):
        return rest.partition("\n")[0], False
    if not rest.startswith("{"):
        return re.split(r"[$\s]", rest)[0], True
    depth = 0
    for brace in re.finditer(r"[{}]", rest):
        depth += 1 if brace[0] == "{" else -1
        if depth == 0:
            return rest[1 : brace.start()], True
    return "", True


def number_in(text: str) -> Fraction | None:
    """The number that is marked as the answer, else the last of all."""
    marked = marked_answer(text)
    text, is_boxed = marked or (text, False)
    for spelling, plain in _SPELLINGS:
        text = spelling.sub(plain, text)
    if is_boxed:
        text = re.sub(r"^ *(?:[A-Za-z]+ *|[^=A-Za-z,]+)=", "", text)  # x = 5, or 2 + 3 = 5
    numbers = list(_NUMBER.finditer(text))
    if not numbers:
        return None
    number = numbers[0] if marked else numbers[-1]
    before, after = text[: number.start()][-_CONTEXT:], text[number.end() :][:_CONTEXT]
    if is_boxed and (before.strip(" $") or not re.fullmatch(r"[ %$\u00b0A-Za-z./]*", after)):
        return None
    if marked and re.match(r"[.:]\d|,? *(?:(?:or|and|to|x|=) *)?[-$]*\d", after):
        return None
    if (_CONTINUES.search(before) and not _ENUMERATION.search(before)) or _IS_CONTINUED.match(after):
        return None
    return _value(number)


def _value(number: re.Match[str]) -> Fraction | None:
    whole, above, below = (
        Fraction(Decimal((number[part] or absent).replace(",", "")))
        for part, absent in (("whole", "0"), ("above", "0"), ("below", "1"))
    )
    if not below:
        return None
    return (whole + above / below) * (-1 if number["minus"] else 1)
