"""`coati data`."""

import json
import sys

import pytest
from transformers import AutoTokenizer

from coati.cli import main
from tests.support.files import lines, saved
from tests.support.runs import ROOT, run

ASK, GOOD, BAD = ({"role": r, "content": c} for r, c in [("user", "Où?"), ("assistant", "Here"), ("assistant", "No")])
TOOL = {"type": "function", "function": {"name": "look", "arguments": {}}}
CALL = {"role": "assistant", "content": "", "reasoning_content": "Hm", "tool_calls": [TOOL]}


@pytest.fixture
def show(tmp_path, capsys):
    def show(rows, *flags):
        main(["data", str(saved(tmp_path / "a.jsonl", lines(rows))), *map(str, flags)])
        out, err = capsys.readouterr()
        return list(map(json.loads, out.splitlines())), err

    return show


@pytest.mark.parametrize(
    ("task", "row", "shown"),
    [
        ("sft", {"question": "Où?", "answer": "Here", "id": 1}, {"messages": [ASK, GOOD]}),
        ("sft", {"Prompt": "a", "response": " b"}, {"prompt": "a", "completion": " b"}),
        ("sft", "a", {"text": "a"}),
        ("reward", {"query": "Où?", "ranked": ["Here", "No"]}, {"chosen": [ASK, GOOD], "rejected": [ASK, BAD]}),
        ("reward", {"prompt": "a", "ranked": ["b", "c"]}, {"prompt": "a", "chosen": "b", "rejected": "c"}),
        ("reward", {"chosen": "b", "rejected": "c"}, {"chosen": "b", "rejected": "c"}),
        ("prompts", {"messages": [ASK, GOOD]}, {"prompt": [ASK]}),
        ("prompts", {"text": "a"}, {"prompt": "a"}),
        (
            "prompts",
            {"prompt": [ASK, GOOD], "chat_template_kwargs": '{"a": 1}'},
            {"prompt": [ASK, GOOD], "chat_template_kwargs": {"a": 1}},
        ),
        ("sft", {"prompt": [ASK, GOOD], "completion": "No"}, {"prompt": [ASK, GOOD], "completion": [BAD]}),
        ("sft", {"messages": [ASK, CALL], "tools": [TOOL["function"]]}, {"messages": [ASK, CALL], "tools": [TOOL]}),
    ],
)
def test_rows_are_shown_in_a_shape_that_reads_the_same(show, task, row, shown):
    assert show([row], "--task", task)[0] == show([shown], "--task", task)[0] == [shown]


def test_what_is_left_out_is_counted_on_stderr(show):
    rows = [{"chosen": "a", "rejected": "b"}, {"chosen": "a", "rejected": "a"}, {"chosen": "a"}]
    shown, counts = show(rows, "--task", "reward", "--skip_bad_rows")
    assert shown == rows[:1] and "a.jsonl, line 3: a column is missing" in counts
    assert (
        "skipped 1 bad rows of 3" in counts and "1 rows kept; 1 dropped (chosen and rejected are identical)" in counts
    )


def test_only_the_first_rank_prints(show, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    assert show([{"text": "a"}]) == ([], "")


@pytest.mark.parametrize(
    ("row", "flags", "message"),
    [({"txt": "a"}, [], "line 1"), ({"text": " "}, [], "no usable rows"), ({"text": "a"}, ["--render"], "--pretrain")],
)
def test_a_mistake_ends_with_status_2(show, capsys, row, flags, message):
    with pytest.raises(SystemExit, match="2"):
        show([row], *flags)
    assert message in capsys.readouterr().err


def test_a_model_adds_lengths_and_marks_the_trained_tokens(show, tiny):
    model = tiny.causal("llama")
    tokenizer = AutoTokenizer.from_pretrained(model)

    def length(text):
        return len(tokenizer(text, add_special_tokens=False)["input_ids"])

    rows = [{"messages": [ASK, GOOD, ASK, BAD]}, {"question": "q" * 200, "answer": "a"}]
    [row], counts = show(rows, "--pretrain", model, "--render")
    assert row["rendered"] == "<s>User:\nOù?\nAssistant:\n⟦Here</s>⟧\nUser:\nOù?\nAssistant:\n⟦No</s>⟧"
    assert row["tokens"] == length(row["rendered"].replace("⟦", "").replace("⟧", ""))
    assert row["trained_tokens"] == length("Here</s>No</s>")
    assert "1 dropped (longer than the 130 tokens" in counts and f"{row['tokens']} tokens in all" in counts
    [row], _ = show([{"messages": [ASK, GOOD | {"thinking": "Hm"}, ASK, BAD]}], "--pretrain", model, "--render")
    first, second = row["rendered"].split("\n\u2042\n")
    assert row["sequences"] == 2 and "Hm" in first and second.endswith("\nHere</s>\nUser:\nOù?\nAssistant:\n⟦No</s>⟧")
    [pair], _ = show([{"chosen": "yes", "rejected": "no way"}], "--pretrain", model, "--task", "reward")
    assert (pair["chosen_tokens"], pair["rejected_tokens"]) == (length("<s>yes</s>"), length("<s>no way</s>"))
    [prompt], _ = show([{"prompt": "q" * 9}], "--pretrain", model, "--task", "prompts", "--max_len", 4, "--render")
    assert (prompt["tokens"], prompt["rendered"]) == (4, "<s>qqq")


def test_it_loads_no_heavy_library_and_writes_utf_8_in_any_locale(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    script = "import sys, coati.cli; coati.cli.main(); assert not {'torch', 'datasets', 'pyarrow'} & set(sys.modules)"
    done = run(sys.executable, "-c", script, "data", saved(tmp_path / "a.txt", "Où?"), cwd=ROOT, encoding="utf-8")
    assert done.stdout == '{"text": "Où?"}\n'
