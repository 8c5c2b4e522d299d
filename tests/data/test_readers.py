import csv
import gzip
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from coati import UserError
from coati.data import as_answer, as_pair, as_prompt, read_records
from tests.support.runs import PUBLIC_DATA

ROWS = [{"prompt": 'Say "é", twice;\nplease', "completion": "é, é"}, {"prompt": "007", "completion": "NA"}]


def table(rows, delimiter=","):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([list(rows[0]), *([row[key] for key in rows[0]] for row in rows)])
    return text.getvalue()


def lines(rows, **options):
    return "\n".join(json.dumps(row, ensure_ascii=False, **options) for row in rows)


def columns(path, **options):
    return [record.columns for record in read_records(path, "--dataset", **options)]


FILES = {
    "list.json": json.dumps(ROWS, indent=2).encode(),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}).encode(),
    "lines.json": lines(ROWS).encode(),
    "pretty.jsonl": lines(ROWS, indent=2).encode(),
    "windows.jsonl": (lines(ROWS).replace("}\n", "}\r\n\r\n") + "\r\n").encode("utf-8-sig"),
    "packed.JSONL.gz": gzip.compress(lines(ROWS).encode()),
    "no-suffix": lines(ROWS).encode(),
    "plain.csv": table(ROWS).encode(),
    "packed.csv.gz": gzip.compress(table(ROWS).encode()),
    "german.csv": ("sep=;\r\n" + table(ROWS, ";") + ";\r\n").encode("utf-8-sig"),
    "titled.csv": ("My data\r\n\r\n" + table(ROWS).replace("prompt,completion", "Prompt, COMPLETION ")).encode(),
    "typed.csv": 'prompt, completion\n"Say ""é"", twice;\nplease", "é, é"\n007, NA'.encode(),
    "excel.tsv": table(ROWS, "\t").encode("utf-16"),
}


@pytest.mark.parametrize("name", FILES)
def test_every_way_of_saving_gives_the_same_rows(tmp_path, name):
    (tmp_path / name).write_bytes(FILES[name])
    assert columns(tmp_path / name) == ROWS


cells = st.text(st.characters(codec="utf-8", exclude_characters="\0\r"), min_size=1).filter(str.strip)


@given(st.lists(st.fixed_dictionaries({"prompt": cells, "completion": cells}), min_size=1, max_size=4))
def test_any_text_survives_a_round_trip(tmp_path_factory, rows):
    for name, text in {"a.jsonl": lines(rows), "a.json": json.dumps(rows), "a.csv": table(rows)}.items():
        path = tmp_path_factory.getbasetemp() / name
        path.write_bytes(text.encode())
        assert columns(path) == rows


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b"\n{"text": "c"}', "a.jsonl, line 3: invalid JSON"),
        ("a.json", b'[\n{"text": "a"},\n{"text" "b"}]', "line 3: invalid JSON"),
        ("a.jsonl", b'{"text": "a"}\n[1]', "line 2: a row must be an object"),
        ("a.jsonl", b'{"text": "a"}\n{"txt": "b"}', "line 2: a column is missing.*this one has: txt"),
        ("a.jsonl", b'{"prompt": "a", "completion": null}', "missing or null.*this one has: prompt"),
        ("a.jsonl", b'{"messages": [{"role": "cat", "content": "a"}]}', "the role 'cat'"),
        ("a.jsonl", b'{"text": "\\ud83d"}', "surrogate"),
        ("a.jsonl", b"\n", "has no rows"),
        ("a.csv", b"prompt,completion\n", "has no rows"),
        ("a.csv", b"prompt,completion\na,b\nc,d,e\n", "line 3: there are 3 cells under 2"),
        ("a.csv", b'prompt,completion\na,"b\nc,d\n', "line 2: invalid CSV"),
        ("a.csv", b"text,Text\na,b\n", "two columns are called 'text'"),
        ("a.csv", b"text\nok\n\xef\xf0\xe8\xe2\xe5\xf2\n", "line 3: this is not UTF-8"),
        ("a.jsonl.gz", gzip.compress(b'{"text": "a"}')[:-6], "cannot be read"),
        ("a.xlsx", b"PK", "Save it again"),
    ],
)
def test_a_bad_file_is_refused_with_its_place(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        [as_answer(record) for record in read_records(tmp_path / name, "--dataset")]


def test_datasets_folders_and_their_splits(tmp_path):
    import datasets

    splits = {"train": ROWS[:1], "test": ROWS[1:]}
    datasets.DatasetDict({k: datasets.Dataset.from_list(v) for k, v in splits.items()}).save_to_disk(tmp_path / "saved")
    for subset in ("harmless-base", "other"):
        (tmp_path / "hub" / subset).mkdir(parents=True)
        for split, rows in splits.items():
            (tmp_path / "hub" / subset / f"{split}.jsonl").write_text(lines(rows))
    for path, subset in ((tmp_path / "saved", None), (tmp_path / "hub", "harmless-base")):
        assert columns(path, subset=subset) == splits["train"]
        assert columns(path, subset=subset, held_out=True) == splits["test"]
    datasets.Dataset.from_list(ROWS).to_parquet(tmp_path / "a.parquet")
    assert columns(tmp_path / "a.parquet") == ROWS


def test_a_hub_name_goes_to_the_datasets_library(monkeypatch):
    import datasets

    calls = []
    monkeypatch.setattr(datasets, "get_dataset_config_names", lambda name: ["default"])
    monkeypatch.setattr(datasets, "load_dataset", lambda *a, **k: calls.append((a, k)) or {"train": ROWS})
    assert columns("Anthropic/hh-rlhf", subset="harmless-base") == ROWS
    assert calls == [(("Anthropic/hh-rlhf",), {"data_dir": "harmless-base"})]


@pytest.mark.parametrize(
    ("name", "recognise", "count"),
    [
        ("hh-rlhf/harmless-base-test.jsonl.gz", as_pair, 2305),
        ("ultrafeedback/dummy_dpo.jsonl", as_pair, 16),
        ("dolly/dev.jsonl", as_answer, 999),
        ("fastchat/dummy_conversation.json", as_answer, 500),
        ("gsm8k/train-first3000.jsonl", as_answer, 3000),
        ("prompts/prompts.csv", None, 157),
    ],
)
def test_public_data_is_read_whole(name, recognise, count):
    if not (PUBLIC_DATA / name).exists():
        pytest.skip("the public data sets are not beside this checkout")
    records = read_records(PUBLIC_DATA / name, "--dataset")
    assert [as_prompt(record).conversation.turns[-1].role for record in records] == ["user"] * count
    for item in map(recognise, records) if recognise else ():
        for conversation in item if recognise is as_pair else [item]:
            assert (conversation.turns[0].role, conversation.turns[-1].role) == ("user", "assistant")
