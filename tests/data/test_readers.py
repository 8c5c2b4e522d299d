"""A file as people save it gives the rows of a clean one, or an error that names the place and the cause."""

import csv
import datetime
import gzip
import json

import pytest

from coati import UserError
from coati.data import as_answer, as_pairs, as_prompt
from tests.support.files import columns, lines, parquet, read, saved, table, texts, workbook
from tests.support.runs import PUBLIC_DATA

ROWS = [
    {"prompt": 'Say "é", twice;\nplease', "completion": "é, é €"},
    {"prompt": "007", "completion": "NA"},
    {"prompt": "None", "completion": "N/A"},
]
HEADER, *CELLS = [list(ROWS[0]), *(list(row.values()) for row in ROWS)]

FILES = {
    "list.json": json.dumps(ROWS, indent=2),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "lines.json": lines(ROWS),
    "list.jsonl": json.dumps(ROWS),
    "pretty.jsonl": lines(ROWS, indent=2),
    "windows.jsonl": (lines(ROWS).replace("}\n", "}\r\n\r\n") + "\r\n").encode("utf-8-sig"),
    "joined.jsonl": b"\n".join(lines([row]).encode("utf-8-sig") for row in ROWS),
    "powershell.jsonl": lines(ROWS).encode("utf-16"),
    "commented.jsonl": "# my rows\n" + lines(ROWS).replace("}\n", "},  // checked\n"),
    "fenced.json": f"```json\n{json.dumps(ROWS)}\n```\n",
    "capitals.jsonl": lines(ROWS).replace('"prompt"', '" Prompt"'),
    "packed.JSONL.gz": gzip.compress(lines(ROWS).encode()),
    "packed-unseen.jsonl": gzip.compress(lines(ROWS).encode()),
    "no-suffix": lines(ROWS),
    "plain.csv": table(ROWS),
    "quoted.csv": table(ROWS, quoting=csv.QUOTE_ALL),
    "packed.csv.gz": gzip.compress(table(ROWS).encode()),
    "german.csv": ("sep=;\r\n" + table(ROWS, ";") + ";\r\n").encode("utf-8-sig"),
    "western.csv": table(ROWS, ";").encode("utf-8-sig"),
    "tabs.csv": table(ROWS, "\t"),
    "crlf-in-cells.csv": table(ROWS, lineterminator="\n").replace("\n", "\r\n"),
    "old-mac.csv": table(ROWS, lineterminator="\n").replace("\n", "\r"),
    "titled.csv": "My data\r\n\r\n" + table(ROWS).replace("prompt,completion", "Prompt, COMPLETION "),
    "titled-like-a-column.csv": "Prompt,\r\n" + table(ROWS),
    "joined.csv": table(ROWS[:1]) + "\r\n,\r\n" + table(ROWS[1:]),
    "typed.csv": 'prompt, completion\n"Say ""é"", twice;\nplease", "é, é €"\n007, NA\nNone, N/A',
    "fenced.csv": f"```csv\n{table(ROWS)}```",
    "excel.tsv": table(ROWS, "\t").encode("utf-16"),
    "excel-unicode.txt": table(ROWS, "\t").encode("utf-16"),
    "plain.parquet": parquet(ROWS),
    "plain.xlsx": workbook(rows=[HEADER, *CELLS]),
    "titled.xlsx": workbook(
        notes=[["About"]],
        rows=[["My data"], [], [None, " Prompt", "COMPLETION"], [], *([None, *cells] for cells in CELLS)],
    ),
}


@pytest.mark.parametrize("name", FILES)
def test_every_way_of_saving_gives_the_same_rows(tmp_path, name):
    assert columns(saved(tmp_path / name, FILES[name])) == ROWS


@pytest.mark.parametrize(("name", "guess"), [("titled.csv", "line 3 is taken as the header")])
def test_a_guess_is_reported(tmp_path, messages, name, guess):
    read(saved(tmp_path / name, FILES[name]))
    assert guess in messages.text


def test_spaces_in_a_text_are_kept(tmp_path):
    assert texts(saved(tmp_path / "a.csv", "prompt,completion\nMy\xa0phone, froze \n")) == [["My\xa0phone", " froze "]]


