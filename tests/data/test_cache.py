"""Encoded rows are built once, shared through a mapped file, and never served for other settings."""

import errno
import hashlib
import os
import struct
import sys
import tempfile

import pytest

from coati import UserError
from coati.data import Codec, cache, encode_answers, fingerprint
from coati.data.store import Writer
from coati.embedded.tokenizer import built_in_tokenizer
from tests.support.files import read, saved
from tests.support.runs import ROOT, run

ROWS = [{"question": "q" * number, "answer": "a" * number} for number in range(1, 6)]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("COATI_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "rows"


def encoded(rows=ROWS, max_len=99, change=lambda tokenizer: None, through=lambda items: items):
    tokenizer, items = built_in_tokenizer(), read(rows)
    codec = Codec(tokenizer, frozenset([tokenizer.eos_token_id]))
    codec.choose_template("auto", items)
    change(tokenizer)
    return encode_answers(through(items), codec, max_len, "--dataset")


def tokens(rows):
    return [(row.tokens, row.trained) for [row] in rows]


def test_the_second_run_maps_the_first_one_s_file_and_reports_the_same(folder, monkeypatch, messages):
    rows = [*ROWS, {"question": "q", "answer": ""}]
    first = encoded(rows)
    monkeypatch.setattr(Codec, "answers", lambda *_, **__: pytest.fail("encoded again"))
    assert tokens(encoded(rows)) == tokens(first)
    assert messages.text.count("5 rows kept; 1 dropped (no answer)") == 2
    [file] = folder.glob("*.rows")
    if sys.platform == "linux":
        import psutil

        assert str(file) in [mapping.path for mapping in psutil.Process().memory_maps()]


@pytest.mark.parametrize(
    "other",
    [
        {"rows": ROWS[::-1]},
        {"max_len": 13},
        {"change": lambda tokenizer: setattr(tokenizer, "chat_template", None)},
        {"change": lambda tokenizer: tokenizer.add_tokens(["qq"])},
        {"through": lambda items: items[1:]},
    ],
)
def test_whatever_changes_the_tokens_is_encoded_afresh(other):
    before, after = encoded(), encoded(**other)
    through = other.get("through", lambda items: items)
    uncached = encoded(**other | {"through": lambda items: list(through(items))})
    assert tokens(after) == tokens(uncached) != tokens(before)
    assert fingerprint(after) == fingerprint(uncached) != fingerprint(before)


def test_a_fingerprint_is_a_fixed_hash_of_the_tokens_alone():
    """Checkpoints store it, so a change here would keep them from resuming."""
    rows = encoded()
    numbers = [n for [row] in rows for n in (2, len(row.tokens), len(row.trained), *row.tokens, *row.trained)]
    assert fingerprint(rows) == hashlib.sha256(struct.pack(f"<{len(numbers)}i", *numbers)).hexdigest()
    assert fingerprint(encoded([{"question": "dropped", "answer": ""}, *ROWS], max_len=98)) == fingerprint(rows)


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-1], lambda data: b"\7" + data[1:]])
def test_a_damaged_file_is_built_again(folder, messages, damage):
    wanted = tokens(encoded())
    [file] = folder.glob("*.rows")
    file.write_bytes(damage(file.read_bytes()))
    assert tokens(encoded()) == wanted and "is damaged" in messages.text


def no_space(*_, **__):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def test_a_full_cache_is_left_clean_and_done_without(folder, monkeypatch, messages):
    def finish(writer, *notes, finish=Writer.finish):
        (no_space if str(writer.file.name).endswith(".part") else finish)(writer, *notes)

    wanted = tokens(encoded(through=list))
    monkeypatch.setattr(Writer, "finish", finish)
    assert tokens(encoded()) == wanted
    assert "No space left" in messages.text and "Set COATI_CACHE" in messages.text
    assert {path.suffix for path in folder.iterdir()} == {".lock"}


def test_a_full_temporary_folder_is_named(monkeypatch):
    monkeypatch.setattr(tempfile, "TemporaryFile", no_space)
    with pytest.raises(UserError, match=r"No space left.*TMPDIR"):
        read(ROWS)


def test_pruning_spares_what_a_run_is_using(folder, monkeypatch):
    in_use = encoded(ROWS[:1])
    [kept] = folder.glob("*.rows")
    idle, recent = (saved(folder / f"{name}.rows", "rows") for name in ("idle", "recent"))
    for path in (kept, idle):
        os.utime(path, (0, 0))
    encoded(ROWS[:2])
    assert [path.exists() for path in (kept, idle, recent)] == [True, False, True]
    monkeypatch.setattr(cache, "MOST_BYTES", 0)
    encoded(ROWS[:3])
    assert [path.exists() for path in (kept, recent)] == [True, False] and len(in_use) == 1


RANKS = """
import multiprocessing, os, time
from coati.data.cache import built_once

def build(writer):
    os.write(1, b"built ")
    time.sleep(0.3)  # while the others arrive
    writer.add(b"tokens ", 0)
    writer.finish()

def rank():
    together.wait()
    os.write(1, built_once("key", build)[0])

context = multiprocessing.get_context("fork")
together = context.Barrier(3)
for _ in range(3):
    context.Process(target=rank).start()
"""


def test_of_several_processes_one_builds_and_all_read():
    assert run(sys.executable, "-c", RANKS, cwd=ROOT).stdout.split() == ["built", "tokens", "tokens", "tokens"]
