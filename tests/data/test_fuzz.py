"""Any rows survive being saved, and any bytes give rows or a clean error. COATI_FUZZ=20 runs 20 times as many."""

import gzip
import io
import json
import os
import random
import zipfile
from collections import Counter
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from coati import UserError
from coati.data import as_answer, as_pairs, as_prompt, as_texts
from coati.data.columns import KNOWN
from coati.data.formats import decoding
from tests.support.files import columns, lines, parquet, read, saved, table, workbook

LONGER = int(os.environ.get("COATI_FUZZ", 1))
RECOGNISERS = as_answer, as_pairs, as_prompt, as_texts

awkward = st.sampled_from([*'",;\t|\n\\ {}[]#`\ufeff\u2028', "//", "007", "None"])
cells = st.lists(awkward | st.characters(codec="utf-8", exclude_characters="\0\r"), min_size=1).map("".join)
tables = st.lists(st.fixed_dictionaries({"prompt": cells.filter(str.strip), "completion": cells}), min_size=1)
encodings = st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"])


@settings(max_examples=40 * LONGER)
@given(tables, encodings, st.sampled_from(",;\t|"), st.sampled_from(["\n", "\r\n"]), st.integers(4, 64))
def test_any_text_survives_however_it_is_saved_and_cut_into_blocks(tmp_path_factory, rows, encoding, mark, end, block):
    files = {
        "a.jsonl": lines(rows),
        "a.json": json.dumps(rows, indent=1),
        "b.json": json.dumps({"data": rows}),
        "a.csv": table(rows, mark, lineterminator="\n"),
    }
    with mock.patch.object(decoding, "BLOCK", block):
        for name, content in files.items():
            path = saved(tmp_path_factory.getbasetemp() / name, content.replace("\n", end).encode(encoding))
            assert columns(path) == rows


def outcome(dataset, recognise, **flags):
    """Any other exception fails the test."""
    try:
        rows = list(read(dataset, recognise, **flags))
    except UserError as error:
        assert str(error).startswith("dataset") and "\n" not in str(error) and len(str(error)) < 1000
        return "refused"
    assert rows or recognise is as_pairs  # whose answers may all be tied
    return "read"


CHAT = [{"role": "user", "content": "Où?"}, {"role": "assistant", "content": [{"type": "text", "text": "Here"}]}]
PLAIN = [{"prompt": f'é "{number}", a\nb', "chosen": "yes", "rejected": "no"} for number in range(3)]
NESTED = [{"chosen": CHAT, "rejected": CHAT[:1]}, {"prompt": "q", "responses": ["a", "b"], "scores": [1, 2.5]}]
SEEDS = {
    "a.jsonl": lines(PLAIN + NESTED).encode(),
    "a.json": json.dumps({"data": PLAIN + NESTED}, indent=1).encode(),
    "a.csv": table(PLAIN).encode(),
    "a.tsv": table(PLAIN, "\t").encode("utf-16"),
    "a.txt": "Un café\nTwo teas\n".encode("utf-16"),
    "a.jsonl.gz": gzip.compress(lines(PLAIN).encode(), mtime=0),
    "a.parquet": parquet(PLAIN),
    "a.xlsx": workbook(rows=[list(PLAIN[0]), *(list(row.values()) for row in PLAIN)]),
}
PIECES = [*(bytes([byte]) for byte in b'"\\,;\t\n\r{}[]:#\0\xff\xe9'), b"null", b"1e999", b"\\ud800", b"```\n"]


def mutated(content, rng):
    for _ in range(rng.randint(1, 3)):
        start, elsewhere = (rng.randrange(len(content) + 1) for _ in range(2))
        added = rng.choice([b"", rng.randbytes(1), rng.choice(PIECES), content[elsewhere : elsewhere + 20]])
        content = content[:start] + added + content[start + rng.choice([0, 1, len(added), len(added), 30, 10**6]) :]
    return content