def test_plain_text_is_a_row_on_each_line(tmp_path):
    assert texts(saved(tmp_path / "a.txt", "one, two \r\n\r\n007\nup\u2028down")) == [
        ["one, two"],
        ["007"],
        ["up\u2028down"],
    ]
    assert texts(saved(tmp_path / "a.csv", "text\none, two\n")) == [["one, two"]]


@pytest.mark.parametrize("first", ["Question, answer, repeat.", "Input; output; profit"])
def test_prose_that_starts_with_column_names_is_no_table(tmp_path, messages, first):
    assert texts(saved(tmp_path / "a.txt", f"{first}\nSlow, steady; wins.")) == [[first], ["Slow, steady; wins."]]
    assert "If it is a table, name it .csv" in messages.text


@pytest.mark.parametrize(
    "content", ["question, answer\nQ, A", "question,answer,id\nQ,A,1", "id\tinput\toutput\n1\tQ\tA"]
)
def test_a_table_may_still_be_called_txt(tmp_path, messages, content):
    assert texts(saved(tmp_path / "a.txt", content)) == [["Q", "A"]]
    assert "it is read as a table" in messages.text


@pytest.mark.parametrize("tags", [["x", "y"], [], [{"text": "x"}], [1]])
def test_a_file_of_one_row_is_no_wrapper(tmp_path, tags):
    path = saved(tmp_path / "a.jsonl", lines([{"title": "Q", "body": "A", "tags": tags}]))
    assert texts(path, columns="prompt=title,completion=body") == [["Q", "A"]]


def test_a_wrapper_is_told_from_a_row(tmp_path):
    def file(value):
        return saved(tmp_path / "a.json", json.dumps(value))

    assert texts(file({"title": "Mine", "items": [{"title": "a"}]}), columns="text=title") == [["a"]]
    assert texts(file({"name": "Mine", "data": ["a", "b"]})) == texts(file({"lines": ["a", "b"]})) == [["a"], ["b"]]
    assert texts(file({"ranked": ["a", "b"]})) == [["a"]]
    with pytest.raises(UserError, match="this one has: title, body, tags"):
        read(file({"title": "Q", "body": "A", "tags": ["x", "y"]}))


def test_version_1_keeps_its_guesses(tmp_path):
    assert texts(saved(tmp_path / "a.txt", "Question, answer, repeat.\nQ, A, wins."), data_version=1) == [["Q", "A"]]
    path = saved(tmp_path / "a.jsonl", lines([{"title": "Q", "body": "A", "tags": ["x", "y"]}]))
    assert texts(path, data_version=1) == [["x"], ["y"]]


def test_the_log_names_the_columns_that_were_not_used(messages):
    rows = [
        {"Title": "Q", "completion": "A", "answer": "B", "id": 1, "note": " ", "gap": None, "system": "S"},
        {"Title": "Q", "answer": "B", "id": 2},
    ]
    read(rows, columns="prompt=title")
    assert messages.messages[-1].endswith("these columns are not used: 'answer' (in 1 rows), 'id'.")
    read([{"prompt": "Q", "answer": "B"}], as_prompt)
    assert messages.messages[-1].endswith("these columns go only to reward functions: 'answer'.")
    messages.clear()
    read([{"prompt": "Q", "completion": "A"}])
    assert not messages.text


def test_columns_reaches_into_objects_and_lists(tmp_path):
    row = {"Input": {"Task Text": "Q"}, "choices": [{"text": "A"}], "a.b": "flat", "a": {"b": "nested"}}
    path = saved(tmp_path / "a.jsonl", lines([row]))
    assert texts(path, columns="prompt=input.task_text,completion=choices.0.text") == [["Q", "A"]]
    assert texts(path, columns="text=a.b") == [["flat"]]
    [prompt] = read(path, as_prompt, columns="prompt=a.b,answer=choices.0.text")
    assert (prompt.columns["answer"], prompt.columns["choices"]) == ("A", [{"text": "A"}])
    with pytest.raises(UserError, match=r"no column 'choices\.1\.text'"):
        read(path, as_prompt, columns="prompt=a.b,answer=choices.1.text")


def test_a_workbook_gives_what_its_cells_show(tmp_path):
    shown = {7: "000", 1.5: "0.00", 0.12: "0%", 42: "General", 0.1 + 0.2: "General", True: "General"}

    def set_formats(book):
        for cell, style in zip(book["rows"]["A"][1:], shown.values(), strict=True):
            cell.number_format = style

    path = saved(tmp_path / "a.xlsx", workbook(set_formats, rows=[["text"], *([value] for value in shown)]))
    assert texts(path) == [["007"], ["1.50"], ["12%"], ["42"], ["0.3"], ["TRUE"]]


