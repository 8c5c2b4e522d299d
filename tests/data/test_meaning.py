"""What is trained is what the row means, however it was saved."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from coati import UserError
from coati.data import as_pairs, as_prompt
from coati.data.shapes import answer_of, as_feedback
from coati.data.sources import files_of
from tests.support.files import columns, lines, parquet, read, saved, table, texts


def said(*contents, first="user"):
    roles = ("user", "assistant") if first == "user" else ("assistant", "user")
    return [{"role": roles[index % 2], "content": text} for index, text in enumerate(contents)]


def trained(conversation):
    return [turn.content for turn in conversation.turns if turn.is_trained]


EARLIER = said("Hello.", "Go away.", "Which bird?")
HERON, COW = (said(text, first="assistant") for text in ("A heron.", "A cow."))


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": EARLIER, "completion": HERON},
        {"prompt": EARLIER, "completion": "A heron."},
        {"prompt": EARLIER, "completion": EARLIER + HERON},
        {"prompt": EARLIER[:2], "completion": EARLIER[2:] + HERON},
        {"question": EARLIER, "answer": "A heron."},
        {"prompt": "\n\nHuman: Hello.\n\nAssistant: Go away.\n\nHuman: Which?\n\nAssistant:", "response": " A heron."},
        {"prompt": EARLIER, "completions": ["A cow.", "A heron."], "scores": [0, 1]},
        {"prompt": EARLIER, "chosen": EARLIER + HERON, "rejected": EARLIER + COW},
        {"messages": EARLIER, "completion": "A heron."},
        {"conversations": EARLIER, "chosen": HERON[0], "rejected": COW[0]},
        {"input": {"messages": EARLIER}, "preferred_output": HERON, "non_preferred_output": COW},
        {"context": EARLIER, "response1": "A cow.", "response2": "A heron.", "overall_preference": 2},
    ],
)
def test_assistant_turns_inside_a_prompt_are_only_read(row):
    [conversation] = read([row])
    assert trained(conversation) == ["A heron."] and conversation.turns[1].content == "Go away."


@pytest.mark.parametrize(
    "row",
    [
        {"messages": EARLIER + HERON},
        {"instruction": "Which bird?", "history": [["Hello.", "Go away."]], "output": "A heron."},
        {"prompt": EARLIER, "completion": said("Go away.", "Please.", "A heron.", first="assistant")},
    ],
)
def test_assistant_turns_outside_a_prompt_are_trained(row):
    assert trained(read([row])[0]) == ["Go away.", "A heron."]


def test_a_label_is_about_a_whole_completion_or_the_last_answer_of_messages():
    side = said("Where?", "By the lake.", "A heron.", first="assistant")
    rows = [{"prompt": EARLIER, "completion": side, "label": True}, {"messages": EARLIER + side, "label": True}]
    assert [trained(answer_of(item)) for item in read(rows, as_feedback)] == [["Where?", "A heron."], ["A heron."]]


GENERATED = [
    {"prompt": "7 + 5?", "completions": ["It is", "12.", "13."], "scores": [2, 1, 0], "ended": [False, True, True]},
    {"prompt": "7 + 6?", "completions": ["It is"], "scores": [1], "ended": [False]},
    {"prompt": "7 + 7?", "completions": ["?", "It is", "14."], "scores": [None, 1, 1], "ended": [True, False, True]},
    {"prompt": "7 + 8?", "completion": "It is", "ended": False},
]


def test_a_reply_that_was_cut_off_is_left_out_and_counted(tmp_path, messages):
    assert texts(GENERATED) == [["7 + 5?", "12."], ["7 + 7?", "14."]]
    assert "in 2 rows some answers were cut off" in messages.text and "in 2 rows no answer has ended" in messages.text
    assert [[trained(side) for side in pair] for pair in read(GENERATED, as_pairs)] == [[["12."], ["13."]]]
    assert not read(GENERATED, min_score=2) and len(read(GENERATED, as_prompt)) == 4
    assert not read([GENERATED[3] | {"label": True}], as_feedback)
    cells = [{key: value if key == "prompt" else json.dumps(value) for key, value in GENERATED[0].items()}]
    assert texts(saved(tmp_path / "a.csv", table(cells))) == [["7 + 5?", "12."]]


def test_an_ended_column_that_means_something_else_changes_nothing():
    rows = [{"prompt": "When?", "completion": "In May.", "ended": "1945"}, {"text": "An auction.", "ended": False}]
    assert len(read(rows)) == 2
    with pytest.raises(UserError, match="true or false for each answer"):
        read([GENERATED[0] | {"ended": [True]}])


def call_row(name, properties, **arguments):
    schema = {"name": name, "description": "Look up.", "parameters": {"type": "object", "properties": properties}}
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    messages = [*said("Look it up."), {"role": "assistant", "content": "", "tool_calls": [call]}]
    return {"messages": messages, "tools": [{"type": "function", "function": schema}]}


CALLS = [
    call_row("weather", {"town": {"type": "string"}, "n": {"type": "integer"}}, town="Millbrook", n=3),
    call_row("stock", {"item": {"type": "string", "enum": ["nails"]}, "n": {"type": "number"}}, item="nails", n=2.5),
    call_row("time", {"town": {"type": "string"}}),
]


WITH_JSON = "4.7"  # the first release of `datasets` that can write its Json type


def spelled(dataset):
    """As JSON, in which 3 and 3.0 differ."""
    return [json.dumps([item.messages, item.tools], sort_keys=True) for item in read(dataset)]


@pytest.mark.parametrize("options", [{}, {"on_mixed_types": "use_json"}], ids=["structs", "json"])
def test_calls_and_tools_are_the_same_after_any_way_through_arrow(tmp_path, options):
    datasets = pytest.importorskip("datasets", minversion=WITH_JSON if options else None)
    dataset = datasets.Dataset.from_list(CALLS, **options)
    dataset.to_parquet(tmp_path / "a.parquet")
    dataset.to_json(tmp_path / "a.jsonl")
    dataset.save_to_disk(tmp_path / "saved")
    for source in (dataset, dataset.to_iterable_dataset(), *tmp_path.iterdir(), dataset.to_list()):
        assert spelled(source) == spelled(CALLS)


def test_a_null_that_was_meant_stays(tmp_path):
    datasets = pytest.importorskip("datasets", minversion=WITH_JSON)
    properties = {"town": {"type": ["string", "null"], "default": None}, "default": {"type": "string"}}
    rows = [call_row("weather", properties, town=None), CALLS[1]]
    datasets.Dataset.from_list(rows, on_mixed_types="use_json").to_parquet(tmp_path / "a.parquet")
    for source in (rows, tmp_path / "a.parquet"):
        conversation = read(source)[0]
        assert conversation.turns[1].tool_calls[0]["function"]["arguments"] == {"town": None}
        assert conversation.tools[0]["function"]["parameters"]["properties"] == properties


_LEAVES = st.fixed_dictionaries({"id": st.integers(0, 9)}, optional={"a": st.text("ab"), "b": st.booleans()})
_OBJECTS = st.fixed_dictionaries({"hint": st.none()}, optional={"one": _LEAVES, "many": st.lists(_LEAVES, max_size=3)})


@given(st.lists(_OBJECTS, min_size=1, max_size=4))
def test_nested_columns_come_back_from_parquet_as_they_were(tmp_path_factory, objects):
    rows = [{"prompt": "Hi.", "info": info} for info in objects]
    assert columns(saved(tmp_path_factory.mktemp("rows") / "a.parquet", parquet(rows))) == rows


def test_parquets_maps_are_objects_and_its_bad_json_is_a_bad_row(tmp_path):
    import pyarrow
    import pyarrow.parquet

    counts = pyarrow.array([{"a": 1}, {}], pyarrow.map_(pyarrow.string(), pyarrow.int64()))
    info = pyarrow.array(['{"b": [2]}', "{"], pyarrow.json_())
    pyarrow.parquet.write_table(
        pyarrow.table({"prompt": ["a", "b"], "n": counts, "info": info}), tmp_path / "a.parquet"
    )
    with pytest.raises(UserError, match="row 2: a value of the Json type is invalid"):
        read(tmp_path / "a.parquet", as_prompt)
    [prompt] = read(tmp_path / "a.parquet", as_prompt, skip_bad_rows=True)
    assert prompt.columns == {"n": {"a": 1}, "info": {"b": [2]}}


def test_a_list_of_paths_is_several_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saved(Path("trees.jsonl"), lines([{"text": "An oak."}]))
    saved(Path("my data/test birds.csv"), "text\nA heron.")
    oak, heron = ["An oak."], ["A heron."]
    assert texts(["trees.jsonl", "my data/test birds.csv", "trees.jsonl"]) == [oak, heron, oak]
    assert texts((Path("my data/test birds.csv"), "*.jsonl")) == [heron, oak]
    assert texts({"train": ["trees.jsonl"], "test": ["my data/*"]}, split="test") == [heron]
    assert files_of(["trees.jsonl", "my data/*"]) == [Path("trees.jsonl"), Path("my data/test birds.csv")]
    for wrong, message in (
        (["trees.jsonl", "birds.jsnol"], "birds.jsnol: there is no such file"),
        (["a.jsonl", "b.jsonl"], "a.jsonl: there is no such file"),
        (["owner/one", "owner/two"], "there is no such file"),
        (["my data"], "is a folder"),
    ):
        with pytest.raises(UserError, match=message):
            read(wrong)
    assert texts(["Open notes.txt", "and/or", "a\0b"]) == [["Open notes.txt"], ["and/or"], ["a\0b"]]
