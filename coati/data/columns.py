"""The column names that coati knows. In each group, the first that a row has wins."""

DIALOGUE = ("messages", "conversations", "conversation")
QUESTION = ("instruction", "prompt", "question", "query", "input")
CONTEXT = ("input", "context")  # beside an instruction
ANSWER = ("output", "completion", "response", "answer")
KNOWN = frozenset((*DIALOGUE, *QUESTION, *CONTEXT, *ANSWER, "system", "text", "chosen", "rejected"))


def canonical(name: object) -> str:
    """Known names match in any case. Others keep theirs, because reward functions ask for them by name."""
    text = str(name).strip()
    return text.lower() if text.lower() in KNOWN else text
