"""What every row shape becomes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple


class Turn(NamedTuple):
    role: str
    content: str
    is_context: bool = False  # an answer that is read but not trained, as OpenAI's `weight: 0` asks

    @property
    def is_trained(self) -> bool:
        return self.role == "assistant" and not self.is_context and bool(self.content.strip())


@dataclass(frozen=True)
class Conversation:
    """`style` says how it reads without a chat template. Bare text is a lone, plain assistant turn."""

    turns: tuple[Turn, ...]
    style: Literal["plain", "dialogue", "transcript"]

    @property
    def is_bare_text(self) -> bool:
        return self.style == "plain" and [turn.role for turn in self.turns] == ["assistant"]

    @property
    def characters(self) -> int:
        return sum(len(turn.content) for turn in self.turns)

    @property
    def messages(self) -> list[dict[str, str]]:
        return [{"role": turn.role, "content": turn.content} for turn in self.turns]

    def with_turns(self, *turns: Turn) -> "Conversation":
        return replace(self, turns=turns)

    def answered(self, reply: str) -> "Conversation":
        return self.with_turns(*self.turns, Turn("assistant", reply))

    def shortened(self, characters: int) -> "Conversation":
        """Without this many characters, taken from earlier exchanges, then the system prompt, then the last question.

        A last assistant turn is the answer. It gives way last of all, and from its end.
        """
        if not characters:
            return self
        turns: list[Turn | None] = list(self.turns)
        roles = [turn.role for turn in self.turns]
        question = max((i for i, role in enumerate(roles) if role == "user"), default=0)
        for index in sorted(range(len(roles)), key=lambda i: (i >= question, roles[i] == "system", i)):
            role, content, is_context = self.turns[index]
            orphaned = index < question and role not in ("system", "user") and index > 0 and turns[index - 1] is None
            cut = min(characters, len(content))
            characters -= cut
            if orphaned or (index < question and 0 < cut == len(content)):
                turns[index] = None
            elif role == "assistant" and index == len(roles) - 1:
                turns[index] = Turn(role, content[: len(content) - cut], is_context)
            else:
                turns[index] = Turn(role, content[cut:], is_context)
        return self.with_turns(*(turn for turn in turns if turn is not None))


class Pair(NamedTuple):
    chosen: Conversation
    rejected: Conversation


@dataclass(frozen=True)
class Prompt:
    conversation: Conversation
    original: str | list[dict[str, str]]  # what a reward function is given
    columns: Mapping[str, Any]  # the row's other columns


class Texts(NamedTuple):
    """What `score` scores in one row."""

    where: str
    named: dict[str, Conversation]  # by the key that each score gets


def common_start(first: Sequence[object], second: Sequence[object]) -> int:
    """How many items both begin with."""
    differences = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))
