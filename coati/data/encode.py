"""Encode whole data sets. Every row that is shortened or dropped is counted, by reason."""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from jinja2 import TemplateError

from coati.batch import Row
from coati.data.codec import Codec, fit
from coati.data.conversation import Conversation, Pair, Prompt
from coati.errors import UserError, brief

log = logging.getLogger(__name__)

In = TypeVar("In")
Out = TypeVar("Out")


@dataclass(frozen=True)
class EncodedPrompt:
    prompt: Prompt
    seen: Conversation  # what is left of it within --max_input_len
    tokens: list[int]


class _Dropped(Exception):
    pass


def encode_answers(
    items: Sequence[Conversation], codec: Codec, max_len: int, flag: str, limit_flag: str = "--max_len"
) -> list[Row]:
    def encode(conversation: Conversation) -> tuple[Row, bool]:
        row = codec.answers(conversation) if conversation.turns else Row([], [])
        trained = [index for index in row.trained if index < max_len]
        if not trained:
            raise _Dropped(f"the prompt leaves no room for the answer in {limit_flag}" if row.trained else "no answer")
        return Row(row.tokens[: trained[-1] + 1], trained), len(trained) < len(row.trained)

    return _encode_all(items, encode, flag, f"cut at {limit_flag} {max_len}")


def encode_pairs(items: Sequence[Pair], codec: Codec, max_len: int, flag: str) -> list[tuple[Row, ...]]:
    def encode(pair: Pair) -> tuple[tuple[Row, ...], bool]:
        if not (pair.chosen.turns and pair.rejected.turns):
            raise _Dropped("no messages")
        (chosen, good), (rejected, bad) = (fit(side, codec.whole, max_len) for side in pair)
        shortened = (chosen, rejected) != pair
        if max(len(good), len(bad)) > max_len:
            raise _Dropped("the template alone is longer than --max_len")
        if good == bad:
            raise _Dropped("chosen and rejected are identical" + " within --max_len" * (pair.chosen != pair.rejected))
        return (Row.scored(good), Row.scored(bad)), shortened

    return _encode_all(items, encode, flag, f"shortened to --max_len {max_len}")


def encode_prompts(items: Sequence[Prompt], codec: Codec, max_len: int, flag: str) -> list[EncodedPrompt]:
    def encode(prompt: Prompt) -> tuple[EncodedPrompt, bool]:
        if not any(turn.content.strip() for turn in prompt.conversation.turns):
            raise _Dropped("the prompt is empty")
        seen, tokens = fit(prompt.conversation, codec.prompt, max_len)
        if len(tokens) > max_len or not any(turn.content for turn in seen.turns):
            raise _Dropped("the template leaves no room for the prompt in --max_input_len")
        return EncodedPrompt(prompt, seen, tokens), seen != prompt.conversation

    return _encode_all(items, encode, flag, f"truncated to --max_input_len {max_len}")


def _encode_all(items: Sequence[In], encode: Callable[[In], tuple[Out, bool]], flag: str, cut: str) -> list[Out]:
    kept, shortened = [], 0
    dropped: Counter[str] = Counter()
    for item in items:
        try:
            encoded, was_shortened = encode(item)
        except _Dropped as reason:
            dropped[str(reason)] += 1
        except TemplateError as error:
            dropped[f"the chat template refuses it: {brief(error)}"] += 1
        else:
            kept.append(encoded)
            shortened += was_shortened
    notes = [f"{count} dropped ({reason})" for reason, count in dropped.items()]
    if not kept:
        raise UserError(
            f"{flag} has no usable rows: {'; '.join(notes)}. Fix the rows, or raise the limit if one is named."
        )
    notes += [f"{shortened} {cut}"] * bool(shortened)
    log.log(logging.WARNING if notes else logging.INFO, "%s: %s.", flag, "; ".join([f"{len(kept)} rows kept", *notes]))
    return kept
