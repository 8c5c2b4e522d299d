"""Encode whole data sets into memory-mapped files. Every row that is shortened or dropped is counted, by reason.

With `cut`, a row above `max_len` is shortened. Without it, `max_len` is what the model can read, and such a row is
dropped.
"""

import hashlib
import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from jinja2 import TemplateError

from coati import images, migration
from coati.batch import Row
from coati.data.cache import built_once
from coati.data.codec import Codec, Use
from coati.data.conversation import IDENTICAL, Conversation, Pair, Prompt, Texts, Turn, common_start, drop_reason
from coati.data.packing import pack_tokens, unpack_tokens
from coati.data.shapes import answer_of
from coati.data.store import Mapped, Store, Writer
from coati.data.tokenizing import LONG_TEXT, Encode, excess, fit, uncut
from coati.errors import UserError, brief
from coati.images import Image

log = logging.getLogger(__name__)

Item = TypeVar("Item", Conversation, Pair, Prompt, Texts)
Numbers = Sequence[Sequence[int]]  # an encoded row, as it is stored

_CHUNK_ROWS, _CHUNK_CHARACTERS = 512, 500_000
_WORTH_ANNOUNCING = 50_000  # rows
_SEVERAL = "become several sequences, because a later prompt does not start with the earlier turns"


@dataclass(frozen=True)
class EncodedPrompt:
    prompt: Prompt
    seen: Conversation  # what is left of it within --max_input_len
    tokens: list[int]


class Sides(NamedTuple):
    """A pair, encoded for a language model. A side has several rows only where the template rewrites history."""

    chosen: tuple[Row, ...]
    rejected: tuple[Row, ...]


class Feedback(NamedTuple):
    answers: Sequence[Sequence[Row]]
    desirable: list[bool]


class _Dropped(Exception):
    """A row cannot be used. The message is the reason under which it is counted."""


class _NoRoom(_Dropped):
    """A row does not fit its limit."""


def encode_answers(
    items: Sequence[Conversation],
    codec: Codec,
    max_len: int,
    flag: str,
    limit_flag: str = "--max_len",
    cut: bool = True,
) -> Mapped[tuple[Row, ...]]:
    """The rows of each conversation, which are trained together."""

    def encode(conversation: Conversation) -> tuple[Numbers, bool]:
        rows = codec.answers(conversation, limit=max_len)
        if not cut and _end_of(rows) > max_len:
            raise _too_long(max_len, limit_flag)
        kept = _cut(rows, max_len, limit_flag)
        if len(kept) > 1:
            codec.notes.add(_SEVERAL)
        return _numbers(kept), sum(len(row.trained) for row in kept) < sum(len(row.trained) for row in rows)

    return _encode_all(items, encode, codec, "answers", flag, f"cut at {limit_flag} {max_len}", cut).map(_rows)


def encode_feedback(items: Sequence[Texts], codec: Codec, max_len: int, flag: str, cut: bool = True) -> Feedback:
    if not items:
        return Feedback((), [])
    assert isinstance(items, Mapped)
    answers = encode_answers(items.map(answer_of), codec, max_len, flag, cut=cut)
    return Feedback(answers, ["desirable" in items[int(index)].named for index in answers.origins])


def encode_pairs(
    items: Sequence[Pair], codec: Codec, max_len: int, flag: str, cut: bool = True
) -> Mapped[tuple[Row, ...]]:
    """The chosen and the rejected text of each pair, for a reward model."""

    def encode(pair: Pair) -> tuple[Numbers, bool]:
        (lost, good), (other_lost, bad) = (_fitted(side, codec.whole, max_len, "--max_len", cut) for side in pair)
        if max(len(good), len(bad)) > max_len:
            raise _NoRoom("the template alone is longer than --max_len")
        if good == bad:
            raise _Dropped(f"{IDENTICAL} within --max_len" if cut else IDENTICAL)
        return [good, bad], lost + other_lost > 0

    return _encode_all(items, encode, codec, "whole", flag, f"shortened to --max_len {max_len}", cut).map(_scored)


