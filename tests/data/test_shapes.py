import json

import pytest

from coati import UserError
from coati.data import Record, Turn, as_answer, as_pair, as_pairs, as_prompt, as_texts
from tests.support.files import read

ASK, GOOD, BAD = ({"role": r, "content": c} for r, c in [("user", "Q"), ("assistant", "A"), ("assistant", "B")])


@pytest.mark.parametrize(
    ("row", "style"),
    [
        ({"prompt": "Q", "completion": "A"}, "plain"),
        ({"prompt": [ASK], "completion": [GOOD]}, "dialogue"),
        ({"instruction": "Q", "input": "", "output": "A", "prompt": "### already templated"}, "dialogue"),
        ({"question": "Q", "answer": "A"}, "dialogue"),
        ({"messages": [ASK, GOOD]}, "dialogue"),
        ({"messages": [ASK], "response": "A"}, "dialogue"),
        ({"messages": [{"role": "user", "content": [{"type": "text", "text": "Q"}]}, GOOD]}, "dialogue"),
        ({"question": "Q", "responses": ["B", "A"], "scores": [0, 1]}, "dialogue"),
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
        {"chosen": [ASK, GOOD], "rejected": [ASK, BAD]},
        {"prompt": [ASK], "chosen": [ASK, GOOD], "rejected": [ASK, BAD]},
        {"prompt": "Q", "chosen": [ASK, GOOD], "rejected": [ASK, BAD], "messages": [ASK, GOOD]},
        {
            "conversations": [{"from": "human", "value": "Q"}],
            "chosen": {"from": "gpt", "value": "A"},
            "rejected": {"from": "gpt", "value": "B"},
        },
        {"chosen": "\n\nHuman: Q\n\nAssistant: A", "rejected": "\n\nHuman: Q\n\nAssistant: B"},
        {"prompt": "\n\nHuman: Q\n\nAssistant:", "response": " A", "chosen": " A", "rejected": " B"},
    ],
)
def test_pairs_hold_their_prompt_once(row):
    assert [side.messages for side in as_pair(Record(row, "here"))] == [[ASK, GOOD], [ASK, BAD]]
    assert as_prompt(Record(row, "here")).conversation.messages == [ASK]


def test_an_instruction_keeps_its_input_and_system_prompt():
    turns = as_answer(Record({"system": "S", "instruction": "Q", "input": "I", "output": 42}, "here")).turns
    assert turns == (Turn("system", "S"), Turn("user", "Q\n\nI"), Turn("assistant", "42"))


def test_earlier_exchanges_and_system_turns_are_kept():
    alpaca = {"system": "S", "history": [["P", "B"]], "instruction": "Q", "output": "A"}
    messages = [{"role": "system", "content": "S"}, {"role": "user", "content": "P"}, BAD, ASK, GOOD]
    for row in (alpaca, {"messages": messages}, {"prompt": messages[:-1], "completion": "A"}):
        assert as_answer(Record(row, "here")).messages == messages
        assert as_prompt(Record(row, "here")).conversation.messages == messages[:-1]


def test_the_prompt_of_two_bare_texts_is_the_words_that_they_share():
    row = {"chosen": "The film was great", "rejected": "The film was grim"}
    assert as_prompt(Record(row, "here")).conversation.turns == (Turn("user", "The film was"),)


@pytest.mark.parametrize(
    ("columns", "wanted"),
    [
        ({"ranked": ["a", "b", "c"]}, ["ab", "ac", "bc"]),
        ({"responses": ["b", "c", "a"], "ranks": [2, 3, 1]}, ["ab", "ac", "bc"]),
        ({"responses": '["b", "c", "a"]', "scores": "[0.5, 0.5, 9]"}, ["ab", "ac"]),
        ({"answers": [{"answer": "b", "rank": 2}, {"answer": "a", "rank": 1}]}, ["ab"]),
        ({"completions": [{"response": "b", "overall_score": 2}, {"response": "a", "overall_score": 10}]}, ["ab"]),
        ({"responses": ["a", "b"], "scores": [1, 1]}, []),
    ],
)
def test_a_ranked_list_gives_each_two_answers_that_are_not_tied(columns, wanted):
    pairs = as_pairs(Record({"prompt": "Q", **columns}, "here"))
    assert [[[turn.content for turn in side.turns] for side in pair] for pair in pairs] == [
        [["Q", good], ["Q", bad]] for good, bad in wanted
    ]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": [{"role": "cat", "content": "a"}]}, "the role 'cat'"),
        ({"messages": "Hello"}, "must be a list of messages"),
        ({"messages": str([ASK])}, "as Python prints them"),
        ({"messages": json.dumps([ASK])[:-1]}, "invalid JSON"),
        ({"messages": [ASK, GOOD | {"tool_calls": [{"arguments": {}}]}]}, "has no name"),
        ({"messages": [{"role": "user", "content": [{"type": "file"}]}]}, "not text"),
        ({"question": "Q", "answer": True}, "must hold text, not bool"),
        ({"prompt": "Q", "responses": ["a", "b"], "scores": [1]}, "a number for each answer"),
        ({"prompt": "Q", "responses": ["a", "b"], "ranking": [1, 0]}, "columns.ranks=ranking"),
    ],
)
def test_what_could_be_misread_is_refused(row, message):
    with pytest.raises(UserError, match=f"^here: .*{message}"):
        as_answer(Record(row, "here"))


CALL = {"type": "function", "function": {"name": "forecast", "arguments": {"city": "Oslo"}}}
SCHEMA = {"name": "forecast", "parameters": {"type": "object"}}
AS_TEXT = {"name": "forecast", "arguments": '{"city": "Oslo"}'}


