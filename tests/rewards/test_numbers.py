# ruff: noqa: RUF001
"""Neither a number's spelling nor its rounding decides a reward, and the checks say when they are in doubt."""

import re
from decimal import Decimal
from fractions import Fraction
from importlib.util import find_spec

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import coati.rewards

needs_math = pytest.mark.skipif(not find_spec("math_verify"), reason="math-verify is absent")
both_checks = pytest.mark.parametrize("name", ["final_number", pytest.param("math_answer", marks=needs_math)])

# Each value, and ways to write it.
SPELLINGS = {
    "12500": r"12,500; 12 500; 12\,500; 12'500; 12_500; 12.500,00; 1.25e4; 1.25 \times 10^{4}; 1.25×10⁴; 12.5 thousand",
    "1200000": "1.200.000; 12,00,000; 1\u202f200\u202f000; 1.2 million; 1.2 x 10^6; +1200000; 01200000; 1200000.00",
    "-3": "−3; \u20113; －3; —3; -€3; -£3; $-3; -6 / 2",
    "4.5": r"４．５; 4{,}5; 4½; 9⁄2; 4 1/2; \frac{2.25}{0.5}; \frac{-9}{-2}; 450%; 4.4\overline{9}",
    "0.001": r"1/1,000; \frac{1}{1{,}000}; 10^{-3}; 1e-3; 0{,}001; 0.1%; 1 \cdot 10^-3",
    "1/6": r"0.1\overline{6}; 0.166667; 0.1666666; 0.16666666666666666; 16\frac{2}{3}\%",
}


def check(name, reply, answer):
    return getattr(coati.rewards, name)(prompts=[""], completions=[reply], answer=[answer])[0]


@both_checks
@pytest.mark.parametrize("frame", ["@", "So it is @.", r"\boxed{@}"])
def test_every_spelling_earns_its_value_and_none_of_its_parts(name, frame):
    for value, spellings in SPELLINGS.items():
        for spelling in spellings.split("; "):
            text = frame.replace("@", spelling) if spelling[0] != "—" or "{" not in frame else spelling
            assert (check(name, text, value), check(name, value, text)) == (1, 1), text
            parts = [part for part in re.findall(r"\d+", spelling) if int(part) != Fraction(value)]
            assert "%" in spelling or check(name, text, parts or ["7"]) == 0, text


@both_checks
@pytest.mark.parametrize(
    ("reply", "answer", "reward"),
    [
        ("0.3", 0.1 + 0.2, 1),
        ("0.1", 100.1 - 100, 1),
        ("3", 0.3 / 0.1, 1),
        ("0.30000000000000004", "0.3", 1),  # as a calculator gives it
        ("1/3", 1 / 3, 1),
        ("1234.56", np.float32(1234.56), 1),
        ("1234.57", np.float32(1234.56), 0),
        ("16777217", 16777216.0, 0),
        ("0.0000001", "0.0000002", 0),
        ("0", 1e-9, 0),
        ("1.0000001", 1, 0),
        ("0.333334", "1/3", 0),
        ("3.14159265358979323847", "3.14159265358979323846", 0),
        ("12345678901234567891", 12345678901234567890, 0),
        ("4.5", Decimal("4.50"), 1),
        ("It is 3,5", "3.5", 1),
        ("It is 3,5", "5", 0),
        ("It is 0,125", "125", 0),
        ("It is 2 million 500 thousand", 500_000, 0),
        ("50%", 50, 1),
        ("12.5 percent", 12.5, 1),
        ("0.5%", "50%", 0),
        ("0.5%", "0.5%", 1),
        ("18", "First 9 and 2 are multiplied. So she has 18 dollars.", 1),
    ],
)
def test_rounding_and_the_noise_of_floats(name, reply, answer, reward):
    assert check(name, reply, answer) == reward


@given(st.integers(-(10**6), 10**6), st.integers(1, 999))
def test_a_quotient_that_was_stored_as_a_float_pays_its_fraction_and_not_the_next(above, below):
    replies = [f"{above}/{below}", f"{above + 1}/{below}"]
    assert [check("final_number", reply, above / below) for reply in replies] == [1, 0]


