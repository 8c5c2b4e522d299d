"""Choose the parsers of a tokenizer's replies: its own `response_template`, or one that the round trip finds."""

import hashlib
import json
from functools import cached_property

from transformers import PreTrainedTokenizerBase

from coati.data.replies import forms
from coati.data.replies.forms import CallForm, Template
from coati.data.replies.parser import Parser
from coati.data.replies.round_trip import RoundTrip
from coati.data.thoughts import THINK
from coati.errors import UserError

# In tokenizer_config.json, the hash of a response_template that coati has written.
_WRITTEN_HERE = "coati_response_template"


class ParserChoice:
    """Without a chat template there is no `round_trip`, and replies are read in the common tags."""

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

    def require_readable_calls(self) -> None:
        if self._round_trip and not self.for_calls:
            calls = self._round_trip.calls
            problem = f"writes a call as {calls[0].reply!r:.200}" if calls else "refuses to write a call"
            cure = "Give the tokenizer a response_template that reads it. LFM 2's form needs transformers 5.24"
            raise UserError(f"The chat template {problem}, which cannot be read back, so no tool would run. {cure}.")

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
