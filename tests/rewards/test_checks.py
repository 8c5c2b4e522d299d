# ruff: noqa: RUF001
import re
from decimal import Decimal
from importlib.util import find_spec

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import coati.rewards
from coati.rewards import expressions, final_number, math_answer
from tests.support.runs import PUBLIC_DATA, read_rows

needs_math = pytest.mark.skipif(not find_spec("math_verify"), reason="math-verify is absent")


def check(name, reply, answer):
    return getattr(coati.rewards, name)(prompts=[""], completions=[reply], answer=[answer])[0]


@pytest.mark.parametrize(
    ("reply", "answer", "reward"),
    [
        ("3 and 4 make 7.", "7", 1),
        ("7, or maybe 8", "7", 0),
        ("It is 17", "7", 0),
        ("It costs $1,200.50.", 1200.5, 1),
        ("one of 1,2,3", 3, 1),
        ("pages 10-3", 3, 1),
        ("so x = -3", 3, 0),
        ("down to -$3", "#### -3", 1),
        ("#### 18\nThat took 3 steps.", "2 * 9\n#### 18", 1),
        ("#### 1. Add them\nThat gives 5", 5, 1),
        (r"\boxed{\frac{1}{4}} of the 8", ".25", 1),
        (r"\boxed{\$1{,}000}", 1000, 1),
        ("0.0000001", 1e-7, 1),
        ("none: 0", 0, 1),
        ("1/0", 1, 0),
        pytest.param("9" * 5000, 9, 0, id="huge"),
        ("", 0, 0),
        ("5", "five", None),
        ("5", float("nan"), None),
    ],
)
def test_final_number(reply, answer, reward):
    assert check("final_number", reply, answer) == reward


@given(st.decimals(-(10**12), 10**12, places=2), st.sampled_from(["{:f}", "{:,f}", "{:.4f}"]), st.text())
def test_final_number_reads_a_number_however_it_is_written(number, style, before):
    assume("<think" not in before and "box" not in before and "####" not in before)
    reply = f"{before} so it is {style.format(number)}."
    assert [check("final_number", reply, str(number + Decimal(off))) for off in ("0", "0.01")] == [1, 0]


def test_exact_match_forgives_only_the_space_around_a_reply():
    assert [check("exact_match", reply, "Paris") for reply in (" Paris\n", "paris", "Paris.", "")] == [1, 0, 0, 0]
    assert check("exact_match", "NYC", ["New York", "NYC"]) == check("exact_match", "4", 4) == 1
    assert check("exact_match", "Yes", [{"role": "assistant", "content": "Yes"}]) == 1


@pytest.mark.skipif(not (PUBLIC_DATA / "gsm8k").exists(), reason="the public data is absent")
def test_final_number_on_gsm8k():
    rows = read_rows(PUBLIC_DATA / "gsm8k/train-first3000.jsonl")
    assert len(rows) == 3000
    for row in rows:
        working, _, written = row["answer"].rpartition("#### ")
        number = int(written.replace(",", ""))
        right = [row["answer"], f"{working}So it is {number:,}.", f"\\boxed{{{number}}}\n{working}"]
        wrong = [f"{working}#### {number + 1}", f"Not {number}, but {number * 10 + 1}.", "I do not know."]
        assert [check("final_number", reply, row["answer"]) for reply in right + wrong] == [1, 1, 1, 0, 0, 0], row


# Each holds a 4 and a 6, and is neither.
EXPRESSIONS = r"""4\sqrt{6}; \sqrt{4}+6; 4^{6}; 4^6; 4**6; \frac{4\pi}{6}; \frac{6}{4x}; (4,6); [4, 6]; \{4,6\}; 4+6
    4 - 6; 4 \times 6; 4 x 6; 4*6; 4:6; 4.4.6; 4 or 6; 4 \pm 6; 4x+6; 4 < x < 6; \log_4 6; 4e6; 4 600; 4.\overline{6}
    4-6; 4 1/6; 4\frac{1}{6}; \binom{6}{4}; 4\cdot 10^{6}; 4/6; 4,6; f(4)(6); 4×6; 4 to 6"""
# Each holds only a 6.
NEAR_MISSES = r"""6\pi; 6π; 6 pi; 6x; 6 x; 6i; 6k; 6²; 6½; 6 million; 6\text{ million}; 6 squared; \sqrt6; \sqrt 6; √6
    sqrt(6); x^6; x_6; x6; -6; −6; –6; - 6; -(6); negative 6; x > 6; x \le 6; x ≠ 6; x != 6; not 6; \frac{x}{6}; 6/x
    \frac{6}{x}; (6, y); (6)^n; 6 + x; \pm 6; 6 or more; more than 6; 6.\overline{x}; 6 and a half"""
