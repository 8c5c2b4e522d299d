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
def test_utf_8_and_what_a_mark_names_are_read_as_written(text, encoding):
    assert decoded(text.encode(encoding)) == text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("unit", ["日本語", "привет ", "😀😀a", "한국어"])
def test_a_character_may_span_two_blocks(unit, encoding):
    for shift in range(4):
        text = "a" * shift + unit * 30_000
        assert decoded(("\ufeff" * (encoding == "utf-16-be") + text).encode(encoding)) == text


FOREIGN = [("Où? À l'été.", "cp1252"), ("Где Москва", "cp1251"), ("北京在哪里", "gbk"), ("Łódź leży", "cp1250")]
FOREIGN += [("これは表", "shift_jis")]  # its last byte is a backslash's


@pytest.mark.parametrize(("text", "encoding"), FOREIGN, ids=[encoding for _, encoding in FOREIGN])
@pytest.mark.parametrize(("name", "row"), [("a.txt", "%s\n"), ("a.csv", "%s\n"), ("a.jsonl", '{"text": "%s"}\n')])
@pytest.mark.parametrize("before", [1, 20_000])
def test_a_code_page_is_refused_at_its_line_and_read_once_it_is_named(tmp_path, text, encoding, name, row, before):
    path = saved(tmp_path / name, (row % "text" * before + row % text).encode(encoding))
    with pytest.raises(UserError, match=f"line {before + 1}: this has bytes that are no text.*encoding cp1252"):
        read(path)
    assert read(path, encoding=encoding)[-1].turns[0].content == text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_a_byte_order_mark_wins_over_the_setting(tmp_path, encoding):
    assert texts(saved(tmp_path / "a.txt", "\ufeffЁж é".encode(encoding)), encoding="cp1252") == [["Ёж é"]]


@pytest.mark.parametrize(("text", "encoding"), [("hello", "utf-16-be"), ("é", "utf-16-le")])
@pytest.mark.parametrize("name", ["a.txt", "a.jsonl"])
def test_utf_16_without_a_mark_asks_for_the_encoding_and_is_read_with_it(tmp_path, name, text, encoding):
    path = saved(tmp_path / name, (text if name == "a.txt" else lines([{"text": text}])).encode(encoding))
    with pytest.raises(UserError, match="set encoding"):
        read(path)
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
