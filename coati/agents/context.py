"""Between messages and tokens: the context that the policy is given for each turn of a dialogue."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

from coati.data import Codec, Conversation, Turn
from coati.data.control_tokens import BREAK, Quoting
from coati.data.conversation import common_start
from coati.data.replies import Reading
from coati.data.targets import templated_target
from coati.data.template import ANSWER, CALL, MARK, QUESTION, RESULT, ChatTemplate
from coati.data.tokenizing import Tokenizing
from coati.trajectory import ToolCall


@dataclass(frozen=True)
class Context:
    """All that the policy reads before a turn, in three forms."""

    conversation: Conversation
    text: str  # as the template writes it, with one marker for each image
    tokens: list[int]


class ContextBuilder:
    """It builds each turn's context. Drawn tokens stay as they are, unless the chat template rewrites history."""

    def __init__(self, codec: Codec) -> None:
        self.codec, self._tokens = codec, Tokenizing(codec.tokenizer)
        added, stops = codec.tokenizer.added_tokens_decoder, codec.stop_tokens
        self._added = {token: entry.content for token, entry in added.items()}
        self._special = {token: entry.content for token, entry in added.items() if entry.special or token in stops}

    @cached_property
    def template(self) -> ChatTemplate:
        assert self.codec.template is not None, "only a chat template can tell turns apart"
        return self.codec.template

    @cached_property
    def special_quoting(self) -> Quoting:
        """It keeps each special token that a text spells as text."""
        return Quoting(token.content for token in self.codec.tokenizer.added_tokens_decoder.values() if token.special)

    def first(self, conversation: Conversation) -> Context:
        """Build the context of the first turn. A control token in an earlier tool result stays plain text."""
        conversation = self.codec.prepared(conversation)
        turns = (self._quoted(turn) if turn.role == "tool" else turn for turn in conversation.turns)
        conversation = conversation.with_turns(*turns)
        text = self.template.prompt(conversation)
        return self._read_afresh(conversation, text)

    def following(self, context: Context, reply: list[int], turn: Turn, answers: Sequence[Turn]) -> Context:
        """Build the context of the next turn.

        `turn` is the message that `reply` spells, and `answers` are what tools or an environment said to it.
        """
        # A special token that the policy only spelled out, letter by letter, must not become the real token.
        sampled, spelled = set(reply) - self.codec.stop_tokens, self._decode(reply)
        quote = Quoting(text for token, text in self._special.items() if token not in sampled and text in spelled)
        turn = self.codec.placeholders.quoted(quote.of_turn(turn))
        if turn.tool_calls and turn.content and turn.reasoning and not self._writes_all_parts:
            turn = turn._replace(content="", reasoning=f"{turn.reasoning}\n{turn.content}")
        answered = context.conversation.answered(turn.message)
        conversation = answered.with_turns(*answered.turns, *map(self._quoted, answers))
        text = self.template.prompt(conversation)
        for history in self._histories(context, reply, answered):
            if (rest := _after(history, text)) is not None:
                images = [image for answer in answers for image in answer.images]
                new = self.codec.placeholders.tokens(rest, images, partial(self.tokens_after, reply[-1]))
                return Context(conversation, text, context.tokens + reply + new)
        return self._read_afresh(conversation, text)

    def reply_turn(self, context: Context, reading: Reading, has_tools: bool) -> Turn:
        """Turn a reply into the message that the chat template writes most like it."""
        conversation = context.conversation
        continues_content = conversation.is_prefilled and bool(conversation.turns[-1].content)
        splits_reasoning = self.codec.reader.writes_reasoning and not continues_content
        turn = Turn.of(reading.message if splits_reasoning else reading.unsplit_message)
        if not has_tools:  # nothing could answer a call
            return turn._replace(extra={})
        if turn.tool_calls and self.template.reads("tool_call_id"):
            first = 100 * len(conversation.turns)  # Mistral's templates ask for ids of nine letters or digits
            calls = [{"id": f"call{first + number:05}", **call} for number, call in enumerate(turn.tool_calls)]
            return turn._replace(extra={"tool_calls": calls})
        return turn

    def result_turns(self, turn: Turn, results: Sequence[ToolCall]) -> list[Turn]:
        """Turn results into messages. There is one for each call in `turn`, and maybe an error for a malformed one."""
        ids = [{"tool_call_id": call["id"]} if "id" in call else {} for call in turn.tool_calls]
        pairs = zip(results, [*ids, {}], strict=False)
        turns = [
            Turn("tool", result.text, extra={"name": result.name, **call_id}, images=result.images)
            for result, call_id in pairs
        ]
        if len(turns) == len(ids) or self._shows_result_without_call:
            return turns
        *answers, error = turns
        if not answers:
            return [Turn("user", error.content)]
        return [*answers[:-1], answers[-1]._replace(content=f"{answers[-1].content}\n{error.content}")]

    @cached_property
    def _shows_result_without_call(self) -> bool:
        """Whether the template can show the error for a malformed call. Some refuse it, and others leave it out."""
        error = Turn("tool", MARK, extra={"name": "unknown"})
        dialogues = (QUESTION, ANSWER, error), (QUESTION, CALL, RESULT, error)
        return all(MARK in self.template.example(*turns, add_generation_prompt=True) for turns in dialogues)

    @cached_property
    def _writes_all_parts(self) -> bool:
        """Whether the template accepts reasoning, content and a call in one message. That of gpt-oss does not."""
        return bool(self.template.example(QUESTION, CALL._replace(content=ANSWER.content, reasoning=MARK)))

    def _read_afresh(self, conversation: Conversation, text: str) -> Context:
        return Context(conversation, text, self.codec.placeholders.tokens(text, conversation.images, self._tokens))

    def _decode(self, tokens: list[int]) -> str:
        return self.codec.tokenizer.decode(tokens, clean_up_tokenization_spaces=False)

    def _histories(self, context: Context, reply: list[int], answered: Conversation) -> Iterator[str]:
        """Yield two texts for the tokens so far: with the reply as the policy wrote it, and as the template would."""
        yield context.text + self._decode(reply)
        *earlier, turn = answered.turns
        if end := self._added.get(reply[-1]):
            target = templated_target(self.template, answered.with_turns(*earlier), turn)
            if target.context == context.text and end in target.text:
                yield target.context + target.text.rpartition(end)[0] + end

    def _quoted(self, turn: Turn) -> Turn:
        """Keep control tokens out of a message. That covers a tool's name, which the policy may have made up."""
        return turn._replace(content=self.codec.quoting(turn.content), extra=self.codec.quoting(turn.extra))

    def tokens_after(self, token: int, text: str) -> list[int]:
        """Tokenize `text` as it would be in a longer text, in which it follows `token`."""
        if token in self._added and (both := self._tokens(self._added[token] + text))[0] == token:
            return both[1:]  # some tokenizers add or drop a space after a special token
        return self._tokens.continuation(text)


def _after(history: str, text: str) -> str | None:
    """Return what follows `history` in `text`, or None if `text` starts otherwise. White space does not count."""
    shared = common_start(history, text)
    position = shared
    for character in "".join(history[shared:].replace(BREAK, "").split()):
        while text[position : position + 1].isspace() or text[position : position + 1] == BREAK:
            position += 1
        if text[position : position + 1] != character:
            return None
        position += 1
    return text[position:]