FRAMES = ["@", "The answer is @.", "So we get $@$", r"\boxed{@}", "#### @", r"\(@\)", "**@**", "<answer>@</answer>"]


@pytest.mark.parametrize("frame", FRAMES)
def test_final_number_never_takes_a_part_for_the_whole(frame):
    assert check("final_number", frame.replace("@", "6"), 6) == check("final_number", "6", frame.replace("@", "6")) == 1
    texts = [frame.replace("@", part) for part in re.split(r"; |\n +", f"{EXPRESSIONS}; {NEAR_MISSES}")]
    assert [text for text in texts if check("final_number", text, [4, 6])] == []
    assert [text for text in texts if check("final_number", "6", text) or check("final_number", "4", text)] == []


@pytest.mark.parametrize("name", ["final_number", pytest.param("math_answer", marks=needs_math)])
def test_answers_as_models_write_them(name):
    right = {
        r"\boxed{2\frac{1}{4}}": 2.25,
        r"\boxed{12,\!500}": 12500,
        r"\boxed{\dfrac18}": 0.125,
        r"\boxed{-\frac{1}{2}}": -0.5,
        r"\boxed{n = 8} in 2 tries": 8,
        r"\boxed{8 \text{ cm}^2}": 8,
        r"\boxed{\textbf{8}}": 8,
        r"\boxed{30^\circ}": 30,
        r"\boxed{3}, no: \boxed{8}": 8,
        "#### **21** after 4 weeks": 21,
        "<think>It is 3.</think> So 8 apples.": 8,
        "It is 3.</think> So 8kg.": 8,
        "She earns $8/hour": 8,
        "So 5 + 3 = 8": 8,
        "It is 8!": 8,
        "She has 5+3 = $<<5+3=8>>8 left.": 8,
    }
    assert [reply for reply, answer in right.items() if check(name, reply, answer) != 1] == []
    assert [reply for reply, answer in right.items() if check(name, reply, [answer + 1, 2, 3, 4]) != 0] == []
    unfinished = ["<think>So 8", r"<think>\boxed{8}</think> I give up.", r"\boxed{8", r"8 \boxed{}", r"\boxed{8!}", ""]
    assert [check(name, reply, 8) for reply in unfinished] == [0] * len(unfinished)


def test_only_what_the_model_concludes_counts():
    thought = [{"role": "assistant", "reasoning_content": "8", "content": ""}]
    told = [{"role": "assistant", "content": None}, {"role": "tool", "content": "8"}]
    said = [*told, {"role": "assistant", "content": "8"}]
    prompts, completions = [[], [], [], "Q <think>\n", "Q <think>"], [thought, told, said, "8", "3</think>8"]
    assert final_number(prompts=prompts, completions=completions, solution=["8"] * 5) == [0, 0, 1, 0, 1]
    with pytest.raises(coati.UserError, match="needs the right answer"):
        final_number(prompts=[""], completions=["8"], result=["8"])


@needs_math
def test_math_answer_compares_expressions():
    cases = [
        (r"\boxed{\sqrt{20}}", r"2\sqrt{5}", 1),
        (r"It is $\frac{\pi}{3}$.", r"Thus \boxed{\pi/3}.", 1),
        (r"\boxed{(x+1)^2}", "$x^2+2x+1$", 1),
        (r"\boxed{(1,7)}", "(1, 7)", 1),
        (r"\boxed{(2,7)}", "(1, 7)", 0),
        (r"\boxed{5}", r"2\sqrt{5}", 0),
        (r"It is 2\sqrt{5}", ["2", "5"], 0),
        (r"\boxed{3^{4}}", "3", 0),
        ("5", "nobody knows", None),
    ]
    replies, answers, rewards = zip(*cases, strict=True)
    assert math_answer(prompts=replies, completions=replies, answer=answers) == list(rewards)


@needs_math
def test_math_answer_gives_up_on_an_expression_that_never_ends(monkeypatch):
    assert check("math_answer", r"\boxed{9^{2}}", "81") == 1
    monkeypatch.setattr(expressions, "MATH_SECONDS", 1)
    assert check("math_answer", r"\boxed{9^{9^{9^{9}}}}", "81") == 0
