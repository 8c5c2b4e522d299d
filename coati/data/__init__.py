"""Read a file, recognise its rows, and encode them."""

from coati.data.codec import Codec
from coati.data.conversation import Conversation, Pair, Prompt, Turn
from coati.data.encode import (
    EncodedPrompt,
    encode_answers,
    encode_pairs,
    encode_preferences,
    encode_prompts,
    fingerprint,
)
from coati.data.readers import Record, read_records
from coati.data.shapes import as_answer, as_pair, as_prompt, is_pair

__all__ = [
    "Codec",
    "Conversation",
    "EncodedPrompt",
    "Pair",
    "Prompt",
    "Record",
    "Turn",
    "as_answer",
    "as_pair",
    "as_prompt",
    "encode_answers",
    "encode_pairs",
    "encode_preferences",
    "encode_prompts",
    "fingerprint",
    "is_pair",
    "read_records",
]
