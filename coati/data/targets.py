"""For one assistant turn: the text that generation is given, the text that the model should write, and its end."""

import re
from dataclasses import replace
from typing import NamedTuple

from jinja2 import TemplateError

from coati.data.conversation import Conversation, Turn, common_start
from coati.data.template import ANSWER, CALL, MARK, QUESTION, RESULT, ChatTemplate
from coati.data.thoughts import THINK

_SWITCHES = ("enable_thinking", "thinking")


class Target(NamedTuple):
    context: str
    text: str
    note: str = ""  # for the log, where this is not simply what the template gives


def plain_target(before: Conversation, turn: Turn) -> Target:
    whole = plain_text(before.with_turns(*before.turns, turn))
    if turn.prefill:
        start = len(whole) - len(turn.content) + turn.prefill
    else:
        start = len(plain_text(before, open_reply=bool(before.turns) or before.style == "transcript"))
    return Target(whole[:start], whole[start:])


def templated_target(template: ChatTemplate, before: Conversation, turn: Turn) -> Target:
    """The text may go on past the turn's end token."""
    answered = before.with_turns(*before.turns, turn)
    if len(turn.tool_calls) > 1:
        fewer = turn._replace(extra={**turn.extra, "tool_calls": turn.tool_calls[:-1]})
        if template.whole(answered) == template.whole(before.with_turns(*before.turns, fewer)):
            raise TemplateError("it writes only one of a turn's tool calls")
    if turn.prefill:
        return _after_prefill(template, before, turn)
    if template.is_applied(answered):
        prompt = template.prompt(before)
        return Target(prompt, template.whole(answered)[len(prompt) :])
    if not before.turns:  # a greeting, for which there is no generation prompt
        prompt = template.render(before.with_turns(Turn("assistant", MARK))).partition(MARK)[0]
        return _from_parting(prompt, template.render(answered))
    target = _with_reasoning(template, before, turn)
    if turn.tool_calls and template.marks.thought_of(turn).answer.strip() not in target.text:
        return target._replace(note="have text beside a tool call, which the template leaves out")
    return target


def _after_prefill(template: ChatTemplate, before: Conversation, turn: Turn) -> Target:
    prefill = Turn("assistant", turn.content[: turn.prefill], reasoning=turn.reasoning)
    prompt = template.prompt(before.with_turns(*before.turns, prefill))
    whole = template.whole(before.with_turns(*before.turns, turn))
    if whole.startswith(prompt):
        return Target(prompt, whole[len(prompt) :])
    marked = template.whole(before.with_turns(*before.turns, turn._replace(content=MARK)))
    return Target(prompt, turn.content[turn.prefill :] + marked.partition(MARK)[2])


def _with_reasoning(template: ChatTemplate, before: Conversation, turn: Turn) -> Target:
    marks, note = template.marks, ""
    reasoning, _, answer = marks.thought_of(turn)
    prompt = template.render(before, add_generation_prompt=True)
    if reasoning and marks.is_closed(prompt):
        before, prompt, note = _switched_on(template, before, prompt)
    has_mark = marks.is_open(prompt) or marks.is_closed(prompt)
    if not reasoning and not has_mark:
        return Target(prompt, _turn_text(template, before, turn, prompt)[1])

    start, bare = _turn_text(template, before, turn._replace(content=answer, reasoning=""), prompt)
    if not reasoning and start == len(prompt):
        return Target(prompt, bare)
    if reasoning:
        in_field = turn if turn.reasoning else turn._replace(content=answer, reasoning=reasoning)
        # After the prompt's own mark, a thought that stays in the content could be opened twice.
        for attempt in [in_field] if has_mark or in_field is turn else [turn, in_field]:
            start, text = _turn_text(template, before, attempt, prompt)
            if text.count(reasoning) > bare.count(reasoning):
                context = prompt[:start] if marks.is_closed(prompt) else prompt
                return Target(context, marks.after_opening(prompt, text), note)
    if turn.reasoning and marks.closing not in template.text:
        note = f"have reasoning for which the template has no place, so it is trained in {marks.opening} tags"
    return _with_thought_restored(template, turn, prompt, bare)._replace(note=note)


def _with_thought_restored(template: ChatTemplate, turn: Turn, prompt: str, bare: str) -> Target:
    """`bare` is the template's text for the turn, which lacks the thought or does not agree with the prompt's."""
    marks = template.marks
    reasoning, written, _ = marks.thought_of(turn)
    empty_end, bare = marks.split_empty(bare)
    if marks.is_closed(prompt) and not reasoning:
        return Target(prompt, bare)
    if turn.reasoning or not written:
        written = marks.opening + reasoning + empty_end if empty_end else marks.around(reasoning)
    if marks.is_closed(prompt):
        return _from_parting(prompt, marks.without_last(prompt) + written + bare)
    lead = template.lead if bare.startswith(template.lead) else ""
    return Target(prompt, lead + marks.after_opening(prompt, written) + bare[len(lead) :])


