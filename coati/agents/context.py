"""What the policy is given for each turn. Sampled tokens stay as they are, unless the template rewrites history."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from coati.data import Codec, Conversation, Turn
from coati.data.control_tokens import BREAK, Quoting
from coati.data.conversation import common_start
from coati.data.targets import templated_target
from coati.data.template import ANSWER, CALL, MARK, QUESTION, RESULT
from coati.data.tokenizing import Tokenizing


@dataclass(frozen=True)
class Context:
    conversation: Conversation
    text: str  # as the template writes it
    tokens: list[int]


class ContextBuilder:
    def __init__(self, codec: Codec) -> None:
        template = codec.template
        assert template is not None
        self.codec, self.template, self._tokens = codec, template, Tokenizing(codec.tokenizer)
        added = codec.tokenizer.added_tokens_decoder
        self._added = {token: each.content for token, each in added.items()}
        stops = codec.stop_tokens
        self._special = {token: each.content for token, each in added.items() if each.special or token in stops}

    def first(self, conversation: Conversation) -> Context:
        """The context of the first turn. The results of earlier calls stay text under every --data_version."""
        conversation = self.codec.prepared(conversation)
        turns = (self._quoted(turn) if turn.role == "tool" else turn for turn in conversation.turns)
        conversation = conversation.with_turns(*turns)
        text = self.template.prompt(conversation)
        return Context(conversation, text, self._tokens(text))

    def following(self, context: Context, reply: list[int], turn: Turn, answers: Sequence[Turn]) -> Context:
        """`turn` is the message that `reply` spells, and `answers` are what tools or an environment said to it."""
        sampled = set(reply) - self.codec.stop_tokens
        spelled = self.spelled(reply)
        quote = Quoting(text for token, text in self._special.items() if token not in sampled and text in spelled)
        turn = turn._replace(content=quote(turn.content), reasoning=quote(turn.reasoning), extra=quote(turn.extra))
        if turn.tool_calls and turn.content and turn.reasoning and not self._writes_all_parts:
            turn = turn._replace(content="", reasoning=f"{turn.reasoning}\n{turn.content}")
        answered = context.conversation.answered(turn.message)
        conversation = answered.with_turns(*answered.turns, *map(self._quoted, answers))
        text = self.template.prompt(conversation)
        for history in self._histories(context, reply, answered):
            if (rest := _after(history, text)) is not None:
                return Context(conversation, text, context.tokens + reply + self._tokens_after(reply[-1], rest))
        return Context(conversation, text, self._tokens(text))

    @cached_property
    def shows_result_without_call(self) -> bool:
        """The error for a malformed call is such a result. Some templates refuse it, and others leave it out."""
        error = Turn("tool", MARK, extra={"name": "unknown"})
        dialogues = (QUESTION, ANSWER, error), (QUESTION, CALL, RESULT, error)
        return all(MARK in self.template.example(*turns, add_generation_prompt=True) for turns in dialogues)

    @cached_property
    def _writes_all_parts(self) -> bool:
        """gpt-oss may write a thought, a remark and a call in one turn, but its template refuses such a message."""
        return bool(self.template.example(QUESTION, CALL._replace(content=ANSWER.content, reasoning=MARK)))

    def spelled(self, tokens: list[int]) -> str:
        return self.codec.tokenizer.decode(tokens, clean_up_tokenization_spaces=False)

    def _histories(self, context: Context, reply: list[int], answered: Conversation) -> Iterator[str]:
        """The texts that stand for the tokens so far: with the reply as it was written, and as the template would."""
        yield context.text + self.spelled(reply)
        *earlier, turn = answered.turns
        if end := self._added.get(reply[-1]):
            target = templated_target(self.template, answered.with_turns(*earlier), turn)
            if target.context == context.text and end in target.text:
                yield target.context + target.text.rpartition(end)[0] + end

    def _quoted(self, turn: Turn) -> Turn:
        """A tool's name is quoted too, because the policy may have made it up."""
        return turn._replace(content=self.codec.quoting(turn.content), extra=self.codec.quoting(turn.extra))

    def _tokens_after(self, token: int, text: str) -> list[int]:
        if token in self._added and (both := self._tokens(self._added[token] + text))[0] == token:
            return both[1:]  # as in a whole text, where some tokenizers add or drop a space after a special token
        return self._tokens.continuation(text)


def _after(history: str, text: str) -> str | None:
    """What follows `history` in `text`, if that begins with it. White space, which templates tidy, does not count."""
    shared = common_start(history, text)
    position = shared
    for character in "".join(history[shared:].replace(BREAK, "").split()):
        while text[position : position + 1].isspace() or text[position : position + 1] == BREAK:
            position += 1
        if text[position : position + 1] != character:
            return None
        position += 1
    return text[position:]
