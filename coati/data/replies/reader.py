"""The one reader of replies: tokens in, and the answer, the reasoning and the tool calls out."""

import hashlib
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

from transformers import PreTrainedTokenizerBase

from coati.data.control_tokens import BREAK, unquoted
from coati.data.conversation import Turn, common_start
from coati.data.replies import forms
from coati.data.replies.decoding import ReplyDecoder
from coati.data.replies.forms import CallForm, Template
from coati.data.replies.parser import Parser, Parts, Tools
from coati.data.replies.round_trip import RoundTrip
from coati.data.thoughts import THINK, Marks
from coati.data.tool_rows import schemas_by_name
from coati.errors import UserError

_COMMON_OPENING, _COMMON_CLOSING = "<tool_call>", "</tool_call>"
# In tokenizer_config.json, the hash of a response_template that coati has written.
_WRITTEN_HERE = "coati_response_template"


@dataclass(frozen=True)
class Reading:
    """What a reply says. No field holds the prompt's prefill or the end token."""

    content: str  # the answer, without any thought
    reasoning: str
    tool_calls: list[dict[str, Any]]  # the well-formed ones outside thoughts, in the form of `transformers`
    has_malformed_call: bool  # its text is then a part of `content`
    text: str  # the whole reply, for people and for rewards that take text
    unsplit_content: str | None  # the thought in its tags and the answer, where one content can hold both

    @property
    def message(self) -> dict[str, Any]:
        """The assistant's message, with its reasoning and its calls in fields of their own."""
        return self._message(self.content, self.reasoning)

    @property
    def unsplit_message(self) -> dict[str, Any]:
        """The message with its thought left in the content, where format rewards and most templates look for it."""
        return self.message if self.unsplit_content is None else self._message(self.unsplit_content, "")

    def _message(self, content: str, reasoning: str) -> dict[str, Any]:
        extra = {"tool_calls": self.tool_calls} if self.tool_calls else {}
        return Turn("assistant", content, reasoning=reasoning, extra=extra).message


