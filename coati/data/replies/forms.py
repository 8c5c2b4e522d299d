"""The forms in which models write thoughts and tool calls, as parts of a `response_template` of `transformers`.

No form is tied to a model's name. `round_trip.py` tries each on what a chat template writes.
"""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from coati.data.thoughts import THINK, Marks

Template = dict[str, Any]  # a response_template, or one of its fields

# The white space around a mark belongs to the mark. Without a bound, a reply of spaces would take quadratic time.
_SPACE = r"\s{0,8}"
NOTHING = "(?!)"  # a regular expression that never matches
_NAMED = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}


class ThoughtForm(NamedTuple):
    """How reasoning is set apart from the answer. All three are regular expressions."""

    opening: str
    closing: str
    filler: str = ""  # what stands between the parts of a reply and belongs to none, such as a channel's header


class CallForm(NamedTuple):
    """How one tool call is written. The opening may capture the tool's `name`."""

    opening: str
    closing: str
    body: Template  # how `transformers` parses what stands between the two
    filler: str = ""
    ends_with_turn: bool = False  # the turn's end token closes the call too


def response_template(anchor: str, ends: Iterable[str], thought: ThoughtForm, call: CallForm | None) -> Template:
    """Put the forms together. `anchor` matches the end of an assistant's header, and `ends` are the stop tokens."""
    end = any_of(ends)
    joined = {"content": "text", "repeats": True, "join": "\n"}
    between = "|".join(filter(None, (end, thought.filler, call and call.filler)))
    fields = {
        "reasoning_content": _region(thought.opening, f"(?:{thought.closing}){_SPACE}|{end}") | joined,
        "content": {"close_pattern": f"{_SPACE}(?:{between})"} | joined,
    }
    if call:
        closing = "|".join(filter(None, (call.closing, end if call.ends_with_turn else "")))
        fields["tool_calls"] = _region(call.opening, closing) | call.body
    return {"defaults": {"role": "assistant"}, "start_anchor_pattern": anchor, "fields": fields}


def any_of(texts: Iterable[str]) -> str:
    """A regular expression that matches each of these texts, and nothing if there are none."""
    return "|".join(map(re.escape, sorted(set(filter(None, texts)), reverse=True))) or NOTHING


def _region(opening: str, closing: str) -> Template:
    return {"open_pattern": f"{_SPACE}(?:{opening})", "close_pattern": closing}


# Thoughts.


def between_marks(marks: Marks) -> ThoughtForm:
    """A thought between a template's own tags, or between `<think>` tags, which any model may have been taught."""
    return ThoughtForm(any_of([marks.opening, THINK.opening]), any_of([marks.closing, THINK.closing]))


# In these templates, each part of a reply is a message with a header. The key is a text that shows such a template.
# A header that is cut off is filler too, so that it never passes for the answer.
CHANNELS = {
    "<|channel|>analysis": ThoughtForm(  # gpt-oss
        r"<\|channel\|>analysis<\|message\|>",
        r"<\|end\|>",
        r"<\|start\|>(?:assistant|[^<]*\Z)|<\|end\|>|<\|channel\|>[^<]*(?:<\|message\|>|\Z)",
    ),
    "to=self": ThoughtForm(  # Muse
        r"to=self<\|message\|>",
        r"<\|eom\|>",
        r"<\|start\|>(?:assistant|[^<]*\Z)|<\|eom\|>|(?:to=[^\s<]+)?<\|message\|>|(?<=^ ?|>assistant )to=[^\s<]*\Z",
    ),
    "<|content_thinking|>": ThoughtForm(  # Inkling
        r"<\|content_thinking\|>", r"<\|end_message\|>", r"<\|(?:message_model|content_text|end_message)\|>"
    ),
}


# Calls.


def whole_json(opening: str, closing: str, key: str = "arguments", is_list: bool = False) -> CallForm:
    """A JSON object with `name` and the arguments under `key`, or a list of such objects."""
    source = "" if is_list else "content."
    transform = {"type": "function", "function": {"name": f"{{{source}name}}", "arguments": f"{{{source}{key}}}"}}
    body = {"content": "json", "transform": transform, "transform_each" if is_list else "repeats": True}
    return CallForm(opening, closing, body, ends_with_turn=not closing)


def _json(**options: Any) -> Template:
    return {"content": "json", "content_args": options, "repeats": True, "transform": _NAMED}


def _tagged(pattern: str, **options: Any) -> Template:
    arguments = {"tag_pattern": pattern, **options}
    return {"content": "xml-inline", "content_args": arguments, "repeats": True, "transform": _NAMED}


def _value_before(tag: str) -> str:
    """An argument's value. It cannot run on into the next argument, which would then be lost."""
    return f"(?P<value>(?:(?!{tag}).)*?)"