@pytest.mark.parametrize(
    ("call", "result", "columns"),
    [
        (
            {"role": "assistant", "content": None, "tool_calls": [{"type": "function", "function": AS_TEXT}]},
            {"role": "tool", "content": '{"rain": true}'},
            {"tools": [{"type": "function", "function": SCHEMA}]},
        ),
        (
            {"role": "assistant", "function_call": AS_TEXT},
            {"role": "function", "content": {"rain": True}},
            {"functions": [SCHEMA]},
        ),
        (
            {"from": "function_call", "value": json.dumps(CALL["function"])},
            {"from": "observation", "value": '{"rain": true}'},
            {"tools": json.dumps([SCHEMA])},
        ),
    ],
)
def test_tool_rows_of_openai_and_sharegpt_read_alike(call, result, columns):
    [conversation] = read([{"messages": [ASK, call, result, GOOD], **columns}])
    called, told = GOOD | {"content": "", "tool_calls": [CALL]}, {"role": "tool", "content": '{"rain": true}'}
    assert conversation.messages == [ASK, called, told, GOOD]
    assert list(conversation.tools) == [{"type": "function", "function": SCHEMA}]
    assert [turn.is_trained for turn in conversation.turns] == [False, True, False, True]


def test_a_tools_column_without_schemas_stays_a_column():
    record = Record({"prompt": "Q", "tools": ["hammer"]}, "here")
    prompt = as_prompt(record)
    assert not prompt.conversation.tools and prompt.columns == {"tools": ["hammer"]} and "'tools'" in str(record.notes)


@pytest.mark.parametrize(
    "answer",
    [
        *(GOOD | {key: "R"} for key in ("reasoning_content", "thinking", "reasoning")),
        GOOD | {"content": [{"type": "thinking", "thinking": "R"}, {"type": "text", "text": "A"}]},
    ],
)
def test_messages_keep_their_reasoning_and_other_keys(answer):
    [conversation] = read([{"messages": [ASK | {"name": "Ada", "tool_calls": None}, answer]}])
    assert conversation.messages == [ASK | {"name": "Ada"}, GOOD | {"reasoning_content": "R"}]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [ASK, GOOD], "videos": ["cat.mp4"]},
        {"prompt": "Q", "completion": "A", "Audio": {"bytes": b"RIFF"}},
        {"messages": [ASK | {"audios": ["cat.wav"]}, GOOD]},
        {"messages": [ASK | {"content": [{"type": "video"}, {"type": "text", "text": "Q"}]}, GOOD]},
        {"messages": [ASK | {"content": [{"type": "input_audio", "input_audio": {"data": ""}}]}, GOOD]},
        {"messages": [ASK, {"role": "tool", "content": [{"type": "audio"}]}, GOOD]},
    ],
)
@pytest.mark.parametrize("recognise", [as_answer, as_prompt])
def test_video_and_audio_are_refused(row, recognise):
    with pytest.raises(UserError, match="no video or audio"):
        recognise(Record(row, "here"))
    assert recognise(Record({"messages": [ASK, GOOD], "images": [], "videos": []}, "here"))


@pytest.mark.parametrize(
    ("sides", "wanted"),
    [
        (("No", "Nothing happened.", "Nobody came."), ["Nothing happened.", "Nobody came."]),
        (("The sky is", "The sky is blue.", "The sky is green."), [" blue.", " green."]),
        (("Why?", "Why?Because.", "Why?So."), ["Because.", "So."]),
    ],
)
def test_only_whole_words_count_as_a_repeated_prompt(sides, wanted):
    pair = as_pair(Record(dict(zip(("prompt", "chosen", "rejected"), sides, strict=True)), "here"))
    assert [[turn.content for turn in side.turns] for side in pair] == [[sides[0], answer] for answer in wanted]


@pytest.mark.parametrize(("prompt", "wanted"), [("Q", "Q\n\nI"), ([ASK], "Q\n\nI"), ("Q: I", "Q: I")])
def test_input_beside_prompt_reaches_the_model_once(prompt, wanted):
    record = Record({"prompt": prompt, "input": "I", "completion": "A", "chosen": "A", "rejected": "B"}, "here")
    assert {item.turns[0].content for item in (as_answer(record), *as_pair(record))} == {wanted}


def test_in_rl_input_beside_prompt_is_for_the_reward():
    record = Record({"prompt": "Q", "input": "I"}, "here")
    prompt = as_prompt(record)
    assert prompt.conversation.messages == [ASK] and prompt.columns == {"input": "I"} and "'input'" in str(record.notes)


@pytest.mark.parametrize(("label", "is_trained"), [(False, False), ("FALSE", False), (True, True), ("spam", True)])
def test_an_answer_labelled_false_is_not_trained_but_is_scored(label, is_trained):
    record = Record({"prompt": "Q", "completion": "A", "label": label}, "here")
    assert as_answer(record).turns[-1].is_trained == is_trained
    assert as_texts(record).named["score"].messages == [ASK, GOOD]
    assert as_answer(Record({"text": "A", "label": label}, "here")).turns[-1].is_trained


def test_a_transcript_keeps_the_start_of_its_answer():
    record = Record({"prompt": "\n\nHuman: Q\n\nAssistant: Well,", "completion": " A"}, "here")
    assert as_prompt(record).conversation.messages == [ASK, GOOD | {"content": "Well,"}]
    assert as_answer(record).turns[-1] == Turn("assistant", "Well, A", prefill=5)