def encode_preferences(items: Sequence[Pair], codec: Codec, max_len: int, flag: str, cut: bool = True) -> Mapped[Sides]:
    """Both sides of each pair, for a language model. All answers after the turns that both share are trained."""

    def rows_of(pair: Pair, since: int, limit: int | None) -> list[Sequence[Row]]:
        sides = [codec.answers(side, since, limit) for side in pair]
        keeps_all = codec.rules.trains_every_sequence
        if max(map(len, sides)) > 1:
            codec.notes.add(_SEVERAL if keeps_all else "are trained only up to where history is rewritten")
        return [rows if keeps_all else rows[:1] for rows in sides]

    def shortened(pair: Pair, shared: int) -> tuple[list[Sequence[Row]], bool]:
        limit, was_huge = None, False
        if codec.rules.encodes_by_turn and max(side.characters for side in pair) > LONG_TEXT:  # too much to tokenize
            limit, whole = 2 * max_len, pair
            pair, shared = _with_shorter_prompt(pair, shared, codec, None, max_len)
            was_huge = pair != whole
        sides = rows_of(pair, shared, limit)
        over = max(map(_end_of, sides)) - max_len
        if over > 0 and shared:
            pair, shared = _with_shorter_prompt(pair, shared, codec, over, max_len // 2)
            sides = rows_of(pair, shared, limit)
        return sides, over > 0 or was_huge

    def encode(pair: Pair) -> tuple[Numbers, bool]:
        shared = common_start(pair.chosen.turns, pair.rejected.turns)
        sides, was_shortened = shortened(pair, shared) if cut else (rows_of(pair, shared, max_len), False)
        if not cut and max(map(_end_of, sides)) > max_len:
            raise _too_long(max_len, "--max_len")
        chosen, rejected = (_cut(rows, max_len, "--max_len") for rows in sides)
        if [row.tokens for row in chosen] == [row.tokens for row in rejected]:
            raise _Dropped(f"{IDENTICAL} within --max_len" if cut else IDENTICAL)
        boundary = [[len(chosen)]] if len(chosen) + len(rejected) > 2 else []
        return [*_numbers(chosen + rejected), *boundary], was_shortened

    def decode(numbers: list[list[int]]) -> Sides:
        [count] = numbers.pop() if len(numbers) % 2 else [1]
        return Sides(_rows(numbers[: 2 * count]), _rows(numbers[2 * count :]))

    return _encode_all(items, encode, codec, "answers", flag, f"shortened to --max_len {max_len}", cut).map(decode)


def encode_prompts(
    items: Sequence[Prompt],
    codec: Codec,
    max_len: int,
    flag: str,
    limit_flag: str = "--max_input_len",
    cut: bool = True,
) -> Mapped[EncodedPrompt]:
    def encode(prompt: Prompt) -> tuple[Numbers, bool]:
        lost, tokens = _fitted(prompt.conversation, codec.prompt, max_len, limit_flag, cut)
        if len(tokens) > max_len or not prompt.conversation.shortened(lost).characters:
            raise _NoRoom(f"the template leaves no room for the prompt in {limit_flag}")
        return [tokens, [lost]], lost > 0

    def decode(index: int) -> EncodedPrompt:
        prompt, (tokens, [lost]) = items[int(stored.origins[index])], stored[index]
        return EncodedPrompt(prompt, codec.seen(prompt.conversation.shortened(lost)), tokens)

    stored = _encode_all(items, encode, codec, "prompt", flag, f"truncated to {limit_flag} {max_len}", cut)
    return Mapped(stored.origins, decode, stored.fingerprint, stored.offered, stored.longest, stored.has_images)


def encode_texts(
    items: Sequence[Texts], codec: Codec, max_len: int, flag: str, skip: bool, cut: bool = True
) -> Mapped[tuple[Row, ...]]:
    """For a reward model to score. A row that has no text, or that the template refuses, is an error unless `skip`."""

    def encode(texts: Texts) -> tuple[Numbers, bool]:
        problem, named = "there is no text to score", texts.named.values()
        try:
            found = [_fitted(text, codec.whole, max_len, "--max_len", cut) if text.turns else (0, []) for text in named]
            if all(tokens for _, tokens in found):
                return [tokens for _, tokens in found], any(lost for lost, _ in found)
        except TemplateError as error:
            problem = f"the chat template refuses it: {brief(error)}"
        raise _Dropped(problem) if skip else UserError(f"{texts.where}: {problem}. Fix or remove that row.")

    return _encode_all(items, encode, codec, "whole", flag, f"shortened to {max_len} tokens", skip, cut).map(_scored)


def longest(encoded_rows: Sequence[Any]) -> int:
    """The most tokens in one sequence of these rows or prompts; 0 if there are none."""
    if isinstance(encoded_rows, Mapped):
        return encoded_rows.longest
    return max((len(row.tokens) for item in encoded_rows for row in _rows_in(item)), default=0)


def image_sizes(data: Iterable[Sequence[Any]], sampled: int = 100) -> list[tuple[int, int]]:
    """Among the first encoded rows or prompts of each set, find the most image tokens, and give those images' sizes."""
    rows = (row.tokens for items in data for row in _rows_in(list(islice(items, sampled))))
    fullest = max(rows, key=lambda tokens: len(images.image_tokens(tokens)), default=[])
    return [image.size for image, _ in images.image_spans(fullest)]


def fingerprint(encoded_rows: Sequence[Any]) -> str:
    """A hash of the tokens, in order. Checkpoints store it, so what is hashed must never change."""
    if isinstance(encoded_rows, Mapped):
        return encoded_rows.fingerprint
    digest = hashlib.sha256()
    for item in encoded_rows:
        digest.update(repr([(row.tokens, list(row.trained)) for row in _rows_in(item)]).encode())
    return digest.hexdigest()


def with_images_hint(*conversations: Conversation) -> str:
    """What to add to the reason why a row does not fit, since no limit shortens an image."""
    return ", and --max_image_pixels makes images take fewer tokens" * any(text.images for text in conversations)


def _rows_in(item: Any) -> list[Row]:
    """Those of a prompt, a row, or nested lists and tuples of them, such as a pair's two sides."""
    if isinstance(item, list | tuple):
        return [row for part in item for row in _rows_in(part)]
    return [Row(item.tokens, ())] if isinstance(item, EncodedPrompt) else [item] if isinstance(item, Row) else []


def _fitted(text: Conversation, encode: Encode, max_len: int, limit_flag: str, cut: bool) -> tuple[int, list[int]]:
    """How many characters the text loses, and its tokens."""
    if cut:
        return excess(text, encode, max_len)
    if (tokens := uncut(text, encode, max_len)) is None:
        raise _too_long(max_len, limit_flag)
    return 0, tokens


def _too_long(max_len: int, limit_flag: str) -> _Dropped:
    return _NoRoom(f"longer than the {max_len} tokens that fit; {limit_flag} cuts such rows instead")


def _end_of(rows: Sequence[Row]) -> int:
    """How many tokens the longest row has, up to its last trained one."""
    return max((row.trained[-1] + 1 for row in rows if row.trained), default=0)


def _scored(texts: list[list[int]]) -> tuple[Row, ...]:
    return tuple(map(Row.scored, texts))


def _numbers(rows: Sequence[Row]) -> Numbers:
    return [numbers for row in rows for numbers in (row.tokens, row.trained)]


def _rows(numbers: list[list[int]]) -> tuple[Row, ...]:
    return tuple(map(Row, numbers[::2], numbers[1::2]))


def _cut(rows: Sequence[Row], max_len: int, limit_flag: str) -> list[Row]:
    """Each row that has a trained token within `max_len`, up to the last of those."""
    kept = []
    for row in rows:
        if trained := [index for index in row.trained if index < max_len]:
            kept.append(Row(row.tokens[: trained[-1] + 1], trained))
    if not kept:
        if any(row.trained for row in rows):
            raise _NoRoom(f"the prompt leaves no room for the answer in {limit_flag}")
        raise _Dropped("no answer")
    return kept


def _with_shorter_prompt(pair: Pair, shared: int, codec: Codec, over: int | None, least: int) -> tuple[Pair, int]:
    """The `shared` turns lose `over` tokens of their oldest text (None: all), as long as `least` tokens stay."""
    if not shared:
        return pair, 0
    prompt = pair.chosen.with_turns(*pair.chosen.turns[:shared])
    is_history = prompt.turns[-1].role == "assistant"  # the sides part at a question
    asked = prompt.with_turns(*prompt.turns, Turn("user", "")) if is_history else prompt
    seen, _ = fit(asked, codec.prompt, least if over is None else max(len(codec.prompt(asked)) - over, least))
    if not is_history and seen != prompt and not seen.characters:
        raise _NoRoom("the template leaves no room for the prompt in --max_len")
    turns = seen.turns[:-1] if is_history else seen.turns
    return Pair(*(side.with_turns(*turns, *side.turns[shared:]) for side in pair)), len(turns)


def _encode_all(
    items: Sequence[Item],
    encode: Callable[[Item], tuple[Numbers, bool]],
    codec: Codec,
    use: Use,
    flag: str,
    if_cut: str,
    *settings: object,
) -> Mapped[list[list[int]]]:
    """`if_cut` is the note on a shortened row. With `settings`, it must name all that `encode` depends on."""

    def build(writer: Writer) -> None:
        dropped, remarks, most = Counter[str](), Counter[str](), 0
        for chunk in _chunks(items):
            with codec.read_ahead([text for _, item in chunk for text in _conversations(item)], use):
                for index, item in chunk:
                    codec.notes.clear()
                    try:
                        if reason := drop_reason(item):
                            raise _Dropped(reason)
                        numbers, was_shortened = encode(item)
                    except _NoRoom as error:
                        dropped[f"dropped ({error}{with_images_hint(*_conversations(item))})"] += 1
                    except _Dropped as error:
                        dropped[f"dropped ({error})"] += 1
                    except TemplateError as error:
                        dropped[f"dropped (the chat template refuses it: {brief(error)})"] += 1
                    else:
                        writer.add(pack_tokens(numbers, any(_images(item))), index)
                        remarks.update(sorted(codec.notes) + [if_cut] * was_shortened)
                        most = max(most, *map(len, numbers))
        writer.finish([f"{count} {note}" for note, count in (dropped + remarks).items()], most)

    if len(items) >= _WORTH_ANNOUNCING:
        log.info("%s: encoding %d rows, unless the cache has them.", flag, len(items))
    key, has_images = None, items.has_images if isinstance(items, Mapped) else any(map(_images, items))
    if isinstance(items, Mapped) and (tokenizer := codec.identity(has_images)):
        key = _hash(_code_hash(), items.fingerprint, tokenizer, encode.__qualname__, if_cut, repr(settings))
    store: Store = built_once(key, build)
    if not len(store.origins):
        reasons = "; ".join(store.notes) or "none is left"
        raise UserError(f"{flag} has no usable rows: {reasons}. Fix the rows, or change the limit if one is named.")
    summary = "; ".join([f"{len(store.origins)} rows kept", *store.notes])
    log.log(logging.WARNING if store.notes else logging.INFO, "%s: %s.", flag, summary)

    def unpacked(index: int) -> list[list[int]]:
        return unpack_tokens(store[index], lambda: _images(items[int(store.origins[index])]))

    return Mapped(store.origins, unpacked, store.digest, len(items), store.longest, has_images)


def _chunks(items: Iterable[Item]) -> Iterator[list[tuple[int, Item]]]:
    chunk, characters = [], 0
    for index, item in enumerate(items):
        chunk.append((index, item))
        characters += sum(text.characters for text in _conversations(item))
        if len(chunk) == _CHUNK_ROWS or characters > _CHUNK_CHARACTERS:
            yield chunk
            chunk, characters = [], 0
    yield chunk


def _conversations(item: Conversation | Pair | Prompt | Texts) -> list[Conversation]:
    if isinstance(item, Prompt):
        item = item.conversation
    texts = item.named.values() if isinstance(item, Texts) else item if isinstance(item, Pair) else [item]
    return [text for text in texts if text.turns]


def _images(item: Conversation | Pair | Prompt | Texts) -> list[Image]:
    return [image for text in _conversations(item) for image in text.images]


@cache
def _code_hash() -> str:
    """A hash of the code that encodes rows, so that the cache never serves rows which other code has encoded."""
    folders = Path(__file__).parent, Path(images.__file__).parent
    files = [*sorted(file for folder in folders for file in folder.glob("*.py")), Path(migration.__file__)]
    return _hash(*(file.read_text("utf-8") for file in files))


def _hash(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()
