import json

import pytest

from coati.data import Record, as_answer, as_pair, as_prompt

ASK, GOOD, BAD = ({"role": r, "content": c} for r, c in [("user", "Q"), ("assistant", "A"), ("assistant", "B")])


@pytest.mark.parametrize(
    ("row", "style"),
    [
        ({"prompt": "Q", "completion": "A"}, "plain"),
        ({"prompt": [ASK], "completion": [GOOD]}, "dialogue"),
        ({"instruction": "Q", "input": "", "output": "A", "prompt": "### already templated"}, "dialogue"),
        ({"question": "Q", "answer": "A"}, "dialogue"),
        ({"messages": [ASK, GOOD]}, "dialogue"),
        ({"messages": json.dumps([ASK, GOOD])}, "dialogue"),
        ({"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]}, "dialogue"),
        ({"text": "\n\nHuman: Q\n\nAssistant: A"}, "transcript"),
    ],
)
def test_answers_and_their_prompts(row, style):
    conversation = as_answer(Record(row, "here"))
    assert (conversation.messages, conversation.style) == ([ASK, GOOD], style)
    assert as_prompt(Record(row, "here")).conversation.messages == [ASK]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Q", "chosen": "A", "rejected": "B"},
        {"prompt": [ASK], "chosen": [GOOD], "rejected": [BAD]},
        {"prompt": "Q", "chosen": [ASK, GOOD], "rejected": [ASK, BAD]},
        {"chosen": "\n\nHuman: Q\n\nAssistant: A", "rejected": "\n\nHuman: Q\n\nAssistant: B"},
        {"prompt": "\n\nHuman: Q\n\nAssistant:", "response": " A", "chosen": " A", "rejected": " B"},
    ],
)
def test_pairs_hold_their_prompt_once(row):
    assert [side.messages for side in as_pair(Record(row, "here"))] == [[ASK, GOOD], [ASK, BAD]]
    assert as_prompt(Record(row, "here")).conversation.messages == [ASK]


def test_an_instruction_keeps_its_input_and_system_prompt():
    turns = as_answer(Record({"system": "S", "instruction": "Q", "input": "I", "output": 42}, "here")).turns
    assert turns == (("system", "S"), ("user", "Q\n\nI"), ("assistant", "42"))
