"""Why a row teaches nothing, where that shows without a tokenizer."""

from collections import Counter

from coati.data.conversation import Conversation, Pair, Prompt

IDENTICAL = "chosen and rejected are identical"


def drop_reason(item: object) -> str | None:
    match item:
        case Conversation(turns) if not any(turn.is_trained for turn in turns):
            return "no answer"
        case Pair(chosen, rejected) if not (chosen.turns and rejected.turns):
            return "no messages"
        case Pair(chosen, rejected) if chosen.turns == rejected.turns:
            return IDENTICAL
        case Prompt(conversation) if all(turn.is_empty for turn in conversation.turns):
            return "the prompt is empty"
    return None


def drop_notes(dropped: Counter[str]) -> list[str]:
    return [f"{count} dropped ({reason})" for reason, count in dropped.items()]
