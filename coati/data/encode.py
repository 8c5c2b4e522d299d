"""Encode whole data sets. Every row that is shortened or dropped is counted, by reason."""

import hashlib
import logging
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from jinja2 import TemplateError

from coati.batch import Row
from coati.data.codec import Codec, common_start, fit
from coati.data.conversation import Conversation, Pair, Prompt, Turn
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
        kept = _cut(row, max_len, limit_flag)
        return kept, len(kept.trained) < len(row.trained)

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


def encode_preferences(items: Sequence[Pair], codec: Codec, max_len: int, flag: str) -> Sequence[tuple[Row, ...]]:
    """Chosen and rejected rows for a language model. The answers after the turns that both share are trained."""

    def encode(pair: Pair) -> tuple[tuple[Row, ...], bool]:
        if pair.chosen.turns == pair.rejected.turns:
            raise _Dropped("chosen and rejected are identical")
        if not (pair.chosen.turns and pair.rejected.turns):
            raise _Dropped("no messages")
        shared = common_start(pair.chosen.turns, pair.rejected.turns)
        rows = [codec.answers(side, shared) for side in pair]
        excess = max(row.trained[-1] + 1 if row.trained else 0 for row in rows) - max_len
        if excess > 0 and shared:
            prompt = _shorter_prompt(pair.chosen.with_turns(*pair.chosen.turns[:shared]), codec, excess, max_len // 2)
            rows = [codec.answers(side.with_turns(*prompt, *side.turns[shared:]), len(prompt)) for side in pair]
        chosen, rejected = (_cut(row, max_len, "--max_len") for row in rows)
        if chosen.tokens == rejected.tokens:
            raise _Dropped("chosen and rejected are identical" + " within --max_len" * (excess > 0))
        return (chosen, rejected), excess > 0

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


def fingerprint(encoded_rows: Sequence[Any]) -> str:
    """A hash of the content and order of what an `encode_*` function gave."""
    digest = hashlib.sha256()
    for item in encoded_rows:
        rows = [Row(item.tokens, ())] if isinstance(item, EncodedPrompt) else [item] if isinstance(item, Row) else item
        digest.update(repr([(row.tokens, list(row.trained)) for row in rows]).encode())
    return digest.hexdigest()


def _cut(row: Row, max_len: int, limit_flag: str) -> Row:
    """Up to the last trained token that fits."""
    trained = [index for index in row.trained if index < max_len]
    if not trained:
        raise _Dropped(f"the prompt leaves no room for the answer in {limit_flag}" if row.trained else "no answer")
    return Row(row.tokens[: trained[-1] + 1], trained)


def _shorter_prompt(prompt: Conversation, codec: Codec, excess: int, least: int) -> tuple[Turn, ...]:
    """Without `excess` tokens of its oldest text, as long as `least` tokens stay."""
    if prompt.turns[-1].role == "assistant":  # the sides part at a question, so all of this is earlier exchanges
        asked = prompt.with_turns(*prompt.turns, Turn("user", ""))
        return fit(asked, codec.prompt, max(len(codec.prompt(asked)) - excess, least))[0].turns[:-1]
    seen, _ = fit(prompt, codec.prompt, max(len(codec.prompt(prompt)) - excess, least))
    if seen != prompt and not any(turn.content for turn in seen.turns):
        raise _Dropped("the template leaves no room for the prompt in --max_len")
    return seen.turns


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
