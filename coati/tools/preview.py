"""`coati data`: rows as coati understands them. Without --pretrain it loads neither torch nor transformers."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import groupby
from pathlib import Path
from statistics import median_low
from typing import TYPE_CHECKING, Any

from coati.config.data import PreviewConfig
from coati.data import Conversation, DataSource, Mapped, Pair, Prompt, as_answer, as_pairs, as_prompt, read_rows
from coati.data.conversation import drop_reason
from coati.errors import UserError
from coati.images import Image, image_tokens, map_images

if TYPE_CHECKING:
    from coati.batch import Row
    from coati.data import Codec

log = logging.getLogger(__name__)

MARKS = "\u27e6\u27e7"  # double square brackets, which real text rarely has
NEXT_SEQUENCE = "\n\u2042\n"  # an asterism, between the sequences that one dialogue becomes
_TASKS: dict[str, Callable[..., Any]] = {"sft": as_answer, "reward": as_pairs, "prompts": as_prompt}


def preview(config: PreviewConfig) -> Iterator[dict[str, Any]]:
    """The rows that training would keep. The counts are logged."""
    if config.pretrain is None and (config.render or config.max_len):
        flag = "--render" if config.render else "--max_len"
        raise UserError(f"{flag} needs a tokenizer. Name a model with --pretrain.")
    source = DataSource.open(config.file, "", config.subset)
    rows = read_rows(source, source.split(config.split), _TASKS[config.task], config, config.max_datasets_size)
    return _without_tokens(rows, source.label) if config.pretrain is None else _with_tokens(rows, config, source.label)


def _without_tokens(rows: Mapped[Any], label: str) -> Iterator[dict[str, Any]]:
    dropped = Counter[str]()
    for item in rows:
        if reason := drop_reason(item):
            dropped[reason] += 1
        else:
            yield _content(item)
    notes = [f"{count} dropped ({reason})" for reason, count in dropped.items()]
    if dropped.total() == len(rows):
        raise UserError(f"{label} has no usable rows: {'; '.join(notes) or 'none is left'}. Fix them.")
    summary = "; ".join([f"{len(rows) - dropped.total()} rows kept", *notes])
    log.log(logging.WARNING if dropped else logging.INFO, "%s: %s.", label, summary)


def _with_tokens(rows: Mapped[Any], config: PreviewConfig, label: str) -> Iterator[dict[str, Any]]:
    codec, encoded = _encoded(rows, config, label)
    lengths = []
    for index, sides in zip(encoded.origins, encoded, strict=True):
        line = _content(rows[index])
        named = {"chosen_": sides[:1], "rejected_": sides[1:]} if config.task == "reward" else {"": sides}
        for prefix, parts in named.items():
            lengths += [len(row.tokens) for row in parts]
            line[f"{prefix}tokens"] = sum(len(row.tokens) for row in parts)
            if for_images := sum(len(image_tokens(row.tokens)) for row in parts):
                line[f"{prefix}image_tokens"] = for_images
            if config.task == "sft":
                line["trained_tokens"] = sum(len(row.trained) for row in parts)
            if len(parts) > 1:
                line["sequences"] = len(parts)
            if config.render:
                line[f"{prefix}rendered"] = NEXT_SEQUENCE.join(marked(row, codec) for row in parts)
        yield line
    figures = sum(lengths), min(lengths), median_low(lengths), max(lengths)
    log.info("%d tokens in all; in one text at least %d, median %d, at most %d.", *figures)


def _encoded(rows: Mapped[Any], config: PreviewConfig, label: str) -> "tuple[Codec, Mapped[tuple[Row, ...]]]":
    from coati.assembly.builders import codec_of
    from coati.batch import Row
    from coati.data import encode_answers, encode_pairs, encode_prompts
    from coati.models import Source
    from coati.models.lengths import SHORT_PROMPT, SHORT_ROW, row_limit

    model = Source.open(str(config.pretrain), "--pretrain", trust_remote_code=config.trust_remote_code)
    model = model.with_image_limit(config.max_image_pixels)
    model = model.as_classifier(new_head=True) if config.task == "reward" else model.as_language_model()
    codec = codec_of(model, config)
    max_len, cut = row_limit(config, model, SHORT_PROMPT if config.task == "prompts" else SHORT_ROW)
    codec.choose_template(config.template, map(_conversation, rows))
    if config.task == "reward":
        return codec, encode_pairs(rows, codec, max_len, label, cut)
    if config.task == "sft":
        return codec, encode_answers(rows, codec, max_len, label, cut=cut)
    room = max_len if cut else max_len - 1  # a reply needs at least one token
    prompts = encode_prompts(rows, codec, room, label, "--max_len", cut)
    return codec, prompts.map(lambda item: (Row(item.tokens, ()),))


def marked(row: "Row", codec: "Codec") -> str:
    """Cut by the decoded starts of the row, because a token alone may decode otherwise than in its place."""
    trained, parts, end, done = set(row.trained), [], 0, ""
    for is_trained, run in groupby(range(len(row.tokens)), trained.__contains__):
        end += len(list(run))
        text = codec.tokenizer.decode(row.tokens[:end], clean_up_tokenization_spaces=False)
        parts.append(text[len(done) :].join(MARKS) if is_trained else text[len(done) :])
        done = text
    return "".join(parts)


def _conversation(item: Conversation | Pair | Prompt) -> Conversation:
    return item.chosen if isinstance(item, Pair) else item.conversation if isinstance(item, Prompt) else item


def _content(item: Conversation | Pair | Prompt) -> dict[str, Any]:
    """In a shape that coati reads."""
    first = _conversation(item)
    options = {"tools": list(first.tools), "chat_template_kwargs": first.template_kwargs}
    return map_images(_turns(item, first), _named) | {name: value for name, value in options.items() if value}


def _named(image: Image) -> str:
    """An image's path or, where it came as bytes, its size."""
    return str(image.source if isinstance(image.source, Path) else image)


def _turns(item: Conversation | Pair | Prompt, first: Conversation) -> dict[str, Any]:
    """Strings where the row is continued as it is, else messages."""
    said, is_plain = [turn.content for turn in first.turns], first.style == "plain" and not first.images
    if isinstance(item, Prompt):
        return {"prompt": said[0] if is_plain else first.messages}
    if isinstance(item, Pair):
        if not is_plain or item.rejected.style != "plain":
            (prompt, chosen), (_, rejected) = map(_split_at_prefill, item)
            return prompt | {"chosen": chosen, "rejected": rejected}
        prompt = {} if first.is_bare_text else {"prompt": said[0]}
        return prompt | {"chosen": said[-1], "rejected": item.rejected.turns[-1].content}
    if not is_plain:
        prompt, messages = _split_at_prefill(first)
        return prompt | {"completion" if prompt else "messages": messages}
    return {"text": said[0]} if first.is_bare_text else {"prompt": said[0], "completion": said[1]}


def _split_at_prefill(conversation: Conversation) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """A `prompt` column if an answer has a prefill, and the other messages."""
    messages = [turn.message | {"weight": 0} if turn.is_context else turn.message for turn in conversation.turns]
    for index, turn in enumerate(conversation.turns):
        if turn.prefill:
            prefill = {"role": turn.role, "content": turn.content[: turn.prefill]}
            rest = messages[index] | {"content": turn.content[turn.prefill :]}
            return {"prompt": [*messages[:index], prefill]}, [rest, *messages[index + 1 :]]
    return {}, messages
