"""What every row shape becomes, and why such a row may teach nothing."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, chain
from typing import Any, Literal, NamedTuple

from coati.images import Image

# This marks an image's place in a turn's content. It is half of a surrogate pair, so no valid text has it.
IMAGE = "\udbac"
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
IDENTICAL = "chosen and rejected are identical"


class Turn(NamedTuple):
    role: str
    content: str
    is_context: bool = False  # an answer that is read but not trained, as OpenAI's `weight: 0` asks
    reasoning: str = ""
    extra: Mapping[str, Any] = {}  # the message's other keys, such as `tool_calls` and `name`
    prefill: int = 0  # how many characters of an answer's content the prompt gave
    images: tuple[Image, ...] = ()  # one for each `IMAGE` in the content

    @staticmethod
    def of(message: Mapping[str, Any]) -> "Turn":
        """From a message in the form of `transformers`. Its content is a text, or a list such as `parts` gives."""
        reasoning = next((message[key] for key in REASONING_KEYS if message.get(key)), "")
        extra = {key: value for key, value in message.items() if key not in ("role", "content", *REASONING_KEYS)}
        content, images = message.get("content") or "", ()
        if isinstance(content, list):
            images = tuple(part["image"] for part in content if part["type"] == "image")
            content = "".join(IMAGE if part["type"] == "image" else part["text"] for part in content)
        return Turn(message["role"], content, reasoning=reasoning, extra=extra, images=images)

    @property
    def message(self) -> dict[str, Any]:
        reasoning = {"reasoning_content": self.reasoning} if self.reasoning else {}
        return {"role": self.role, "content": self.parts if self.images else self.content, **reasoning, **self.extra}

    @property
    def parts(self) -> list[dict[str, Any]]:
        """The content as a list of texts and images."""
        first, *others = ({"type": "text", "text": text} for text in self.content.split(IMAGE))
        images = ({"type": "image", "image": image} for image in self.images)
        parts: list[Any] = [first, *chain.from_iterable(zip(images, others, strict=True))]
        return [part for part in parts if part.get("text") != ""]

    @property
    def text(self) -> str:
        """The content without its images."""
        return self.content.replace(IMAGE, "")

    @property
    def tool_calls(self) -> Sequence[Mapping[str, Any]]:
        return self.extra.get("tool_calls") or ()

    @property
    def is_empty(self) -> bool:
        return not (self.content.strip() or self.reasoning.strip() or self.tool_calls)

    @property
    def is_trained(self) -> bool:
        return self.role == "assistant" and not self.is_context and not self.is_empty

    @property
    def characters(self) -> int:
        return len(self.reasoning) + len(self.content)

    def continued(self, rest: "Turn") -> "Turn":
        """This start of an answer and the rest of it, as one turn."""
        return rest._replace(
            content=self.content + rest.content,
            reasoning=self.reasoning + rest.reasoning,
            extra={**self.extra, **rest.extra},
            prefill=len(self.content),
        )

    def part(self, start: int, end: int) -> "Turn":
        """These characters of the reasoning and the content, counted as one text. All images stay."""
        before = len(self.reasoning)
        first, last = max(start - before, 0), max(end - before, 0)
        prefill = max(min(self.prefill, last) - first, 0)
        content = self.content[first:last]
        if self.images:
            content = IMAGE * self.content.count(IMAGE, 0, first) + content + IMAGE * self.content.count(IMAGE, last)
        return self._replace(reasoning=self.reasoning[start:end], content=content, prefill=prefill)


@dataclass(frozen=True)
class Conversation:
    """`style` says how it reads without a chat template. Bare text is a lone, plain assistant turn."""

    turns: tuple[Turn, ...]
    style: Literal["plain", "dialogue", "transcript"]
    tools: Sequence[Mapping[str, Any]] = ()  # JSON schemas
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)

    @property
    def is_bare_text(self) -> bool:
        return self.style == "plain" and [turn.role for turn in self.turns] == ["assistant"]

    @property
    def is_prefilled(self) -> bool:
        """As a prompt, it ends with the start of the answer."""
        return bool(self.turns) and self.turns[-1].role == "assistant" and not self.turns[-1].tool_calls

    @property
    def uses_tools(self) -> bool:
        return bool(self.tools) or any(turn.tool_calls or turn.role == "tool" for turn in self.turns)

    @property
    def characters(self) -> int:
        return sum(turn.characters for turn in self.turns)

    @property
    def messages(self) -> list[dict[str, Any]]:
        return [turn.message for turn in self.turns]

    @property
    def images(self) -> list[Image]:
        return [image for turn in self.turns for image in turn.images]

    def with_turns(self, *turns: Turn) -> "Conversation":
        return replace(self, turns=turns)

    def answered(self, reply: str | Mapping[str, Any]) -> "Conversation":
        """With a reply's text or message. After a prefill, the reply is the rest of that turn."""
        turn = Turn("assistant", reply) if isinstance(reply, str) else Turn.of(reply)
        if self.is_prefilled:
            return self.with_turns(*self.turns[:-1], self.turns[-1].continued(turn))
        return self.with_turns(*self.turns, turn)

    def shortened(self, characters: int) -> "Conversation":
        """Without this many characters, taken from earlier exchanges, then the system prompt, then the last question.

        A last assistant turn is the answer. It gives way last of all, and from its end. No image is lost, because
        later turns may speak of it: an exchange that has one keeps its turns, if only as empty ones.
        """
        if not characters:
            return self
        turns: list[Turn | None] = list(self.turns)
        roles = [turn.role for turn in self.turns]
        question = max((i for i, role in enumerate(roles) if role == "user"), default=0)
        exchanges = list(accumulate(role == "user" for role in roles))
        with_images = {exchange for exchange, turn in zip(exchanges, self.turns, strict=True) if turn.images}
        for index in sorted(range(len(roles)), key=lambda i: (i >= question, roles[i] == "system", i)):
            turn, role = self.turns[index], roles[index]
            orphaned = index < question and role not in ("system", "user") and index > 0 and turns[index - 1] is None
            cut = min(characters, turn.characters)
            characters -= cut
            is_gone = orphaned or (index < question and 0 < cut == turn.characters)
            if is_gone and exchanges[index] not in with_images:
                turns[index] = None
            elif role == "assistant" and index == len(roles) - 1:
                turns[index] = turn.part(0, turn.characters - cut)
            elif cut:
                turns[index] = turn.part(cut, turn.characters)
        return self.with_turns(*(turn for turn in turns if turn is not None))


class Pair(NamedTuple):
    chosen: Conversation
    rejected: Conversation


@dataclass(frozen=True)
class Prompt:
    conversation: Conversation
    original: str | list[dict[str, Any]]  # what a reward function is given
    columns: Mapping[str, Any]  # the row's other columns


class Texts(NamedTuple):
    """What `score` scores in one row."""

    where: str
    named: dict[str, Conversation]  # by the key that each score gets


def common_start(first: Sequence[object], second: Sequence[object]) -> int:
    """How many items both begin with."""
    differences = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))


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
