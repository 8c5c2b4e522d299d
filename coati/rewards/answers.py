"""Find the final number in a text. One that may be only a part of the answer, as in `x > 2`, does not count."""

import re
from decimal import Decimal
from fractions import Fraction

from coati.rewards.numbers import Ambiguous, Number, plainly_spelled

_CONTEXT = 80  # characters on each side of a number that can change its meaning
_COMMA = "the comma may be a decimal point, or make a list. Use a point for decimals"

_MULTIPLES = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}  # as powers of ten
_DIGITS = r"(?:[1-9]\d{0,2}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?"
_NUMBER = re.compile(
    rf"""(?P<sign> (?<![0-9A-Za-z)]) (?: - | (?<!\b[a-z]\ )\+ ) )?  # after a word or a bracket, it would be an operator
        \$? (?: (?P<whole>\d+) \ (?=\d+/\d) )?
        (?: (?P<comma> (?<![\d,]) (?![1-9]\d{{0,2}},\d{{3}}(?!\d)) \d+,\d+ (?![.,]?\d) )  # 3,5 but not 3,500 or 1,2,3
          | (?P<above> (?: {_DIGITS} | (?<![\w.])\.\d+ ) (?: [eE][-+]?\d{{1,3}}(?!\d) )? ) )
        (?: \ ?/\ ? (?P<below> -?{_DIGITS} ) )?
        (?: \ (?P<multiple> {"|".join(_MULTIPLES)} ) \b )?""",
    re.VERBOSE,
)
_MARK = re.compile(r"\\(?:boxed|fbox)\b *|#### *(?=[*$ ]*[-\N{MINUS SIGN}.\d\\(\[])(?![* ]*\d+\. +\w)")  # not a heading
_SCALE = r"(?:hundred|thousand|[mb]illion|trillion|dozen|tenth|third|quarter|fourth|fifth)(?:th)?s?|halves"
_FUNCTION = r"sqrt|root(?: of)?|log|ln|exp|sin|cos|tan|pi|times|plus|minus|negative"
_UNIT = r"(?:[cmk]m|[km]?g|m[lL]|lbs?|oz|ft|mph|min|hrs?|[ap]m|st|nd|rd|th)\b"
_LETTER = r"A-Za-z\u0370-\u03ff"  # other scripts put no space around a number
_OPERATOR = r"+*/^_<>|{}\u00b1\u00d7\u00f7\u00b7\u2200-\u2247\u2249-\u22ff"  # all mathematical signs but "about"

# What stands just before or just after a number that is a part of something larger.
_PART_BEFORE = re.compile(
    rf"""(?:
        (?: [-{_OPERATOR}] | [<>!]= | \\[a-z]+ | \d\ x | \d\ (?:or|and|to|over) | [(\[][-\d.,$\ ]+,
          | \b(?:{_FUNCTION.replace(" ", "[ ]")}|not|than|least|most|power\ of|divided\ by)
          | \b(?:{"|".join(_MULTIPLES)})(?:,|\ and)? ) [ (\[$]*
        | [{_LETTER}\d)][(\[]* | \d[.:,]? | \d[ ]
    )\Z""",
    re.VERBOSE | re.IGNORECASE,
)
_PART_AFTER = re.compile(
    rf"""(?!{_UNIT})[{_LETTER}(] | [.]?[\u00b2\u00b3\u00b9\u00bc-\u00be\u2070-\u209f\u2150-\u215e]
        | [ )\]$]* (?: (?![-/]\ ?(?!pi|sqrt)[a-z]{{2}})[-{_OPERATOR}] | [.,]?\ ?\\[a-zA-Z] | [\u0370-\u03ff]
                     | (?i:{_SCALE}|pi|squared|cubed|factorial|and\ a\ half|or\ (?:more|less|fewer))\b
                     | [b-z]\b(?<![mgs])(?![-'.]\w) | ,\ ?[a-z][)\]] )""",
    re.VERBOSE,
)
_ENUMERATION = re.compile(r"\b(?!is|are|be|was|equals|answer|get)[a-z]{2,} (?:\d+[-,])+\Z", re.IGNORECASE)  # pages 3-5


def marked_answer(text: str) -> tuple[str, bool] | None:
    """Return what the last `\\boxed{}` or `####` marks, and whether it is boxed. An unclosed box counts as empty."""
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


def number_in(text: str) -> Number | None:
    """Return the number that is marked as the answer, or else the text's last."""
    marked = marked_answer(text)
    text, is_boxed = marked or (text, False)
    text = plainly_spelled(text)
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
    if (_PART_BEFORE.search(before) and not _ENUMERATION.search(before)) or _PART_AFTER.match(after):
        return None
    if number["comma"] and before.rstrip().endswith(("(", "[")):  # a pair or an interval
        return None
    if number["comma"] and is_boxed:
        raise Ambiguous(_COMMA)
    return _read(number, after)


def right_number_in(gold: str) -> Number | None:
    """Return the number in a row's answer. This is stricter than `number_in`, and raises `Ambiguous` if in doubt."""
    number = number_in(gold)
    if number is None:
        return None
    if number.has_comma:
        raise Ambiguous(_COMMA)
    if marked_answer(gold) is None:
        clauses = re.split(r"[.!?:]\s|[=\n]", plainly_spelled(gold))
        last = next((found for clause in reversed(clauses) if (found := list(_NUMBER.finditer(clause)))), [])
        if len({match[0] for match in last}) > 1:
            raise Ambiguous("it ends with several numbers. Mark the right one with #### or \\boxed{}")
    return number


def lone_number(text: str) -> Number | None:
    """Return the text's number, if the text holds nothing else."""
    found = re.fullmatch(r"(?s)(.*?)( ?%)?", plainly_spelled(text).strip("$ .\n").replace("$", ""))
    number = found and _NUMBER.fullmatch(found[1])
    return _read(number, found[2] or "") if found and number else None


def _read(number: re.Match[str], after: str) -> Number | None:
    """Turn a match of `_NUMBER` into a number. `after` is the text that follows it, where a percent sign may stand."""
    digits = number["comma"].replace(",", ".") if number["comma"] else number["above"]
    whole, above, below = (
        Decimal(text.replace(",", "")) for text in (number["whole"] or "0", digits, number["below"] or "1")
    )
    if not below:
        return None
    sign, power = -1 if number["sign"] == "-" else 1, _MULTIPLES.get(number["multiple"], 0)
    value = sign * (Fraction(whole) + Fraction(above) / Fraction(below)) * 10**power
    decimal = None if number["below"] or power else above.copy_sign(Decimal(sign))
    is_percent = re.match(r" ?(?:%|per ?cent\b)", after) is not None
    return Number(value, decimal, is_percent, has_comma=bool(number["comma"]))
