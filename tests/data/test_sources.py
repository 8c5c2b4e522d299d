"""Folders, globs, splits, hub names and rows from Python."""

import datetime
import gzip
import shutil
from pathlib import Path

import pytest

from coati import UserError
from coati.data import as_prompt
from coati.data.sources import files_of
from tests.support.files import columns, lines, parquet, read, saved, texts

SPLITS = {"train": [{"text": "a"}], "test": [{"text": "b"}]}


def test_a_folder_or_glob_gives_its_files_in_order(tmp_path):
    files = {
        "1.csv": "text\na",
        "2.jsonl.gz": gzip.compress(b'{"text": "b"}'),
        "more/3.parquet": parquet([{"text": "c"}]),
        **dict.fromkeys(("README.md", ".hidden.csv", "~$open.xlsx", "__MACOSX/1.csv"), "text\nnot data"),
    }
    for name, content in files.items():
        saved(tmp_path / name, content)
    assert texts(tmp_path) == [["a"], ["b"], ["c"]]
    assert texts(tmp_path / "*") == [["a"], ["b"]]
    assert texts(tmp_path / "**/*.parquet") == texts(tmp_path, subset="more") == [["c"]]
    saved(tmp_path / "more/4.csv", "text,id\nd,1\ne,2,3")
    with pytest.raises(UserError, match=r"more/4\.csv, line 3"):
        read(tmp_path)


def test_file_names_make_splits_and_the_log_says_so(tmp_path, messages):
    for name in ("train", "unit_test", "dev", "extra"):
        saved(tmp_path / f"{name}.csv", f"text\n{name}")
    assert texts(tmp_path) == [["train"]]
    assert texts(tmp_path, split="validation") == [["dev"]]
    assert columns(tmp_path, held_out=True) == [{"text": "unit_test"}]
    assert "test (unit_test.csv)" in messages.text and "leaving out 1 files, such as extra.csv" in messages.text


@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        ("nowhere.jsonl", {}, "no such file"),
        ("*.csv", {}, "no such file"),
        ("other", {}, "name them with a glob"),
        ("splits", {}, "no split 'train'. Name one of validation, test with split"),
        ("splits", {"subset": "x"}, "no sub-folder 'x'"),
        ("splits/test.csv", {"split": "test"}, "Leave split out"),
    ],
)
def test_a_source_that_is_not_there_is_refused(tmp_path, name, flags, message):
    for file in ("other/a.pos", "splits/test.csv", "splits/dev.csv"):
        saved(tmp_path / file, "text\na")
    with pytest.raises(UserError, match=message):
        read(tmp_path / name, **flags)


def test_datasets_folders_and_their_splits(tmp_path):
    import datasets

    whole = datasets.DatasetDict({name: datasets.Dataset.from_list(rows) for name, rows in SPLITS.items()})
    whole.save_to_disk(tmp_path / "saved")
    for name, rows in SPLITS.items():
        saved(tmp_path / f"hub/harmless-base/{name}.jsonl", lines(rows))
        saved(tmp_path / f"hub/other/{name}.jsonl", lines(rows * 2))
        saved(tmp_path / f"shards/data/{name}_prefs-00000-of-00001.parquet", parquet(rows))
    for dataset, subset in (("saved", None), ("hub", "harmless-base"), ("shards", None)):
        assert columns(tmp_path / dataset, subset=subset) == SPLITS["train"]
        assert columns(tmp_path / dataset, subset=subset, held_out=True) == SPLITS["test"]
    assert columns(tmp_path / "saved/test") == columns(whole, held_out=True) == columns(whole["test"]) == SPLITS["test"]


def test_a_hub_name_goes_to_the_datasets_library(monkeypatch):
    import datasets

    def builder(path, name=None, **options):
        if name not in (None, "main"):
            raise ValueError(f"BuilderConfig {name!r} not found")

    calls = []
    monkeypatch.setattr(datasets, "load_dataset_builder", builder)
    monkeypatch.setattr(datasets, "load_dataset", lambda path, **options: calls.append((path, options)) or SPLITS)
    assert texts("Anthropic/hh-rlhf", subset="harmless-base") == [["a"]]
    assert texts("openai/gsm8k@refs/pr/1", subset="main", split="test") == [["b"]]
    assert calls == [
        ("Anthropic/hh-rlhf", {"data_dir": "harmless-base", "revision": None}),
        ("openai/gsm8k", {"name": "main", "revision": "refs/pr/1"}),
    ]