_NAME = r"(?P<name>[\w.:/-]+)"
_CHANNEL = r"<\|channel\|>\w+"
_RECIPIENT = r"to=(?:functions\.)?(?P<name>[^\s<]+)"
_BAR, _LOW = "\uff5c", "\u2581"  # DeepSeek's tokens have these for "|" and "_"
_DSML = f"{_BAR}DSML{_BAR} ?"


def _deepseek(words: str) -> str:
    return f"<{_BAR}tool{_LOW}{words.replace(' ', _LOW)}{_BAR}>"


COMMON = whole_json("<tool_call>", "</tool_call>")  # also what a template without tools is given

CALL_FORMS = (
    COMMON,
    CallForm(  # Qwen 3.5, Qwen 3 Coder, Nemotron
        rf"<tool_call>\s*<function={_NAME}>",
        r"</function>\s*</tool_call>",
        _tagged(rf"<parameter=(?P<key>[^>\n]+)>\n?{_value_before('<parameter=')}\n?</parameter>"),
    ),
    CallForm(  # GLM, Laguna
        rf"<tool_call>\s*{_NAME}",
        "</tool_call>",
        _tagged(rf"<arg_key>(?P<key>[^<]+)</arg_key>\s*<arg_value>{_value_before('<arg_key>')}</arg_value>"),
    ),
    whole_json(  # Llama 3 marks nothing, so a call is known by its first keys
        r'<\|python_tag\|>|(?=\{\s*(?:"type":\s*"function",\s*)?"name":\s*"[^"]*",\s*"(?:parameters|arguments|args)")'
        r'|(?<![^\n>])(?=\{\s*(?:"type":\s*"function",\s*)?"(?:parameters|arguments|function)":\s*\{)',
        closing="",
        key="parameters",
    ),
    CallForm(  # Mistral
        rf"\[TOOL_CALLS\]{_NAME}(?:\[CALL_ID\]\w+)?\[ARGS\]", r"(?=\[TOOL_CALLS\])", _json(), ends_with_turn=True
    ),
    CallForm(  # gpt-oss names the tool before or after the channel
        rf"(?:{_RECIPIENT}\s*{_CHANNEL}|{_CHANNEL} {_RECIPIENT})[^<]*(?:<\|constrain\|>[^<]*)?<\|message\|>",
        r"<\|end\|>",
        _json(),
        ends_with_turn=True,
    ),
    CallForm(  # Gemma 4
        rf"<\|tool_call>call:{_NAME}",
        r"<tool_call\|>",
        _json(unquoted_keys=True, string_delims=[['<|"|>', '<|"|>']]),
        filler=r"<\|turn>model\n",
    ),
    CallForm(  # DeepSeek V3
        rf"{_deepseek('call begin')}function{_deepseek('sep')}{_NAME}\s*```json",
        rf"```\s*{_deepseek('call end')}",
        _json(),
        filler=_deepseek("calls (?:begin|end)"),
    ),
    CallForm(  # DeepSeek V3.1
        f"{_deepseek('call begin')}{_NAME}{_deepseek('sep')}",
        _deepseek("call end"),
        _json(),
        filler=_deepseek("calls (?:begin|end)"),
    ),
    CallForm(  # DeepSeek V4 says of each argument whether it is text or JSON
        f'<{_DSML}invoke name="{_NAME}">',
        f"</{_DSML}invoke>",
        _tagged(
            f'<{_DSML}parameter name="(?P<key>[^"]+)" string="(?P<is_text>true|false)">'
            f"{_value_before(f'<{_DSML}parameter')}</{_DSML}parameter>",
            value_parser_by={"group": "is_text", "parsers": {"false": {"name": "json"}}},
        ),
        filler=rf"</?{_DSML}\w*calls>",
    ),
    CallForm(  # Muse
        f'<atem:invoke name="{_NAME}">',
        "</atem:invoke>",
        _tagged(f'<atem:parameter name="(?P<key>[^"]+)">{_value_before("<atem:parameter")}</atem:parameter>'),
        filler="</?atem:function_calls>",
    ),
    whole_json(r"[\w.-]{0,80}<\|content_invoke_tool_json\|>", r"<\|end_message\|>", key="args"),  # Inkling
    CallForm(  # OLMo 3 writes a call on each line, as in Python but with JSON values
        rf"(?:<function_calls>\s*|(?<=<function_calls>(?:(?!</function_calls>).)*\)\n)){_NAME}\(",
        r"\)(?:\s*</function_calls>|\n(?=[\w.:/-]+\())",
        _tagged(
            r'(?P<key>[\w.-]+)=(?P<value>(?:"(?:\\.|[^"\\])*"|[^"])+?)(?=,\s*[\w.-]+=|\Z)',
            value_parser={"name": "json"},
        ),
    ),
    CallForm(  # LFM 2 writes a Python list of calls
        r"<\|tool_call_start\|>",
        r"<\|tool_call_end\|>",
        {
            "content": "python-call-list",
            "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{arguments}"}},
            "transform_each": True,
        },
    ),
)
