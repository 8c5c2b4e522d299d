"""A reply's text -> its answer, reasoning and calls, by one `response_template`."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from transformers.utils.chat_parsing import ResponseParser
from transformers.utils.chat_parsing.response_templates import load_response_template

from coati.data.conversation import REASONING_KEYS
from coati.data.replies.calls import CallParser, Tools
from coati.data.replies.forms import Template
from coati.data.thoughts import Marks

# After each region, `transformers` searches all that it has been fed. Fed whole, a reply of marks would take minutes.
CHUNK = 256  # characters


class Parts(NamedTuple):
    """The texts keep the white space around them."""

    content: str  # a malformed call stays in it
    reasoning: str
    calls: list[dict[str, Any]]
    has_malformed_call: bool = False


class Parser:
    """`transformers` finds the regions of the text. It raises a `ValueError` for a template that it cannot use."""

    def __init__(self, template: Template, marks: Sequence[Marks]) -> None:
        """A closing tag among `marks` ends a thought even where nothing has opened one."""
        self.template, self.marks = template, marks
        loaded, given = load_response_template(template), template["fields"]
        self._anchor = loaded.start_anchor_re
        fields = {name: _as_text(loaded.fields[name]) for name in ("content", *REASONING_KEYS) if name in given}
        self._call_parser: CallParser | None = None
        self._call_closing: Any = None
        if (calls := loaded.fields.get("tool_calls")) and calls.open_re:
            self._call_parser = CallParser(given["tool_calls"], _captures(calls))
            self._call_closing, fields["tool_calls"] = calls.close_re, _as_text(calls)
        self._regions = load_response_template({"start_anchor_pattern": r"\Z", "fields": fields})

    def after_anchor(self, prompt: str) -> str | None:
        """What a prompt has written of the assistant's turn. None if the turn's header is not in it."""
        ends = [anchor.end() for anchor in self._anchor.finditer(prompt)]
        return prompt[ends[-1] :] if ends else None

    def __call__(self, text: str, tools: Tools = ()) -> Parts:
        """`text` is all of the turn that follows its header."""
        answers, thoughts, calls, has_malformed_call = [], [], [], False
        for field, region in self._regions_in(text):
            if field in REASONING_KEYS:
                thoughts.append(region["body"])
            elif field == "content":
                if marks := next((marks for marks in self.marks if marks.closing in region["body"]), None):
                    return self._after_thought(text, marks, tools)
                answers.append(region["body"])
            else:
                assert self._call_parser is not None
                try:
                    calls += self._call_parser(region, tools)
                except ValueError:
                    answers.append(self._with_closing(text, region["opening"] + region["body"]))
                    has_malformed_call = True
        return Parts(_joined(answers), _joined(thoughts), calls, has_malformed_call)

    def _regions_in(self, text: str) -> Iterator[tuple[str, dict[str, str]]]:
        stream = ResponseParser(self._regions, prefix="")
        events = [event for start in range(0, len(text), CHUNK) for event in stream.feed(text[start : start + CHUNK])]
        events += stream.finalize()[1]
        return ((event["field"], event["value"]) for event in events if event["type"] == "region_close")

    def _with_closing(self, text: str, call: str) -> str:
        """A call's text and the mark that closes it, which `transformers` does not report in all its versions."""
        closing = self._call_closing and self._call_closing.match(text, text.find(call) + len(call))
        return call + closing[0] if closing else call

    def _after_thought(self, text: str, marks: Marks, tools: Tools) -> Parts:
        """A closing tag stands outside any thought, so all before it was one, with any call in there."""
        thought, _, rest = text.rpartition(marks.closing)
        parts = self(rest, tools)
        return parts._replace(reasoning=_joined([thought.replace(marks.opening, "", 1), parts.reasoning]))


def _as_text(field: Any) -> Template:
    """A loaded field that gives each of its regions as it stands: the opening mark, its captures, and the body."""
    marks, names = {}, []
    if field.open_re:
        marks["open_pattern"] = f"(?P<opening>{field.open_re.pattern})"
        names = ["opening", *_captures(field)]
    if field.close_re:
        marks["close_pattern"] = field.close_re.pattern
    transform = {"body": "{content}"} | {name: f"{{{name}}}" for name in names}
    return marks | {"content": "text", "content_args": {"strip": False}, "transform": transform}


def _captures(field: Any) -> list[str]:
    """The names of the groups in a loaded field's opening mark, such as the one for a tool's name."""
    return list(field.open_re.groupindex)


def _joined(pieces: Sequence[str]) -> str:
    """A line break parts two pieces, so that `1` before a thought and `2` after it never read as `12`."""
    return pieces[0] if len(pieces) == 1 else "\n".join(piece for piece in pieces if piece.strip())