def test_a_date_travels_on_in_another_column(tmp_path):
    path = saved(tmp_path / "a.xlsx", workbook(rows=[["prompt", "Day"], ["a", datetime.date(2024, 1, 2)]]))
    assert read(path, as_prompt)[0].columns["Day"].startswith("2024-01-02")


def test_subset_picks_a_sheet(tmp_path):
    path = saved(tmp_path / "a.xlsx", workbook(old=[["text"], ["a"]], new=[["text"], ["b"]]))
    assert texts(path, subset="new") == [["b"]]
    with pytest.raises(UserError, match=r"several sheets.*'old', 'new' with subset"):
        read(path)
    with pytest.raises(UserError, match="has no sheet 'newer'"):
        read(path, subset="newer")


BAD_FILES = [
    ("a.jsonl", '{"text": "a"}\n\n{"text": "b"\n{"text": "c"}', "a.jsonl, line 3: invalid JSON"),
    ("a.json", '[\n{"text": "a"},\n{"text" "b"}]', "line 3: invalid JSON"),
    ("a.json", '[\n{"text": "a"},\n{"text": "b"}', "line 3: invalid JSON"),
    ("a.json", '[\n{"text": "a"},\n{"txt": "b"}]', "line 3, row 2: a column is missing"),
    ("a.json", '{"prompt": {"0": "a"}, "completion": {"0": "b"}}', 'orient="records"'),
    ("a.jsonl", '{"text": "a",}', "line 1: invalid JSON .a comma stands just before }"),
    ("a.jsonl", '{"text": "a"} and more', "more after the row"),
    ("a.jsonl", '{"text": "a", "text": "b"}', "the key 'text' stands twice"),
    ("a.jsonl", '{"text": "a", "Text": "b"}', "differ only in case"),
    ("a.jsonl", '{"text": "a"}\n[1]', "line 2: a row must be an object"),
    ("a.jsonl", '{"text": "a"}\n{"txt": "b"}', "line 2: a column is missing.*this one has: txt. columns maps"),
    ("a.jsonl", '{"prompt": "a", "completion": null}', "missing or null.*this one has: prompt"),
    ("a.jsonl", '{"text": "\\ud83d"}', "surrogate"),
    ("a.jsonl", '{"text": ' + "1" * 5000 + "}", "too many digits"),
    ("a.jsonl", "\n", "has no rows"),
    ("a.jsonl.gz", gzip.compress(b'{"text": "a"}')[:-6], "cannot be read"),
    ("a.csv", "", "has no rows"),
    ("a.csv", "prompt,completion\n", "has no rows"),
    ("a.csv", 'prompt,completion\n"a\nb",c\nd,e,f\n', "line 4: there are 3 cells under 2"),
    ("a.csv", 'prompt,completion\na,"b\nc,d\n', "line 2: invalid CSV"),
    ("a.csv", "text,Text\na,b\n", "two columns are called 'text'"),
    ("a.csv", workbook(rows=[["text"], ["a"]]), "unknown kind of file"),
    ("a.pdf", "%PDF-1.7", "unknown kind of file"),
    ("a.parquet", parquet(ROWS)[:-9], "whole Parquet file"),
    ("a.parquet", parquet([{"text": "a"}, {"text": None}]), "a.parquet, row 2: a column is missing"),
    ("a.xlsx", "text\na\n", "Save it again"),
    ("a.xlsx", workbook(s=[["text"], [datetime.date(2024, 1, 2)]]), "sheet 's', row 2: .* a date.*as Text"),
    ("a.xlsx", workbook(s=[["text"], ["=1+1"]]), r"a formula in 'text' \(=1\+1\)"),
    ("a.xlsx", workbook(s=[["text"], ["#NAME?"]]), "an error or a formula"),
]


