"""A reply's text -> its answer, reasoning and calls, by one `response_template`. No argument is ever left out."""

import ast
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from transformers.utils.chat_parsing import ResponseParser, parse_response
from transformers.utils.chat_parsing.response_templates import load_response_template

from coati.data.control_tokens import unquoted
from coati.data.conversation import REASONING_KEYS
from coati.data.replies.forms import Template
from coati.data.thoughts import Marks
from coati.data.tool_rows import function_of, schemas_by_name

# After each region, `transformers` searches all that it has been fed. Fed whole, a reply of marks would take minutes.
CHUNK = 256  # characters
Tools = Sequence[Mapping[str, Any]]  # JSON schemas

_BETWEEN_ARGUMENTS = re.compile(r"(?:[\s,]|</?[\w:]+>)*")
_GEMMA_WORDS = re.compile(r'<\|"\|>.*?<\|"\|>|(?<=[{,])(?P<key>[^{}\[\],:"<]+)(?=:)|(?P<none>\bNone\b)', re.DOTALL)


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
            self._call_parser = CallParser(given["tool_calls"], list(calls.open_re.groupindex))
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
        names = ["opening", *field.open_re.groupindex]
    if field.close_re:
        marks["close_pattern"] = field.close_re.pattern
    transform = {"body": "{content}"} | {name: f"{{{name}}}" for name in names}
    return marks | {"content": "text", "content_args": {"strip": False}, "transform": transform}


def _joined(pieces: Sequence[str]) -> str:
    """A line break parts two pieces, so that `1` before a thought and `2` after it never read as `12`."""
    return pieces[0] if len(pieces) == 1 else "\n".join(piece for piece in pieces if piece.strip())


class CallParser:
    """Parses one call at a time, so that a malformed call does not take the turn's other calls with it."""

    def __init__(self, field: Template, captures: Sequence[str]) -> None:
        """`field` is a response_template's `tool_calls`, and `captures` the named groups of its opening mark."""
        self.kind, self.options, self.captures = field.get("content"), field.get("content_args", {}), captures
        body: Template = {key: field[key] for key in ("content", "content_args") if key in field}
        transform = {key: field[key] for key in ("transform", "transform_each") if key in field}
        # The marks have been matched already, so their captures are handed over in a line each, before the body.
        opening = "^" + "".join(f"(?P<{name}>[^\n]*)\n" for name in captures)
        self._as_written = _one_field(body)
        self._as_call = _one_field(body | transform | ({"open_pattern": opening} if captures else {}))

    def __call__(self, found: Mapping[str, str], tools: Tools) -> list[dict[str, Any]]:
        """`found` has the `body` between the marks, and their captures. Some forms list several calls in one body."""
        try:
            calls = [self._checked(call, tools) for call in self._parsed(found, tools)]
            # JSON can spell NaN and half of a surrogate pair, which could be neither tokenized nor logged.
            return json.loads(json.dumps(unquoted(calls), ensure_ascii=False, allow_nan=False).encode())
        except (TypeError, LookupError, OverflowError, RecursionError, re.error) as error:
            raise ValueError(str(error)) from error

    def _parsed(self, found: Mapping[str, str], tools: Tools) -> list[Any]:
        body = self._repaired(found["body"])
        if self.kind == "xml-inline":
            self._require_all_read(body)
        if self.kind == "json" and not self.captures:
            # A transform would pick one spelling of the keys, and drop what stands under the others.
            calls = _listed(parse_response(body, self._as_written, prefix="")["call"])
            if all(isinstance(call, Mapping) and call.keys() & {"name", "function"} for call in calls):
                return calls
        text = "".join(f"{found[name]}\n" for name in self.captures) + body
        return _listed(parse_response(text, self._as_call, prefix="", tools=list(tools))["call"])

    def _repaired(self, body: str) -> str:
        """Some templates write what their own form does not allow, and so teach it to the model."""
        if self.kind == "python-call-list":  # LFM leaves the line breaks in a string as they are
            return re.sub(r"""(["'])(?:\\.|(?!\1)[^\\])*\1""", lambda text: text[0].replace("\n", r"\n"), body)
        if self.options.get("unquoted_keys"):  # Gemma writes Python's None, and any key without quotes
            return _GEMMA_WORDS.sub(_as_json, body)
        return body

    def _require_all_read(self, body: str) -> None:
        """`transformers` skips whatever does not match an argument's pattern, and keeps one of two equal keys."""
        pattern = re.compile(self.options["tag_pattern"], re.DOTALL)
        keys = [argument["key"] for argument in pattern.finditer(body)]
        if not _BETWEEN_ARGUMENTS.fullmatch(pattern.sub("", body)):
            raise ValueError("a part of the call is no argument")
        if len(set(keys)) < len(keys) and not self.options.get("merge_duplicates"):
            raise ValueError("an argument is given twice")

    def _checked(self, call: Any, tools: Tools) -> dict[str, Any]:
        function = function_of(call)
        name, arguments = function.name, function.arguments
        schema = schemas_by_name(tools).get(name, {}).get("parameters") or {}
        parameters = schema.get("properties") or {}
        if function.stray_argument(parameters):
            raise ValueError("an argument stands outside the arguments")
        if self.kind == "xml-inline" and not self.options.keys() & {"value_parser", "value_parser_by"}:
            arguments = {key: _typed(value, parameters.get(key)) for key, value in arguments.items()}
        return {"type": "function", "function": {"name": name, "arguments": arguments}}


def _one_field(field: Template) -> Any:
    return load_response_template({"start_anchor_pattern": r"\Z", "fields": {"call": field}})


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _as_json(word: re.Match[str]) -> str:
    return json.dumps(word["key"].strip()) if word["key"] else "null" if word["none"] else word[0]


def _typed(value: Any, schema: Any) -> Any:
    """A value that `transformers` left as text: its schema names no type, or it is spelled as Python prints it."""
    if isinstance(value, str) and not _takes_text(schema):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, MemoryError):
                return value if isinstance(parsed := parse(value), str) else parsed
    return value


def _takes_text(schema: Any) -> bool:
    if not isinstance(schema, Mapping):
        return False
    choices = [*schema.get("anyOf", ()), *schema.get("oneOf", ())]
    has_text_option = any(isinstance(option, str) for option in schema.get("enum", ()))
    return "string" in _listed(schema.get("type")) or has_text_option or any(map(_takes_text, choices))