class ReplyReader:
    """Reads replies as the inverse of a tokenizer's chat template. `Codec.reader` gives the one for a model."""

    def __init__(self, decoder: ReplyDecoder) -> None:
        self._decoder = decoder
        self._round_trip = RoundTrip(decoder.template, decoder.stop_tokens) if decoder.template else None
        self._parsers = ParserChoice(decoder.tokenizer, self._round_trip, decoder.ends)
        # Whether the template writes each part of a reply as a message with a header, as gpt-oss's does.
        self.has_channels = bool(self._round_trip and self._round_trip.channels)
        self._always_splits = self.has_channels or self._parsers.is_given

    def read(self, prompt: list[int], reply: list[int], tools: Tools = ()) -> Reading:
        """Read a reply, which may be cut off anywhere.

        `tools` are the schemas that the model was offered. Without any, a text that looks like a call stays in the
        content, unless the template keeps calls in a channel or the tokenizer has a response_template of its own.
        """
        decoder = self._decoder
        parser = (self._parsers.for_calls if tools or self.has_channels else None) or self._parsers.for_answers
        prefix, text = self._prefix(parser, prompt), decoder.text(prompt, reply, self._is_mark)
        if not (tools or self._always_splits or prefix.strip() or self._has_thought(text)):
            return Reading(decoder.as_answer(text), "", [], False, text, text)

        # The parser reads the whole turn. What the prompt has written of it is then taken off each part.
        whole = self._parts(parser, prefix, decoder.marked(prompt, reply, text), tools)
        given = parser(prefix + BREAK, tools) if prefix.strip() else Parts("", "", [])
        content = self._written(whole.content, given.content, reply)
        reasoning = self._written(whole.reasoning, given.reasoning, reply)
        calls = whole.calls[len(given.calls) :]

        if self.has_channels and not decoder.keeps_special_tokens:
            text = _in_common_tags(content, reasoning, calls)
        if self._always_splits:
            return Reading(content, reasoning, calls, whole.has_malformed_call, text, None)
        if content.strip() == text.strip():  # a reply without marks keeps its white space
            content = text if unquoted(given.content).strip() else decoder.as_answer(text)
        unsplit = self._unsplit(prefix, text, content, reasoning, bool(calls))
        return Reading(content, reasoning, calls, whole.has_malformed_call, text, unsplit)

    def require_readable_calls(self) -> None:
        """Refuse to go on if a call that the chat template writes would not be read back as that call."""
        if self._round_trip and not self._parsers.for_calls:
            calls = self._round_trip.calls
            problem = f"writes a call as {calls[0].reply!r:.200}" if calls else "refuses to write a call"
            cure = "Give the tokenizer a response_template that reads it. LFM 2's form needs transformers 5.24"
            raise UserError(f"The chat template {problem}, which cannot be read back, so no tool would run. {cure}.")

    def save_response_template(self) -> None:
        """Give the tokenizer the response_template that reads its replies, so that an export carries it."""
        self._parsers.save()

    @property
    def writes_reasoning(self) -> bool:
        """Whether the chat template has a place for a message's `reasoning_content`."""
        return bool(self._round_trip and self._round_trip.writes_reasoning)

    @property
    def _marks(self) -> Marks:
        return self._round_trip.marks if self._round_trip else THINK

    def _has_thought(self, text: str) -> bool:
        return any(marks.opening in text or marks.closing in text for marks in (self._marks, THINK))

    def _written(self, part: str, prefill: str, reply: list[int]) -> str:
        """The model's share of a part. The space at its start counts only where it goes on from a prefill."""
        part = self._decoder.cleaned(part[common_start(part, prefill) :], reply, self._is_mark)
        return part.rstrip() if unquoted(prefill).strip() else part.strip()

    def _prefix(self, parser: Parser, prompt: list[int]) -> str:
        """What the prompt has written of this turn: the tag that opens a thought, or a prefill."""
        for tail in self._decoder.tails(prompt):
            prefix = parser.after_anchor(tail)
            if prefix is not None and not any(end in prefix for end in self._decoder.ends):
                return prefix
            if not self._round_trip or any(end in tail for end in self._decoder.ends):
                break
        return self._marks.opening if self._marks.is_open(tail) else ""

    def _parts(self, parser: Parser, prefix: str, marked: str, tools: Tools) -> Parts:
        """The parts of the whole turn, with what the prompt has written of it."""
        parts = parser(prefix + marked, tools)
        if tools and not parts.calls and _COMMON_OPENING in parts.content:
            common = self._parsers.for_common_calls(prefix + marked, tools)
            parts = common if common.calls else parts
        if tools and not parts.has_malformed_call:
            parts = parts._replace(has_malformed_call=self._has_stray_mark(marked, parts, tools))
        return parts

    def _has_stray_mark(self, marked: str, parts: Parts, tools: Tools) -> bool:
        """Whether a call was begun so badly that the parser found none there."""
        call_marks = self._round_trip.call_marks if self._round_trip else [_COMMON_OPENING]
        for mark in {_COMMON_OPENING, *call_marks} - {_COMMON_CLOSING}:  # that tag alone begins nothing
            if mark in parts.content or (not parts.calls and marked.count(mark) > parts.reasoning.count(mark)):
                return True
        # Where calls have no marks, as in Llama 3, only the name of a tool shows one.
        named = re.match(r'\s*\{\s*"name":\s*"([^"]*)"', parts.content)
        return not call_marks and named is not None and named[1] in schemas_by_name(tools)

    def _is_mark(self, token: str) -> bool:
        """Whether a special token stays in a reply's text. Without its tags, a thought would pass for the answer."""
        if self.has_channels:
            return False
        call_marks = self._round_trip.call_marks if self._round_trip else ()
        return self._marks.includes(token) or any(token in mark for mark in call_marks)

    def _unsplit(self, prefix: str, text: str, content: str, reasoning: str, has_calls: bool) -> str | None:
        """The thought in its tags and the answer, as one content."""
        if self._marks.is_open(prefix) and self._marks.closing not in text:
            return None  # the text alone does not show that it is a thought
        if not has_calls:
            return text
        thought = self._marks.thought_of(Turn("assistant", text)).written if reasoning else ""
        return (thought + content).strip()


