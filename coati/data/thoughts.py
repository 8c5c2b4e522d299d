"""How reasoning is marked in text."""

import re
from typing import NamedTuple

from coati.data.conversation import Turn

_TAIL = 200  # characters at the end of a prompt in which its empty thought is looked for


class Thought(NamedTuple):
    reasoning: str
    written: str  # with its marks, as it stands before the answer
    answer: str


class Marks(NamedTuple):
    opening: str
    closing: str
    inside: str = "\n"  # the space around the reasoning
    after: str = ""

    def around(self, reasoning: str) -> str:
        return f"{self.opening}{self.inside}{reasoning}{self.inside}{self.closing}{self.after}"

    def includes(self, token: str) -> bool:
        """Also `<think>`, which any model may have been taught."""
        return token in (self.closing, THINK.opening, THINK.closing) or self.opening.startswith(token)

    def thought_of(self, turn: Turn) -> Thought:
        """Reasoning stands in a field of its own, or at the start of the content."""
        if reasoning := turn.reasoning.strip():
            return Thought(reasoning, self.around(reasoning), turn.content)
        before, closed, rest = turn.content.partition(self.closing)
        if not closed:
            return Thought("", "", turn.content)
        answer = rest.lstrip("\n")
        written = turn.content[: len(turn.content) - len(answer)]
        return Thought(before.strip().removeprefix(self.opening).strip(), written, answer)

    def moved_to_field(self, turn: Turn) -> Turn:
        """An answer that starts with a thought in these tags gets that thought as its reasoning."""
        if turn.role != "assistant" or turn.reasoning or turn.prefill or not turn.content.startswith(self.opening):
            return turn
        reasoning, _, answer = self.thought_of(turn)
        return turn._replace(content=answer, reasoning=reasoning)

    def is_open(self, prompt: str) -> bool:
        return prompt[-_TAIL:].rstrip().endswith(self.opening)

    def is_closed(self, prompt: str) -> bool:
        return prompt[-_TAIL:].rstrip().endswith(self.closing)

    def without_last(self, prompt: str) -> str:
        """A prompt without the empty thought that it opens or closes."""
        if self.is_closed(prompt):
            prompt = prompt.rstrip().removesuffix(self.closing)
        return prompt.rstrip().removesuffix(self.opening) if self.is_open(prompt) else prompt

    def split_empty(self, text: str) -> tuple[str, str]:
        """The end of the empty thought that `text` starts with, and the rest."""
        found = re.match(rf"(?:\s*{re.escape(self.opening)})?(\s*{re.escape(self.closing)}\n*)", text)
        return (found[1], text[found.end() :]) if found else ("", text)

    def after_opening(self, prompt: str, text: str) -> str:
        """`text` without the opening that the prompt has written already."""
        if not self.is_open(prompt) or not text.lstrip().startswith(self.opening):
            return text
        space = prompt[len(prompt.rstrip()) :]
        return text.lstrip().removeprefix(self.opening).removeprefix(space)


THINK = Marks("<think>", "</think>", after="\n\n")
OTHER_MARKS = (Marks("<|channel>thought", "<channel|>"), Marks("[THINK]", "[/THINK]", inside=""))
