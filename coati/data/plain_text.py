"""Conversations as text, without a chat template."""

from jinja2 import TemplateError

from coati.data.conversation import Conversation
from coati.data.thoughts import THINK


def plain_text(conversation: Conversation, open_reply: bool = False) -> str:
    if conversation.tools or any(turn.tool_calls for turn in conversation.turns):
        raise TemplateError("tools need a chat template, and there is none")
    said = [THINK.around(turn.reasoning) * bool(turn.reasoning) + turn.content for turn in conversation.turns]
    if conversation.style == "transcript":
        speakers = ("Human" if turn.role == "user" else "Assistant" for turn in conversation.turns)
        lines = (f"\n\n{who}: {text}" for who, text in zip(speakers, said, strict=True))
        return "".join(lines) + "\n\nAssistant:" * open_reply
    separator = "\n" if conversation.style == "dialogue" else ""
    return separator.join(said) + separator * open_reply