def test_offline_the_cache_gives_a_named_configuration_and_no_other_revision(tmp_path, monkeypatch):
    import datasets
    import huggingface_hub

    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    card = "".join(f"- config_name: {name}\n  data_files: {name}.jsonl\n" for name in ("main", "socratic"))
    saved(tmp_path / "sums/README.md", f"---\nconfigs:\n{card}---\n")
    commit = "1" * 40
    for name in ("main", "socratic"):
        saved(tmp_path / f"sums/{name}.jsonl", lines([{"text": name}]))
        built = Path(datasets.load_dataset(str(tmp_path / "sums"), name)["train"].cache_files[0]["filename"]).parent
        shutil.copytree(built, tmp_path / f"cache/owner___sums/{name}/0.0.0/{commit}")  # where a download would lie
    for tag, target in (("v1", commit), ("v2", "2" * 40)):
        saved(tmp_path / f"hub/datasets--owner--sums/refs/{tag}", target)
        saved(tmp_path / f"hub/datasets--owner--sums/snapshots/{target}/README.md", "")
    for name in ("owner/sums", f"owner/sums@{commit}", "owner/sums@v1"):
        assert texts(name, subset="main") == [["main"]]
    assert texts("owner/sums", subset="socratic") == [["socratic"]]
    for revision in ("v2", "3" * 40):
        with pytest.raises(UserError, match="the cache holds another revision"):
            read(f"owner/sums@{revision}", subset="main")


def test_a_gated_data_set_comes_with_the_advice_to_log_in(monkeypatch):
    import datasets

    def refuse(*_, **__):
        raise datasets.exceptions.DatasetNotFoundError("Dataset 'a/b' is a gated dataset on the Hub.")

    monkeypatch.setattr(datasets, "load_dataset_builder", refuse)
    monkeypatch.setattr(datasets, "load_dataset", refuse)
    for subset in (None, "main"):
        with pytest.raises(UserError, match=r"is a gated dataset.*log in with `hf auth login` or set HF_TOKEN"):
            read("a/b", subset=subset)


def test_an_at_sign_may_be_part_of_a_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saved(tmp_path / "rows@2/a.csv", "text\na")
    saved(tmp_path / "rows/a.csv", "text\nb")
    assert texts("rows@2") == [["a"]]
    with pytest.raises(UserError, match="only a hub name has revisions"):
        read("rows@3")


@pytest.mark.parametrize("name", ["a\0b.jsonl", "a\0/*.csv", "a" * 5000, "a" * 300 + "/*", "a/" * 3000, "\ud800.csv"])
def test_a_path_that_cannot_exist_is_a_plain_error(tmp_path, name):
    with pytest.raises(UserError, match="Check the path"):
        read(f"{tmp_path}/{name}")
    with pytest.raises(UserError, match=r"Check the path|no sub-folder"):
        read(tmp_path, subset=name)


def test_rows_from_python_keep_their_other_columns_as_they_are():
    import pandas

    others = {"day": datetime.date(2024, 1, 2), "pair": (1, 2), "keys": {1: "a"}, "list": [None, 1.5], "none": None}
    [prompt] = read(iter([{"prompt": "a", **others}]), as_prompt)
    assert prompt.columns == others
    assert texts(pandas.DataFrame([{"text": "a"}, {"prompt": "b", "completion": "c"}])) == [["a"], ["b", "c"]]
    with pytest.raises(UserError, match="a list of rows, not this dict"):
        read({"text": "a"})


def test_the_files_that_a_flag_names(tmp_path):
    first, second = (saved(tmp_path / name, "text\na") for name in ("train.csv", "more/test.csv"))
    saved(tmp_path / "more/weights.safetensors", "")
    assert files_of(tmp_path) == files_of(tmp_path / "**/*.csv") == [second, first]
    assert files_of(tmp_path, "more") == files_of(str(second)) == [second]
    for other in ("openai/gsm8k", [{"text": "a"}], None, "a\0b", "a\0/*", "a" * 5000):
        assert files_of(other) == []