@pytest.mark.parametrize(("name", "content", "message"), BAD_FILES, ids=[case[2] for case in BAD_FILES])
def test_a_bad_file_is_refused_with_its_place(tmp_path, name, content, message):
    with pytest.raises(UserError, match=message):
        read(saved(tmp_path / name, content))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", '{"text": "a"}\n{"text": "cut\n{"txt": "b"}\n{"text": "c"}'),
        ("a.csv", 'text,id\na,1\n"b"b,2\nb,3,4\nc,5'),
    ],
)
def test_skipped_rows_are_named_and_counted(tmp_path, messages, name, content):
    assert texts(saved(tmp_path / name, content), skip_bad_rows=True) == [["a"], ["c"]]
    assert f"{name}, line 3" in messages.text and "skipped 2 bad rows of 4" in messages.text


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", 'text,id\na,1\n"b,2\nc,3\n', "line 3: invalid CSV"),
        ("a.json", '[{"text": "a"},\n{"text" "b"},\n{"text": "c"}]', "line 2: invalid JSON"),
        ("a.jsonl", '{"txt": "a"}', "no rows but bad ones"),
    ],
)
def test_skipping_never_loses_rows_uncounted(tmp_path, name, content, message):
    with pytest.raises(UserError, match=message):
        read(saved(tmp_path / name, content), skip_bad_rows=True)


def test_columns_maps_other_names_and_wins_over_known_ones(tmp_path):
    path = saved(tmp_path / "a.csv", "Export\nMy Title;Body;instruction;Level\nQ;A;unused;007\n")
    flags = {"columns": "prompt=my_title, completion=body"}
    assert texts(path, **flags) == [["Q", "A"]]
    [prompt] = read(path, as_prompt, **flags)
    assert (prompt.original, prompt.columns["Level"], prompt.columns["completion"]) == ("Q", "007", "A")


@pytest.mark.parametrize(
    ("mapping", "message"),
    [
        ("title=prompt", "Did you mean prompt=title"),
        ("text=a,text=b", "text twice"),
        ("text=titel", "no column 'titel'"),
    ],
)
def test_a_wrong_mapping_is_refused(mapping, message):
    with pytest.raises(UserError, match=message):
        read([{"text": "a", "title": "b"}], columns=mapping)


def plainly(path):
    text = (gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()).decode()
    if path.suffix == ".csv":
        return list(csv.DictReader(text.splitlines(keepends=True)))
    if path.suffix == ".json":
        return json.loads(text)
    return [json.loads(line) if ".jsonl" in path.name else line.strip() for line in text.split("\n") if line]


def transcript(conversation):
    return "".join(f"\n\n{'Human' if t.role == 'user' else 'Assistant'}: {t.content}" for t in conversation.turns)


def said(conversation):
    return [turn.content for turn in conversation.turns]


@pytest.mark.parametrize(
    ("name", "count", "recognise", "got", "wanted"),
    [
        (
            "hh-rlhf/harmless-base-test.jsonl.gz",
            2305,
            as_pairs,
            lambda pair: [transcript(side).split() for side in pair],
            lambda row: [row["chosen"].split(), row["rejected"].split()],
        ),
        (
            "ultrafeedback/dummy_dpo.jsonl",
            16,
            as_pairs,
            lambda pair: [side.messages for side in pair],
            lambda row: [row["chosen"], row["rejected"]],
        ),
        (
            "dolly/dev.jsonl",
            999,
            as_answer,
            said,
            lambda row: [row["instruction"] + (row["input"] and "\n\n" + row["input"]), row["output"]],
        ),
        ("fastchat/dummy_conversation.json", 500, as_answer, said, lambda r: [m["value"] for m in r["conversations"]]),
        ("gsm8k/train-first3000.jsonl", 3000, as_answer, said, lambda row: [row["question"], row["answer"]]),
        ("prompts/prompts.csv", 157, as_prompt, lambda item: {"prompt": item.original, **item.columns}, dict),
        ("rt-polarity/rt-polarity.pos", 5331, as_answer, said, lambda line: [line]),
        ("rt-polarity/rt-polarity.neg", 5331, as_answer, said, lambda line: [line]),
    ],
)
def test_public_data_is_read_whole(name, count, recognise, got, wanted):
    if not (path := PUBLIC_DATA / name).exists():
        pytest.skip("the public data sets are not beside this checkout")
    assert list(map(got, read(path, recognise))) == list(map(wanted, plainly(path)))
    assert [prompt.conversation.turns[-1].role for prompt in read(path, as_prompt)] == ["user"] * count