def answer_in(text: str, prompt: str = "") -> str:
    """A text without its thoughts, where its tokens and its template are unknown. `prompt` may have opened one."""
    if "think" not in text and not THINK.is_open(prompt):
        return text
    return _plain_parser()(THINK.opening * THINK.is_open(prompt) + text).content


@cache
def _plain_parser() -> Parser:
    marks = Marks("<thinking>", "</thinking>")
    return Parser(forms.response_template(forms.NOTHING, (), forms.between_marks(marks), None), [marks, THINK])


def _in_common_tags(content: str, reasoning: str, calls: Sequence[dict[str, Any]]) -> str:
    """A reply in channels as one text, with the tags that most models use."""
    if reasoning and not content and not calls:
        return f"{THINK.opening}\n{reasoning}"  # it may have been cut off
    written = (f"<tool_call>\n{json.dumps(call['function'], ensure_ascii=False)}\n</tool_call>" for call in calls)
    return THINK.around(reasoning) * bool(reasoning) + "\n".join(filter(None, (content, *written)))


class ParserChoice:
    """Chooses the parsers of a tokenizer's replies: its own `response_template`, or one that the round trip finds.

    Without a chat template there is no `round_trip`, and replies are read in the common tags.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, round_trip: RoundTrip | None, ends: list[str]) -> None:
        self._tokenizer, self._round_trip, self._ends = tokenizer, round_trip, ends
        self._found: Template = getattr(tokenizer, "response_template", None) or {}
        is_written_here = tokenizer.init_kwargs.get(_WRITTEN_HERE) == _hash_of(self._found)
        # One from an earlier export does not count, so that the next stage reads replies as this one does.
        self.is_given = bool(round_trip and self._found) and not is_written_here

    @cached_property
    def for_answers(self) -> Parser:
        """The parser for a model that was offered no tools."""
        return self._given or self._built(None)

    @cached_property
    def for_calls(self) -> Parser | None:
        """The parser that reads the template's calls back, if there is one."""
        if self._round_trip is None:
            return self.for_common_calls
        if self._given and self._round_trip.reads_calls(self._given):
            return self._given
        return self._round_trip.parser_of_calls()

    @cached_property
    def for_common_calls(self) -> Parser:
        """The parser of JSON in `<tool_call>` tags, which a model may have been taught under any template."""
        return self._built(forms.COMMON)

    def save(self) -> None:
        """A given response_template stays, unless it cannot read the calls that the chat template writes."""
        parser = self.for_calls if self._round_trip else None
        if self._round_trip and self.is_given:
            writes_calls = not self._round_trip.template.tool_form.preamble
            if parser in (None, self._given) or not writes_calls:
                return
        self._tokenizer.response_template = parser and parser.template
        self._tokenizer.init_kwargs.pop(_WRITTEN_HERE, None)
        if parser:
            self._tokenizer.init_kwargs[_WRITTEN_HERE] = _hash_of(parser.template)

    @cached_property
    def _given(self) -> Parser | None:
        return self._round_trip.given_parser(self._found) if self._round_trip and self.is_given else None

    def _built(self, call: CallForm | None) -> Parser:
        if self._round_trip:
            return self._round_trip.parser(call)
        return Parser(forms.response_template(forms.NOTHING, self._ends, forms.between_marks(THINK), call), [THINK])


def _hash_of(template: Template) -> str:
    return hashlib.sha256(json.dumps(template, sort_keys=True).encode()).hexdigest()[:16]
