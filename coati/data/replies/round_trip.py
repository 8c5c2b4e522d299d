"""Find how to read a chat template's replies: write some messages with it, and keep the form that reads them back."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

from jinja2 import TemplateError

from coati.data.conversation import REASONING_KEYS, Conversation, Turn
from coati.data.replies import forms
from coati.data.replies.forms import CallForm, Template
from coati.data.replies.parser import Parser
from coati.data.targets import TurnEnds, templated_target
from coati.data.template import ANSWER, CALL, MARK, QUESTION, RESULT, ChatTemplate
from coati.data.thoughts import THINK, Marks

_TAG = re.compile(r"<[^<>\n]+>|\[/?[A-Z_]+\]")
_SYSTEM = Turn("system", "coatisystem")
_THOUGHT = "coatithought"

# One argument of each type. `digits` looks like a number, and must stay text.
_ARGUMENTS = {"words": "two words", "digits": "7", "count": 3, "share": 0.5, "flag": True, "list": ["a", 1]}
_ARGUMENTS |= {"object": {"key": "value"}}
_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array", dict: "object"}
_PROPERTIES = {key: {"type": _TYPES[type(value)], "description": key} for key, value in _ARGUMENTS.items()}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": []}
_TOOLS = [{"type": "function", "function": {"name": "coaticall", "description": "tool", "parameters": _PARAMETERS}}]


class Example(NamedTuple):
    turn: Turn
    prompt: str
    reply: str  # with its end token


class RoundTrip:
    """Nothing is rendered before it is needed, so a run without tools seldom writes a call."""

    def __init__(self, template: ChatTemplate, stop_tokens: frozenset[int]) -> None:
        self.template, self.stop_tokens = template, stop_tokens
        self.channels = next((form for sign, form in forms.CHANNELS.items() if sign in template.text), None)

    def parser(self, call: CallForm | None) -> Parser:
        """A parser for the template's thoughts, and for calls in this form."""
        thought = self.channels or forms.between_marks(self.marks)
        return Parser(forms.response_template(self._anchor, self._ends.texts, thought, call), self._tags)

    def given_parser(self, template: Template) -> Parser | None:
        """The parser of a tokenizer's own response_template, if that reads an answer and a thought back."""
        with suppress(ValueError):
            parser = Parser(template, self._tags)
            if template["fields"].keys().isdisjoint(REASONING_KEYS):  # or a call inside a thought would run
                thought = {"reasoning_content": self.parser(None).template["fields"]["reasoning_content"]}
                parser = Parser(template | {"fields": template["fields"] | thought}, self._tags)
            if all(_reads_back(parser, example) for example in self._answers):
                return parser
        return None

    def reads_calls(self, parser: Parser) -> bool:
        return bool(self.calls) and all(_reads_back(parser, example) for example in self._answers + self.calls)

    def parser_of_calls(self) -> Parser | None:
        """The first form that reads the template's calls back."""
        for form in (*forms.CALL_FORMS, *self._json_between_tags()):
            with suppress(ValueError):  # an older `transformers` lacks some of the parsers
                if self.reads_calls(parser := self.parser(form)):
                    return parser
        return None

    @cached_property
    def calls(self) -> list[Example]:
        """One call, and two with a thought before them, as far as the template writes those."""
        first, second = _call("coati0001", _ARGUMENTS), _call("coati0002", {})
        one = Turn("assistant", "", extra={"tool_calls": [first]})
        two = Turn("assistant", "", extra={"tool_calls": [first, second]})
        return self._examples(one, two._replace(reasoning=_THOUGHT * self.writes_reasoning))

    @cached_property
    def call_marks(self) -> list[str]:
        """The tags that only a call has."""
        others = "".join(example.prompt[-200:] + example.reply for example in self._answers)
        others += "".join((*self._ends.texts, self.marks.opening, self.marks.closing))
        tags = {tag for example in self.calls[:1] for tag in _TAG.findall(example.reply)}
        made_up = {"coaticall", *_ARGUMENTS}  # a tag that names the example's tool or an argument marks no other call
        return sorted(tag for tag in tags if tag not in others and made_up.isdisjoint(re.findall(r"\w+", tag)))

    @cached_property
    def writes_reasoning(self) -> bool:
        """Whether the template has a place for a message's `reasoning_content`."""
        return any(MARK in self.template.example(QUESTION, turn._replace(reasoning=MARK)) for turn in (ANSWER, CALL))

    @cached_property
    def marks(self) -> Marks:
        """The tags around a thought. Where they are of no known kind, the template's text for a thought shows them."""
        known = self.template.marks
        text = self.template.example(QUESTION, ANSWER._replace(reasoning=MARK))
        before, found, after = text.partition(QUESTION.content)[2].partition(ANSWER.content)[0].partition(MARK)
        openings, closings = _TAG.findall(before), _TAG.findall(after)
        if self.channels or not (found and openings and closings) or known.closing in after:
            return known
        return Marks(openings[-1], closings[0])

    @cached_property
    def _ends(self) -> TurnEnds:
        return TurnEnds(self.template, self.stop_tokens)

    @property
    def _tags(self) -> list[Marks]:
        return [] if self.channels else [self.marks, THINK]

    @cached_property
    def _anchor(self) -> str:
        """A pattern for the end of an assistant's header. The header may be another after a result than elsewhere."""
        patterns = set()
        for turns in ((QUESTION,), (_SYSTEM, QUESTION), (_SYSTEM,), (QUESTION, CALL, RESULT)):
            _, found, header = self.template.example(*turns, add_generation_prompt=True).rpartition(turns[-1].content)
            header = self.marks.without_last(header) if found else ""
            start = max((tag.start() for tag in _TAG.finditer(header)), default=0)
            # Some tokenizers decode a special token with spaces around it.
            if words := re.findall(rf"{_TAG.pattern}|\S+", header[start:]):
                patterns.add("".join(re.escape(word) + r"\s*" for word in words))
        # Some templates switch thinking off with a lone closing tag, which is then a part of the header.
        return rf"(?:{'|'.join(sorted(patterns))})(?:{re.escape(self.marks.closing)}\s*)?" if patterns else r"\Z"

    @cached_property
    def _answers(self) -> list[Example]:
        return self._examples(ANSWER, *[ANSWER._replace(reasoning=_THOUGHT)] * self.writes_reasoning)

    def _examples(self, *turns: Turn) -> list[Example]:
        """Each turn as training writes it. One that the template refuses is left out."""
        asked = (QUESTION,) if self.template.header else (_SYSTEM, QUESTION)
        examples, tokenizer = [], self.template.tokenizer
        for turn in turns:
            with suppress(TemplateError):
                before = Conversation(asked, "dialogue", _TOOLS if turn.tool_calls else ())
                target = templated_target(self.template, before, turn)
                text, end = self._ends.closed(target.text, bool(turn.tool_calls), sorted(self.stop_tokens)[:1])
                examples.append(Example(turn, target.context, text + tokenizer.decode(end)))
        return examples

    def _json_between_tags(self) -> Iterator[CallForm]:
        """Many templates write a call as a JSON object, or a list of them, between tags of their own."""
        reply = self.calls[0].reply if self.calls else ""
        for start in re.finditer(r"[\[{]", reply):
            try:
                value, end = json.JSONDecoder().raw_decode(reply, start.start())
            except ValueError:
                continue
            call = value[0] if isinstance(value, list) and value else value
            keys = [key for key in call if call[key] == _ARGUMENTS] if isinstance(call, dict) else []
            openings = _TAG.findall(reply[: start.start()])
            closings = [tag for tag in _TAG.findall(reply[end:]) if tag not in self._ends.texts] or [""]
            if keys and openings:
                yield forms.whole_json(re.escape(openings[-1]), re.escape(closings[0]), keys[0], call is not value)


def _call(identifier: str, arguments: dict[str, Any]) -> dict[str, Any]:
    return {"type": "function", "id": identifier, "function": {"name": "coaticall", "arguments": arguments}}


def _reads_back(parser: Parser, example: Example) -> bool:
    turn, prompt, reply = example
    content, reasoning, calls, _ = parser((parser.after_anchor(prompt) or "") + reply, _TOOLS)
    got = json.dumps([call["function"] for call in calls], sort_keys=True)  # as JSON, True differs from 1
    wanted = json.dumps([call["function"] for call in turn.tool_calls], sort_keys=True)
    return (content.strip(), reasoning.strip(), got) == (turn.content, turn.reasoning, wanted)
