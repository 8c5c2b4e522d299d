from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from coati.data import EncodedPrompt, Prompt
from coati.rewards import AnswerCheck, Trajectory
from tests.support.runs import PUBLIC_DATA, read_rows


def check(name, reply, answer):
    prompt = EncodedPrompt(Prompt(None, "", {"answer": answer}), None, [])
    return AnswerCheck(name, ["answer"])([Trajectory(prompt, [], reply)])[0]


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
