"""What the policy is given for each turn. Sampled tokens stay as they are, unless the template rewrites history."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from coati.data import Codec, Conversation, Turn
from coati.data.conversation import common_start
from coati.data.targets import templated_target
from coati.data.tokenizing import Tokenizing

BREAK = "\ufdd0"  # a noncharacter, at which a text is cut before it is tokenized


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
        marks = [text for text in self._added.values() if text.strip() and text in template.text]
        self._control = [*self._special.values(), *marks]

    def quoted(self, text: str) -> str:
        """A text from outside, in which no control token will be read."""
        return _broken_up(text.replace(BREAK, "\ufffd"), self._control)

    def first(self, conversation: Conversation) -> Context:
        """It may hold the results of earlier calls."""
        turns = (
            each._replace(content=self.quoted(each.content)) if each.role == "tool" else each
            for each in conversation.turns
        )
        conversation = conversation.with_turns(*turns)
        text = self.template.prompt(conversation)
        return Context(conversation, text, self._encoded(text))

    def following(self, context: Context, reply: list[int], turn: Turn, answers: Sequence[Turn]) -> Context:
        """`turn` is the message that `reply` spells, and `answers` are what tools or an environment said to it."""
        sampled = set(reply) - self.codec.stop_tokens
        unsampled = [text for token, text in self._special.items() if token not in sampled]  # but maybe spelled out
        turn = turn._replace(
            content=_broken_up(turn.content, unsampled), reasoning=_broken_up(turn.reasoning, unsampled)
        )
        answered = context.conversation.answered(turn.message)
        quoted = (answer._replace(content=self.quoted(answer.content)) for answer in answers)
        conversation = answered.with_turns(*answered.turns, *quoted)
        text = self.template.prompt(conversation)
        for history in self._histories(context, reply, answered):
            if (rest := _after(history, text)) is not None:
                return Context(conversation, text, context.tokens + reply + self._encoded(rest, after=reply[-1]))
        return Context(conversation, text, self._encoded(text))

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

    def _encoded(self, text: str, after: int | None = None) -> list[int]:
        first, *others = text.split(BREAK)
        if after is None:
            tokens = self._tokens(first)
        elif after in self._added and (both := self._tokens(self._added[after] + first))[0] == after:
            tokens = both[1:]  # as in a whole text, where some tokenizers add or drop a space after a special token
        else:
            tokens = self._tokens.continuation(first)
        return tokens + [token for part in others for token in self._tokens.continuation(part)]


def _broken_up(text: str, tokens: Sequence[str]) -> str:
    """With a break inside each of these tokens."""
    for token in map(str.strip, tokens):
        if len(token) > 1 and token in text:
            text = text.replace(token, token[0] + BREAK + token[1:])
    return text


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
