"""Which part of an unfinished reply can be sent, because later tokens will not take it back."""

import re
from collections.abc import Sequence

from coati.data.replies import Reading
from coati.endpoint.calls import Call, Delta

_OPEN_MARK = re.compile(r"[<\[][^\s>\]]{0,30}$")  # it may become a tag, such as <tool_call> or [THINK]


def before_stop(text: str, stop: Sequence[str]) -> str:
    return text[: min((text.index(string) for string in stop if string in text), default=len(text))]


class Stream:
    """The deltas of one choice."""

    def __init__(self, call: Call, choice: int) -> None:
        self.call, self.choice = call, choice
        self.content = self.reasoning = ""  # what has been sent

    def update(self, reading: Reading) -> Delta:
        """What is new and settled in the reply so far."""
        has_tools = self.call.reads_calls and bool(self.call.conversation.tools)
        may_be_call = reading.has_malformed_call or (has_tools and reading.content.lstrip().startswith(("{", "[")))
        content = "" if may_be_call else self._settled(reading.content)
        return self._delta(_rest(content, self.content), _rest(self._settled(reading.reasoning), self.reasoning))

    def finish(self, content: str, reasoning: str) -> Delta:
        """The rest of the finished reply. A late tag can turn sent text into a thought; the answer then follows it."""
        rests = _rest(content, self.content), _rest(reasoning, self.reasoning)
        return self._delta(content if rests[0] is None else rests[0], rests[1])

    def _delta(self, content: str | None, reasoning: str | None) -> Delta:
        delta = Delta(self.choice, content or "", reasoning or "")
        self.content, self.reasoning = self.content + delta.content, self.reasoning + delta.reasoning
        return delta

    def _settled(self, text: str) -> str:
        text = before_stop(text, self.call.stop).rstrip("\ufffd")  # a character may take several tokens
        starts = (string[:end] for string in self.call.stop for end in range(1, len(string)))
        held_back = max((len(start) for start in starts if text.endswith(start)), default=0)
        return _OPEN_MARK.sub("", text[: len(text) - held_back]).rstrip()


def _rest(text: str, sent: str) -> str | None:
    """What follows `sent` in `text`. Leading space does not count, because a later tag strips it."""
    if not sent:
        return text
    text, sent = text.lstrip(), sent.lstrip()
    return text[len(sent) :] if text.startswith(sent) else None
