"""Bytes become the text that was saved. Where the encoding cannot be known, the message names the setting for it."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from coati import UserError
from coati.config.data import DataOptions
from coati.data.formats import decoding
from tests.support.files import lines, read, saved, texts


def decoded(content):
    blocks = (content[start : start + decoding.BLOCK] for start in range(0, len(content), decoding.BLOCK))
    return "".join(decoding.text_of(blocks, "file", None))


@given(st.text("a é€“½¿\x1b日пж😀→", min_size=1), st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]))
def test_unicode_is_never_taken_for_a_code_page_however_odd_it_looks(text, encoding):
    assert decoded(text.encode(encoding)) == text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("unit", ["日本語", "привет ", "😀😀a", "한국어"])
def test_a_large_file_is_judged_by_whole_characters(unit, encoding):
    for shift in range(4):
        text = "a" * shift + unit * 30_000
        assert decoded(("\ufeff" * (encoding == "utf-16-be") + text).encode(encoding)) == text


@pytest.mark.parametrize("text", ["Où? À l'été, déjà créé.", "hyvää päivää", "a\n" * 200_000 + "café"], ids=len)
def test_windows_1252_is_read_with_a_warning_wherever_its_first_accent_stands(messages, text):
    assert decoded(text.encode("cp1252")) == text
    assert "read as Windows-1252" in messages.text and "--encoding" in messages.text


def test_a_file_is_not_read_to_its_end_to_find_its_encoding():
    blocks = iter(["é".encode() * (decoding.BLOCK // 2)] * 100)
    assert next(decoding.text_of(blocks, "file", None)).startswith("éé")
    assert len(list(blocks)) == 98


@pytest.mark.parametrize(
    ("text", "encoding"),
    [("привет", "cp1251"), ("こんにちは", "shift_jis"), ("你好", "gbk"), ("hello", "utf-16-be"), ("é", "utf-16-le")],
)
@pytest.mark.parametrize("name", ["a.txt", "a.jsonl"])
def test_what_is_ambiguous_asks_for_the_encoding_and_is_read_with_it(tmp_path, messages, name, text, encoding):
    path = saved(tmp_path / name, (text if name == "a.txt" else lines([{"text": text}])).encode(encoding))
    try:
        read(path)
    except UserError as error:
        assert "set encoding" in str(error)
    else:
        assert "set --encoding" in messages.text
    assert texts(path, encoding=encoding) == [[text]]


@pytest.mark.parametrize(("encoding", "bad"), [("utf-8", b"\xe9"), ("utf-16-le", b"\0\xd8"), ("cp1252", b"\x81")])
@pytest.mark.parametrize(("name", "row"), [("a.txt", "%s\n"), ("a.jsonl", '{"text": "%s"}\n')])
def test_with_an_encoding_a_bad_byte_costs_one_row(tmp_path, encoding, bad, name, row):
    content = "".join(row % text for text in ("é", "a?b", "ü")).encode(encoding).replace("?".encode(encoding), bad)
    path = saved(tmp_path / name, content)
    with pytest.raises(UserError, match="line 2: this has bytes that are no text"):
        read(path, encoding=encoding)
    assert texts(path, encoding=encoding, skip_bad_rows=True) == [["é"], ["ü"]]


def test_a_named_encoding_drops_the_mark(tmp_path):
    for encoding in ("utf-8", "utf-16-le"):
        assert texts(saved(tmp_path / "a.csv", '\ufeff"text"\né'.encode(encoding)), encoding=encoding) == [["é"]]


def test_a_wrong_encoding_is_refused(tmp_path):
    for name in ("klingon", "zlib", "a\0"):
        with pytest.raises(UserError, match="no text encoding"):
            DataOptions(encoding=name)
    with pytest.raises(UserError, match=r"is not utf-16 text.*Check encoding"):
        read(saved(tmp_path / "a.txt", "text"), encoding="utf-16")
