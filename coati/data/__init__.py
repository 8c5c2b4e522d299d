"""Open a source, recognise its rows, and encode them."""

# mypy: implicit-reexport
# ruff: noqa: F401

from importlib import import_module
from typing import TYPE_CHECKING, Any

from coati.data.conversation import Conversation, Pair, Prompt, Turn
from coati.data.readers import read_rows
from coati.data.record import Record
from coati.data.shapes import as_answer, as_pair, as_pairs, as_prompt, as_texts
from coati.data.sources import DataSource
from coati.data.store import Mapped

if TYPE_CHECKING:
    from coati.data.codec import Codec
    from coati.data.encode import (
        EncodedPrompt,
        encode_answers,
        encode_pairs,
        encode_preferences,
        encode_prompts,
        encode_texts,
        fingerprint,
        longest,
    )


def __getattr__(name: str) -> Any:
    # Encoding imports torch, which `coati data` without --pretrain need not wait for.
    if name not in ("Codec", "EncodedPrompt", "fingerprint", "longest") and not name.startswith("encode_"):
        raise AttributeError(f"module 'coati.data' has no attribute {name!r}")
    return getattr(import_module("coati.data.encode"), name)