@given(st.text("0123456789 .,'/-+%e^{}\\$½×", max_size=30), st.text("0123456789.,/%-e ", max_size=25))
def test_any_jumble_gets_a_verdict(reply, answer):
    assert check("final_number", reply, answer) in (0, 1, None)


@both_checks
@pytest.mark.parametrize(
    ("reply", "answer", "reward", "reason"),
    [
        ("1/3", "0.33", 0, "only after rounding"),
        ("3.14", 3.14159, 0, "only after rounding"),
        ("0.5%", 0.5, 0, "a share or a percentage"),
        ("3", "She has 18 dollars after 3 days.", None, "several numbers"),
        ("3.5", "It is 3,5", None, "decimal point"),
        ("12345678901234567000", 12345678901234567890.0, None, "lost its last digits"),
        ("5", {"inputs": [1], "outputs": [5]}, None, "none of the keys"),
        ("5", "nobody knows", None, "no answer of the kind"),
    ],
)
def test_doubt_is_never_paid_and_is_reported(name, reply, answer, reward, reason, messages):
    assert check(name, reply, answer) == reward
    assert name in messages.text and reason in messages.text and repr(answer) in messages.text


def test_a_clear_verdict_is_not_reported(messages):
    rows = [("0.33", ["1/3", "0.33"], 1), ("0.4", "1/3", 0), ("5", None, None), ("5", [], None)]
    assert [check("final_number", reply, answer) for reply, answer, _ in rows] == [row[2] for row in rows]
    assert not messages.text


@needs_math
@pytest.mark.parametrize(
    ("reply", "answer", "reward"),
    [
        (r"\frac{1}{2^{100}}", r"\frac{1}{2^{101}}", 0),
        (r"\frac{1}{2004!}", r"\frac{1}{2006!}", 0),
        (r"\sqrt{2}/10^{30}", r"\sqrt{3}/10^{30}", 0),
        ("(0.0000001, 1)", "(0.0000002, 1)", 0),
        ("x = 1.0000001", "1", 0),
        ("x = 123456.0", r"\frac{617282}{5}", 0),
        ("1.41", r"\sqrt{2}", 0),
        ("1,2", "1.2", 0),
        ("1.414214", r"\sqrt{2}", 1),
        ("(0.333333, 0.5)", r"(\frac13, \frac12)", 1),
        (r"2\pi", 6.283185307179586, 1),
        ("0.1x", r"\frac{x}{10}", 1),
        ("2^{10}", 1024.0, 1),
        ("5,3", "3, 5", 1),
        ("x = 0.5", "50%", 1),
    ],
)
def test_expressions_are_compared_exactly(reply, answer, reward):
    assert check("math_answer", rf"\boxed{{{reply}}}", answer) == reward


def test_exact_match_reads_a_cell_that_is_no_text_by_its_value():
    right = [("4", 4.0), ("4.0", 4), ("0.3", 0.1 + 0.2), ("1e-07", 1e-7), ("true", True), ("4", np.int64(4))]
    wrong = [("4.0", "4"), ("7", "007"), ("007", 7), ("8/2", 4), ("It is 4", 4), ("1", True)]
    assert [check("exact_match", *pair) for pair in right + wrong] == [1] * len(right) + [0] * len(wrong)


@pytest.mark.parametrize("name", ["exact_match", "final_number"])
@pytest.mark.parametrize(
    "answer",
    [
        {"target": ["7", "42"]},
        {"target": np.array(["7", "42"], dtype=object), "style": "3"},
        {"target": 42, "numbers": [3, 14]},
        {"value": "7", "aliases": ["42"], "type": "3"},
        {"text": ["42"], "answer_start": [3]},
        {"ground_truth": {"target": ["42"]}},
        [{"role": "user", "content": "3"}, {"role": "assistant", "content": [{"type": "text", "text": "42"}]}],
        np.array([7, 42]),
    ],
)
def test_answers_are_found_inside_objects(name, answer):
    assert [check(name, reply, answer) for reply in ("42", "3")] == [1, 0]
