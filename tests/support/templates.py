"""Real chat templates, read from the installed `trl` package, on a tokenizer of bytes."""

import re
from importlib.util import find_spec
from pathlib import Path

import pytest
from transformers.utils.chat_parsing.content_parsers import CONTENT_PARSERS

from coati.data import Codec
from coati.embedded.tokenizer import built_in_tokenizer

_CONTROL = r"<\|[\w\"]+\|?>|<\w+\|>|<\uff5c[^<>\uff5c]+\uff5c>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]|</?assistant>"


def trl_template(name):
    if not (spec := find_spec("trl")):
        pytest.skip("needs trl")
    return Path(spec.origin).with_name("chat_templates").joinpath(f"{name}.jinja").read_text("utf-8")


def trl_templates():
    """The names of all of them. Without trl, one name that `trl_template` skips."""
    spec = find_spec("trl")
    return sorted(path.stem for path in Path(spec.origin).with_name("chat_templates").glob("*.jinja")) if spec else [""]


def is_readable(name):
    """Before 5.24, transformers cannot parse the Python calls that most of LFM 2's templates write."""
    return "python-call-list" in CONTENT_PARSERS or not name.startswith(("lfm2_2_5", "lfm2_v2"))


def codec_for(template, options=None):
    """The template's control tokens are special, but only EOS is known to stop a reply, as in a base model."""
    tokenizer = built_in_tokenizer()
    tokenizer.add_tokens(sorted(set(re.findall(_CONTROL, template))), special_tokens=True)
    tokenizer.chat_template = template
    return Codec(tokenizer, frozenset([tokenizer.eos_token_id]), options=options)


def trained_turns(codec, rows):
    """For each run of trained tokens: the tokens before it, and its own text."""
    turns = []
    for row in rows:
        trained = set(row.trained)
        for start in (index for index in row.trained if index - 1 not in trained):
            end = next(index for index in range(start, len(row.tokens) + 1) if index not in trained)
            turns.append((row.tokens[:start], codec.tokenizer.decode(row.tokens[start:end])))
    return turns