def _switched_on(template: ChatTemplate, before: Conversation, prompt: str) -> tuple[Conversation, str, str]:
    """With the template's switch for thinking turned on, unless it has none or the user has set it."""
    if {*template.kwargs, *before.template_kwargs}.isdisjoint(_SWITCHES):
        for switch in filter(template.reads, _SWITCHES):
            switched = replace(before, template_kwargs={**before.template_kwargs, switch: True})
            if not template.marks.is_closed(opened := template.render(switched, add_generation_prompt=True)):
                return switched, opened, f"have reasoning, so they are trained with the template's {switch} turned on"
    return before, prompt, ""


def _turn_text(template: ChatTemplate, before: Conversation, turn: Turn, prompt: str) -> tuple[int, str]:
    """Where in `prompt` the template's text for `turn` parts from it, and that text from there on."""
    whole = template.render(before.with_turns(*before.turns, turn))
    if whole.startswith(prompt):
        return len(prompt), whole[len(prompt) :]
    # The answer may change how earlier turns are written, so only what follows the last of them is compared.
    *earlier, last = before.turns
    marked = before.with_turns(*earlier, last._replace(content=last.content + MARK))
    header = template.render(marked, add_generation_prompt=True).split(MARK, 1)[-1]
    shared, text, _ = _from_parting(header, template.render(marked.with_turns(*marked.turns, turn)).split(MARK, 1)[-1])
    return len(prompt) - len(header) + len(shared), text


def _from_parting(prompt: str, whole: str) -> Target:
    """They never part inside a tag, which may be one token."""
    start = common_start(prompt, whole)
    if start < len(prompt) and (tag := re.search(r"[<\[][^<>\[\]\s]*\Z", prompt[:start])):
        start = tag.start()
    return Target(whole[:start], whole[start:])


def plain_text(conversation: Conversation, open_reply: bool = False) -> str:
    """A conversation as text, where there is no chat template."""
    if conversation.tools or any(turn.tool_calls for turn in conversation.turns):
        raise TemplateError("tools need a chat template, and there is none")
    said = [THINK.around(turn.reasoning) * bool(turn.reasoning) + turn.content for turn in conversation.turns]
    if conversation.style == "transcript":
        speakers = ("Human" if turn.role == "user" else "Assistant" for turn in conversation.turns)
        lines = (f"\n\n{who}: {text}" for who, text in zip(speakers, said, strict=True))
        return "".join(lines) + "\n\nAssistant:" * open_reply
    separator = "\n" if conversation.style == "dialogue" else ""
    return separator.join(said) + separator * open_reply


class TurnEnds:
    """The tokens that end an assistant's turn under a chat template."""

    def __init__(self, template: ChatTemplate, stop_tokens: frozenset[int]) -> None:
        self.tokenizer = template.tokenizer
        self.added = self.tokenizer.added_tokens_decoder
        later = template.example(QUESTION, ANSWER, QUESTION).partition(ANSWER.content)[2].partition(QUESTION.content)[0]
        thinking = template.example(QUESTION, ANSWER._replace(reasoning=MARK))
        inside = self._control_tokens(thinking.partition(MARK)[2].partition(ANSWER.content)[0])
        closers = [token for token in self._control_tokens(template.closing) if token not in inside]
        known = stop_tokens.intersection(self._control_tokens(later))
        closers.sort(key=lambda token: (token not in known, not self.added[token].special))

        called = template.example(QUESTION, CALL)
        self.trailer = template.closing.partition(self.added[closers[0]].content)[2] if closers else ""
        if closers:
            self.after_answer, self.after_call = closers[:1], self._last(called.removesuffix(self.trailer))
        else:  # as in GLM, a turn may end where the next one opens
            answered = template.example(QUESTION, CALL, RESULT)
            self.after_answer = self._first(later.removeprefix(template.closing))
            self.after_call = self._first(answered[len(called) :]) if called and answered.startswith(called) else []
        self.tokens = stop_tokens.union(self.after_answer, self.after_call)
        self.texts = tuple(filter(None, self.tokenizer.convert_ids_to_tokens(sorted(self.tokens))))

    def closed(self, text: str, has_calls: bool, eos: list[int]) -> tuple[str, list[int]]:
        """A turn's text up to its end token, and the token to add if it has none."""
        if (cut := text.removesuffix(self.trailer).rstrip()).endswith(self.texts):
            return cut, []
        return text, (has_calls and self.after_call) or self.after_answer or eos

    def _first(self, text: str) -> list[int]:
        return [token for token in self._control_tokens(text)[:1] if text.startswith(self.added[token].content)]

    def _last(self, text: str) -> list[int]:
        last = self._control_tokens(text)[-1:]
        return [token for token in last if text.rstrip().endswith(self.added[token].content)]

    def _control_tokens(self, text: str) -> list[int]:
        tokens = self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        written = {token: added.content for token, added in self.added.items() if added.content.strip()}
        return [token for token in tokens if token in written and written[token] in text]
