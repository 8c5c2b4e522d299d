"""A tokenizer's chat template: rendering with it, and what it can do, which is found by rendering small examples."""

import json
import re
from collections.abc import Mapping
from datetime import date
from functools import cached_property
from typing import Any, NamedTuple

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from coati.data.conversation import IMAGE, Conversation, Turn, common_start
from coati.data.thoughts import OTHER_MARKS, THINK
from coati.errors import brief

MARK = "\ue000coati\ue000"  # stands in for a text, to find its place

QUESTION, ANSWER = Turn("user", "coatiquestion"), Turn("assistant", "coatianswer")
RESULT = Turn("tool", "coatiresult", extra={"name": "coaticall", "tool_call_id": "coati0001"})
_FUNCTION = {"name": "coaticall", "arguments": {"key": "coativalue"}}
CALL = Turn("assistant", "", extra={"tool_calls": [{"type": "function", "id": "coati0001", "function": _FUNCTION}]})
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "key"}}, "required": ["key"]}
_TOOL = {"type": "function", "function": {"name": "coatitool", "description": "tool", "parameters": _PARAMETERS}}

# The newline after "Assistant:" keeps a reply's first token from merging with the prompt's last.
_BUILT_IN = (
    "{%% for message in messages %%}"
    "{{ %(opening)s if loop.first else '\\n' }}{{ message['role'] | capitalize + ':\\n' + message['content'] }}"
    "{%% if message['role'] == 'assistant' %%}{{ %(closing)s }}{%% endif %%}"
    "{%% endfor %%}"
    "{%% if add_generation_prompt %%}{{ '\\nAssistant:\\n' }}{%% endif %%}"
)

# The common `<tool_call>` JSON form, for chat templates that have no form of their own. It rewrites the messages for
# the template that follows it, so the export needs nothing but `transformers`.
_PREAMBLE = r"""
{%- set common = namespace(messages=[], text='', results='') %}
{%- for message in messages %}
    {%- set said = message.content or '' %}
    {%- set said = said if said is string else said | map(attribute='text', default='') | join %}
    {%- set is_result = common_calls and message.role == 'tool' %}
    {%- set common.text = said %}
    {%- for call in (message.tool_calls or []) if common_calls %}
        {%- set call = {'name': call.function.name, 'arguments': call.function.arguments} | tojson %}
        {%- set common.text = common.text + ('\n' if common.text else '') + '<tool_call>\n' + call + '\n</tool_call>' %}
    {%- endfor %}
    {%- if is_result %}
        {%- set common.text = common.results + '<tool_response>\n' + said + '\n</tool_response>' %}
    {%- endif %}
    {%- if common_tools and tools and loop.first %}
        {%- set offer = 'You can call these tools:\n<tools>\n' + tools | map('tojson') | join('\n') + '\n</tools>\n' %}
        {%- set form = 'To call one, write:\n<tool_call>\n{"name": NAME, "arguments": OBJECT}\n</tool_call>\n' %}
        {%- set common.text = offer + (form if common_calls else '') + '\n' + common.text %}
    {%- endif %}
    {%- set goes_on = is_result and not loop.last and loop.nextitem.role == 'tool' %}
    {%- set common.results = common.text + '\n' if goes_on else '' %}
    {%- if common.text == said %}
        {%- set common.messages = common.messages + [message] %}
    {%- elif not goes_on %}
        {%- set content = [{'type': 'text', 'text': common.text}] if common_parts else common.text %}
        {%- set others = message | items | rejectattr(0, 'eq', 'tool_calls') %}
        {%- set role = 'user' if is_result else message.role %}
        {%- set common.messages = common.messages + [dict(others, role=role, content=content)] %}
    {%- endif %}
{%- endfor %}
{%- set messages = common.messages %}
"""


def built_in_template(opening: str, closing: str) -> str:
    return _BUILT_IN % {"opening": repr(opening), "closing": repr(closing)}


_CLOCK = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")