def mutated_workbook(content, rng):
    """Mostly inside its sheet, where no checksum stops the damage. The times of saving are left out."""
    is_inside = rng.random() < 0.7
    with zipfile.ZipFile(io.BytesIO(content)) as old, zipfile.ZipFile(file := io.BytesIO(), "w") as new:
        for name in old.namelist():
            part = mutated(old.read(name), rng) if is_inside and "worksheets" in name else old.read(name)
            if name != "docProps/core.xml":
                new.writestr(zipfile.ZipInfo(name), part)
    return file.getvalue() if is_inside else mutated(file.getvalue(), rng)


@pytest.mark.parametrize("name", SEEDS)
def test_a_damaged_file_gives_rows_or_a_clean_error(tmp_path, name):
    rng, outcomes = random.Random(name), Counter()
    for _ in range(150 * LONGER):
        path = saved(tmp_path / name, (mutated_workbook if name == "a.xlsx" else mutated)(SEEDS[name], rng))
        outcomes[outcome(path, rng.choice(RECOGNISERS), skip_bad_rows=rng.random() < 0.5)] += 1
    assert outcomes.keys() == {"read", "refused"}


def any_value(rng, depth):
    keys = "role", "content", "from", "value", "type", "text", "rank", "score", "weight", "tool_calls"
    scalars = None, True, 0, 1.5, 10**400, "", " ", "a", "user", "[", "[1, 2]", "\ud800", "Human: a\n\nAssistant: b"
    match rng.randrange(5 if depth else 3):
        case 0 | 1:
            return rng.choice(scalars)
        case 2:
            return [{"role": rng.choice(["system", "user", "gpt"]), "content": "a"} for _ in range(rng.randrange(4))]
        case 3:
            return [any_value(rng, depth - 1) for _ in range(rng.randrange(3))]
    return {key: any_value(rng, depth - 1) for key in rng.sample(keys, rng.randrange(4))}


@pytest.mark.parametrize("recognise", RECOGNISERS)
def test_any_columns_give_rows_or_a_clean_error(recognise):
    rng, outcomes = random.Random(0), Counter()
    for _ in range(600 * LONGER):
        likely = rng.choice([("chosen", "rejected"), ("prompt", "responses"), ("instruction", "output"), ()])
        row = {name: any_value(rng, 3) for name in (*likely, *rng.sample(sorted(KNOWN), rng.randrange(4)))}
        outcomes[outcome([row], recognise)] += 1
    assert outcomes.keys() == {"read", "refused"}


LAYOUTS = [
    {"prompt": "q", "reward_model": {"ground_truth": "a"}},
    {"input": {"messages": CHAT[:1], "tools": []}, "preferred_output": CHAT[1:], "non_preferred_output": "b"},
    {"instruction": "q", "instances": [{"input": "", "output": "a"}]},
    {"instruction": "q", "instances": {"input": [""], "output": ["a"]}},
    {"message_tree_id": 1, "prompt": {"role": "prompter", "text": "q", "replies": [{"text": "a", "rank": 0}]}},
    {"message_tree_id": 1, "message_id": 1, "parent_id": None, "role": "prompter", "text": "q"},
    {"history": "q", "human_ref_A": "a", "human_ref_B": "b", "labels": 1},
    {"prompt": "q", "response": "a", "helpfulness": 1},
    {"context": CHAT[:1], "response1": "a", "response2": "b", "overall_preference": 1},
    {"prompt": "q", "completions": ["a", "b"], "scores": [None, 1]},
]


def damaged(value, rng):
    if isinstance(value, dict):
        return {key: any_value(rng, 2) if rng.random() < 0.2 else damaged(item, rng) for key, item in value.items()}
    return [damaged(item, rng) for item in value] if isinstance(value, list) else value


@pytest.mark.parametrize("recognise", RECOGNISERS)
def test_damaged_rows_of_other_layouts_give_rows_or_a_clean_error(recognise):
    rng, outcomes = random.Random(0), Counter()
    for row in LAYOUTS * 40 * LONGER:
        rows = [{"chosen": "a", "rejected": "b"}, damaged(row, rng), damaged(row, rng)]
        outcomes[outcome(rows, recognise, min_score=0)] += 1
    assert outcomes.keys() == {"read", "refused"}
