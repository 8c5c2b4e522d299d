"""Past a limit the refusal is clear, and comes before the rest of the file is read."""

import gzip
import io
import json
import subprocess
import sys
import tracemalloc
import zipfile
from unittest import mock

import numpy
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from coati import UserError
from coati.data import as_pairs, limits
from tests.support.files import columns, lines, parquet, read, saved, texts, workbook

TURN = {"role": "assistant", "content": "a"}


def endless(start, filling, megabytes):
    """Its end is damaged, so a reader that gets there gives another message."""
    return gzip.compress(start) + gzip.compress(filling * (2**20 // len(filling))) * megabytes + b"damaged"


@pytest.fixture
def short_rows(monkeypatch):
    monkeypatch.setattr(limits, "ROW_CHARACTERS", 200_000)


def test_a_gzip_file_of_one_endless_line_is_refused(tmp_path):
    with pytest.raises(UserError, match="line 2: the row is longer than 32,000,000 characters"):
        read(saved(tmp_path / "a.txt.gz", endless(b"a\n", b"a", 100)))


@pytest.mark.parametrize(
    ("suffix", "start", "filling"),
    [
        ("jsonl", b'{"text": "', b"a"),
        ("jsonl", b'{"text": "a"}\n{"text": [', b"1,"),
        ("jsonl", b"", b"a"),
        ("jsonl", b"", b"#"),
        ("jsonl", b"", b" "),
        ("jsonl", b"    ", b"\0"),
        ("json", b'[{"text": "', b"a"),
        ("json", b'{"data": [{"text": "', b"a"),
        ("csv", b"", b"a"),
        ("csv", b"text,id\n", b","),
        ("csv", b'text,id\n"', b"a\n"),
        ("txt", b"", b"\n"),
    ],
)
def test_no_reader_follows_an_endless_row(tmp_path, short_rows, suffix, start, filling):
    with pytest.raises(UserError, match=r"line \d+: the row is longer than 200,000 characters"):
        read(saved(tmp_path / f"a.{suffix}.gz", endless(start, filling, 2)), skip_bad_rows=True)


def test_the_limit_is_on_a_row_and_not_on_the_file(tmp_path, short_rows):
    rows = [{"text": "a" * 190_000}] * 3
    for content in (lines(rows), json.dumps(rows), json.dumps({"data": rows, "version": 1})):
        assert texts(saved(tmp_path / "a.json", content)) == [["a" * 190_000]] * 3
    with pytest.raises(UserError, match="row 4: the row is longer"):
        read(saved(tmp_path / "a.parquet", parquet([*rows, {"text": "a" * 200_001}])))


def test_a_workbook_that_unpacks_to_far_more_is_not_opened(tmp_path, short_rows):
    with zipfile.ZipFile(file := io.BytesIO(workbook(rows=[["text"], ["a"]])), "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/moreStrings.xml", "a" * 1_000_000)
    with pytest.raises(UserError, match="unpacks to over 200 times its size"):
        read(saved(tmp_path / "a.xlsx", file.getvalue()))


def packed(column, **options):
    pyarrow.parquet.write_table(pyarrow.table({"text": column}), file := io.BytesIO(), compression="zstd", **options)
    return file.getvalue()


def repeated(text, times):
    return pyarrow.DictionaryArray.from_arrays(numpy.zeros(times, numpy.int8), [text])


def one_list(values):
    return pyarrow.ListArray.from_arrays([0, len(values)], values)


def test_parquet_that_unpacks_hugely_is_refused_within_2_gib(tmp_path):
    long = "a" * 20_000_000
    files = {
        "one-text": packed(["a" * 140_000_000], use_dictionary=False, write_statistics=False),
        "many-rows": packed(repeated("a", 20_000_000), store_schema=False),
        "long-rows": packed(repeated(long, 1000), store_schema=False),
        "long-list": packed(one_list(repeated("a", 20_000_000)), store_schema=False),
        "list-of-long-texts": packed(one_list(repeated(long, 1000)), store_schema=False),
    }
    program = f"""
import resource
resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31))
from pathlib import Path
from coati.data.formats.arrow import parquet_rows
from coati.errors import UserError
for name in {list(files)}:
    try:
        for _ in parquet_rows(Path({str(tmp_path)!r}, name), name):
            pass
    except UserError as error:
        print(error)
"""
    for name, content in files.items():
        assert saved(tmp_path / name, content).stat().st_size < 200_000
    said = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert [line.partition(" than its size")[0] for line in said.splitlines()] == [
        f"{name} unpacks to far more" for name in files
    ]


def test_parquet_that_repeats_a_text_as_real_data_does_is_read(tmp_path):
    system = {"role": "system", "content": "Be brief. " * 500}
    rows = [{"messages": [system, {"role": "assistant", "content": str(n)}], "note": None} for n in range(600)]
    rows[-1]["note"] = "late"
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet", row_group_size=400)
    assert columns(tmp_path / "a.parquet") == rows


def test_measuring_parquet_copes_with_every_kind_of_text_column(tmp_path):
    text, long = pyarrow.string(), "a" * 20_000
    kinds = {
        "large": (long, pyarrow.large_string()),
        "bytes": (long.encode(), pyarrow.binary()),
        "category": (long, pyarrow.dictionary(pyarrow.int32(), text)),
        "map": ([(long, long)], pyarrow.map_(text, text)),
        "fixed": ([long], pyarrow.list_(text, 1)),
        "a.b": ({"n": 1, "c": [[long]]}, None),
    }
    arrays = {name: pyarrow.array([value] * 2, kind) for name, (value, kind) in kinds.items()}
    arrays["late"] = pyarrow.array([None, long])
    pyarrow.parquet.write_table(pyarrow.table(arrays), tmp_path / "a.parquet")
    assert columns(tmp_path / "a.parquet") == pyarrow.parquet.read_table(tmp_path / "a.parquet").to_pylist(
        maps_as_pydicts="strict"
    )


def test_nesting(tmp_path):
    def nested(levels):
        return saved(tmp_path / "a.jsonl", '{"text": "a", "more": ' + "[" * (levels - 1) + "]" * (levels - 1) + "}")

    assert texts(nested(32)) == [["a"]]
    for levels in (33, 100_000):
        with pytest.raises(UserError, match="line 1: the row is nested more than 32 levels"):
            read(nested(levels))
    row = {"text": "a"}
    row |= {"itself": [row, row]}
    for dataset in ([row], [{"messages": "[" * 100_000}]):
        with pytest.raises(UserError, match="row 1: the row is nested more than 32 levels"):
            read(dataset)


def test_messages():
    assert len(read([{"messages": [TURN] * 5000}])[0].turns) == 5000
    for row in ({"messages": [TURN] * 5001}, {"instruction": "a", "output": "b", "history": [["a", "b"]] * 2501}):
        with pytest.raises(UserError, match="more than 5,000 messages"):
            read([row])


def test_ranked_answers():
    assert len(read([{"prompt": "q", "ranked": ["a"] * 100}], as_pairs)) == 4950
    with pytest.raises(UserError, match="up to 100 answers"):
        read([{"prompt": "q", "ranked": ["a"] * 101}], as_pairs)


@pytest.mark.parametrize(
    ("name", "start", "unit", "end"),
    [
        ("a.jsonl", '{"messages": [', "{},", "{}]}"),
        ("a.jsonl", '{"text": "a"}\n{"text": "a", "more": [', '{"a": 1},', "1]}"),
        ("a.json", "[[", "[],", "1]]"),
        ("a.csv", 'messages\n"[', "{},", '{}]"'),
        ("a.csv", "prompt,completion\n", "a,", "a"),
    ],
)
def test_a_row_of_very_many_small_values_is_refused_before_they_are_built(
    tmp_path, monkeypatch, name, start, unit, end
):
    monkeypatch.setattr(limits, "ROW_VALUES", 50_000)
    path = saved(tmp_path / name, start + unit * 1_000_000 + end)
    tracemalloc.start()
    try:
        with pytest.raises(UserError, match=r"line \d.* values"):
            read(path)
        assert tracemalloc.get_traced_memory()[1] < 45 * 2**20  # a million empty lists alone take 61 MiB
    finally:
        tracemalloc.stop()


_TEXTS = st.text('a"\\,[]{}é', max_size=6)
_VALUES = st.recursive(
    _TEXTS | st.integers(),
    lambda inner: st.lists(inner, min_size=1) | st.dictionaries(_TEXTS, inner, min_size=1),
    max_leaves=12,
)


@given(st.lists(_VALUES, min_size=1, max_size=4), st.integers(-1, 0))
def test_values_are_counted_outside_strings_and_only_to_the_rows_end(row, margin):
    def count(value):
        inside = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
        return sum(1 + count(item) for item in inside)

    with mock.patch.object(limits, "ROW_VALUES", count(row) + margin):
        assert limits.has_too_many_values("1," + json.dumps(row) + "\n[1, 2, 3]" * 9, 2) == (margin < 0)


def test_a_list_of_rows_inside_an_object_may_hold_any_number_of_values(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "ROW_VALUES", 100)
    assert len(read(saved(tmp_path / "a.json", json.dumps({"data": [{"text": "a, " * 200}] * 500})))) == 500