class Form(NamedTuple):
    """How a template wants its messages."""

    parts: bool = False  # content as a list of parts, as those of vision models do
    json_arguments: bool = False  # a call's arguments as JSON text
    preamble: str = ""  # for what it cannot say of tools

    def with_preamble(self, tools: bool, calls: bool, image: str) -> "Form":
        """Add Jinja that writes the tools' schemas, or the calls and their results, into the messages.

        A message that it rewrites has the text `image` in the place of each image.
        """
        switches = f"{{%- set common_tools, common_calls, common_parts = {tools}, {calls}, {self.parts} %}}"
        return self._replace(preamble=switches + _PREAMBLE.replace("default=''", f"default={image!r}"))


class ChatTemplate:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, kwargs: Mapping[str, Any], day: str | None = None) -> None:
        """`day`, as YYYY-MM-DD, stands in for the clock."""
        self.tokenizer, self.kwargs, self.day = tokenizer, kwargs, day and date.fromisoformat(day)
        self.source: str | dict[str, str] = tokenizer.chat_template
        self.text = self.source if isinstance(self.source, str) else "".join(self.source.values())
        self.marks = next((marks for marks in OTHER_MARKS if marks.closing in self.text), THINK)

    def prompt(self, conversation: Conversation) -> str:
        """All that the model is given before it writes."""
        if self.is_applied(conversation):
            return self._as_written(conversation)
        if conversation.is_prefilled:
            last = conversation.turns[-1]
            field = "reasoning_content" if last.reasoning and not last.content else True
            return self.render(conversation, continue_final_message=field)
        return self.render(conversation, add_generation_prompt=True)

    def whole(self, conversation: Conversation) -> str:
        if not self.is_applied(conversation):
            return self.render(conversation)
        text = self._as_written(conversation)
        is_closed = conversation.turns[-1].role != "assistant" or text.rstrip().endswith(self.closing.strip())
        return text if is_closed else text + self.closing

    def render(self, conversation: Conversation, **options: Any) -> str:
        return self._render(conversation, self.tool_form if conversation.uses_tools else self.form, **options)

    def example(self, *turns: Turn, form: Form | None = None, **options: Any) -> str:
        """These turns as text, or nothing if the template refuses them."""
        conversation = Conversation(turns, "dialogue", [_TOOL] if CALL in turns else ())
        try:
            return self._render(conversation, form, **options) if form else self.render(conversation, **options)
        except TemplateError:
            return ""

    def reads(self, variable: str) -> bool:
        return re.search(rf"\b{re.escape(variable)}\b", self.text) is not None

    def is_applied(self, conversation: Conversation) -> bool:
        """The prompt is one text that has been through this template already."""
        if [turn.role for turn in conversation.turns] not in (["user"], ["user", "assistant"]):
            return False
        text, header = conversation.turns[0].content, self.marks.without_last(self.header).strip()
        if not header or header not in text or conversation.turns[-1].tool_calls:
            return False
        return text.lstrip().startswith(self._openings) or self.marks.without_last(text).rstrip().endswith(header)

    @cached_property
    def header(self) -> str:
        """What stands between a question and the first generated token."""
        return self.example(QUESTION, add_generation_prompt=True).partition(QUESTION.content)[2]

    @cached_property
    def closing(self) -> str:
        """What follows a last answer."""
        return self.example(QUESTION, ANSWER).partition(ANSWER.content)[2]

    @cached_property
    def lead(self) -> str:
        """The space that the template puts between its header and an answer."""
        before = self.example(QUESTION, ANSWER).partition(QUESTION.content)[2].partition(ANSWER.content)[0]
        lead = before.removeprefix(self.header)
        return lead if lead.isspace() else ""

    @cached_property
    def form(self) -> Form:
        forms = Form(), Form(parts=True)
        return next((form for form in forms if QUESTION.content in self.example(QUESTION, form=form)), forms[0])

    @cached_property
    def tool_form(self) -> Form:
        for form in (self.form, self.form._replace(json_arguments=True)):
            text = self.example(QUESTION, CALL, RESULT, form=form, add_generation_prompt=True)
            if "coativalue" in text and RESULT.content in text and str(_FUNCTION["arguments"]) not in text:
                return form if "coatitool" in text else form.with_preamble(True, calls=False, image=self.image)
        lacks_tools = "coatitool" not in self.example(QUESTION, CALL, form=self.form)
        return self.form.with_preamble(lacks_tools, calls=True, image=self.image)

    @cached_property
    def image(self) -> str:
        """What the template writes for an image. It is empty if the template has no form for one."""
        before, after = ({"type": "text", "text": turn.content} for turn in (QUESTION, ANSWER))
        try:
            shown, bare = (
                self._apply([{"role": "user", "content": parts}], None, "", dict(self.kwargs))
                for parts in ([before, {"type": "image"}, after], [before, after])
            )
        except TemplateError:
            return ""
        start = common_start(shown, bare)
        is_printed = str(before) in shown  # a template for text may print a list as Python does
        return "" if is_printed else shown[start : start + len(shown) - len(bare)]

    @cached_property
    def _openings(self) -> tuple[str, ...]:
        """What a templated text can start with."""
        bos, openings = self.tokenizer.bos_token or "", []
        for turns in ((QUESTION,), (QUESTION._replace(role="system"), QUESTION)):
            before = self.example(*turns).partition(QUESTION.content)[0].removeprefix(bos)
            openings += re.findall(r"<[^>]+>|\S+", before)[:1]
        return tuple(filter(None, (bos, *openings)))

    @cached_property
    def _bos(self) -> str:
        bos = self.tokenizer.bos_token or ""
        return bos if self.example(QUESTION).startswith(bos) else ""

    def _as_written(self, conversation: Conversation) -> str:
        prompt, *answers = conversation.turns
        text = prompt.content if prompt.content.startswith(self._bos) else self._bos + prompt.content
        for answer in answers:
            thought = self.marks.thought_of(answer)
            text += self.marks.after_opening(text, thought.written) + thought.answer
        return text

    def _render(self, conversation: Conversation, form: Form, **options: Any) -> str:
        messages = [
            self._with_images(turn, form) if turn.images else _message(turn, form) for turn in conversation.turns
        ]
        options = {**self.kwargs, **conversation.template_kwargs, **options}
        return self._apply(messages, list(conversation.tools) or None, form.preamble, options)

    def _with_images(self, turn: Turn, form: Form) -> dict[str, Any]:
        """Few templates look for parts in a tool's result, so its images are written into its text."""
        if turn.role == "tool" or not self.image:
            return _message(turn._replace(content=turn.content.replace(IMAGE, self.image or IMAGE), images=()), form)
        parts = [{"type": "image"} if part["type"] == "image" else part for part in turn.parts]
        return _message(turn, form) | {"content": parts}

    def _apply(self, messages: list[dict[str, Any]], tools: Any, preamble: str, options: dict[str, Any]) -> str:
        try:
            source = preamble + self.tokenizer.get_chat_template(None, tools)
            if day := self.day:
                source = _CLOCK.sub(lambda call: repr(day.strftime(call[2])), source)
            return self.tokenizer.apply_chat_template(messages, tools, chat_template=source, tokenize=False, **options)
        except (TypeError, ValueError, LookupError, AttributeError) as error:  # a template is a program
            raise TemplateError(brief(error)) from error


def _message(turn: Turn, form: Form) -> dict[str, Any]:
    message = turn.message
    if turn.reasoning:
        message["thinking"] = turn.reasoning  # gpt-oss's name for it
    if form.parts:
        message["content"] = [{"type": "text", "text": turn.content}]
    if form.json_arguments and turn.tool_calls:
        message["tool_calls"] = list(map(_with_json_arguments, turn.tool_calls))
    return message


def _with_json_arguments(call: Mapping[str, Any]) -> dict[str, Any]:
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return {**call, "function": {**call["function"], "arguments": arguments}}
