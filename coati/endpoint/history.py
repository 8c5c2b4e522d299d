"""A client sends the policy's earlier replies back as text. Its history finds the tokens that were drawn for them."""

import json
from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from coati.agents.context import Context, ContextBuilder
from coati.data import Conversation, Turn
from coati.data.replies import Reading
from coati.rollout import Reply


@dataclass(frozen=True, eq=False)
class Exchange:
    """One reply of the policy, with the request that it answers."""

    number: int  # among the session's replies, in the order in which they were asked for
    asked: Conversation  # as the client sent it
    context: Context
    opening: list[int]  # the start of a tool call that the client has demanded; these tokens were not drawn
    reply: Reply
    reading: Reading
    answer: Turn  # the reply as the client got it

    @property
    def prompt(self) -> list[int]:
        return self.context.tokens + self.opening

    @property
    def tokens(self) -> list[int]:
        return self.prompt + self.reply.tokens

    @cached_property
    def gists(self) -> list[Hashable]:
        """The messages, with the reply, as they are compared."""
        return list(map(_gist, (*self.asked.turns, self.answer)))

    def follows(self, earlier: "Exchange") -> bool:
        """Whether the request starts with all messages of an earlier exchange."""
        return len(earlier.gists) < len(self.gists) and self.gists[: len(earlier.gists)] == earlier.gists


class History:
    """It builds the context of each request. Where a request continues an exchange, that one's tokens are kept."""

    def __init__(self, builder: ContextBuilder, most_exchanges: int | None = None) -> None:
        self.builder = builder
        self._known: deque[Exchange] = deque(maxlen=most_exchanges)

    def add(self, exchange: Exchange) -> None:
        if len(exchange.answer.tool_calls) == len(exchange.reading.tool_calls):  # the client has seen all of it
            self._known.append(exchange)

    def context_for(self, asked: Conversation) -> Context:
        turns = list(_with_tool_names(asked.turns))
        if (earlier := self._continued_by(asked)) is None:
            return self.builder.first(asked.with_turns(*map(self._without_special_tokens, turns)))
        turn = self.builder.reply_turn(earlier.context, earlier.reading, bool(earlier.answer.tool_calls))
        place = len(earlier.asked.turns)
        if turn.tool_calls:  # with the ids to which the results refer
            turn = turn._replace(extra={"tool_calls": turns[place].tool_calls})
        tokens = earlier.opening + earlier.reply.tokens
        return self.builder.following(earlier.context, tokens, turn, turns[place + 1 :])

    def _continued_by(self, asked: Conversation) -> Exchange | None:
        """The exchange that makes up most of the request. Of equal ones, the best is the one whose ids are used."""
        gists, settings = list(map(_gist, asked.turns)), (asked.tools, asked.template_kwargs)
        found = [
            exchange
            for exchange in self._known
            if len(exchange.gists) < len(gists)
            and exchange.gists == gists[: len(exchange.gists)]
            and (exchange.asked.tools, exchange.asked.template_kwargs) == settings
            and _keeps_reasoning(asked.turns, (*exchange.asked.turns, exchange.answer))
        ]

        def fit(exchange: Exchange) -> tuple[int, bool, int]:
            place = len(exchange.asked.turns)
            return place, asked.turns[place].tool_calls == exchange.answer.tool_calls, exchange.number

        return max(found, key=fit, default=None)

    def _without_special_tokens(self, turn: Turn) -> Turn:
        """A client cannot write a special token, even in the assistant's name."""
        return self.builder.special_quoting.of_turn(turn) if turn.role == "assistant" else turn


def _gist(turn: Turn) -> Hashable:
    """What must stay the same in a message. Frameworks trim replies, and rewrite the JSON and ids of calls."""
    if turn.role != "assistant":
        return turn.role, turn.content, turn.images, turn.extra.get("name")
    functions = [call["function"] for call in turn.tool_calls]
    return turn.role, turn.content.strip(), json.dumps(functions, sort_keys=True)


def _keeps_reasoning(sent: Sequence[Turn], known: Sequence[Turn]) -> bool:
    """Most clients leave the reasoning out, which changes nothing. Other reasoning makes another conversation."""
    return all(new.reasoning.strip() in ("", old.reasoning.strip()) for new, old in zip(sent, known, strict=False))


def _with_tool_names(turns: Sequence[Turn]) -> Iterator[Turn]:
    """A result comes with its call's id alone, but some templates write the tool's name."""
    names: dict[str, str] = {}
    for turn in turns:
        names |= {call["id"]: call["function"]["name"] for call in turn.tool_calls if "id" in call}
        name = names.get(turn.extra.get("tool_call_id", ""))
        yield turn._replace(extra={"name": name, **turn.extra}) if name else turn
