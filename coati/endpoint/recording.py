"""An agent's exchanges with the policy -> a trajectory."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from coati.agents.interaction import Limits
from coati.batch import Row
from coati.data import Conversation, EncodedPrompt, Turn
from coati.endpoint.history import Exchange
from coati.trajectory import ToolCall, Trajectory


def record(trajectory: Trajectory, exchanges: Sequence[Exchange], limits: Limits) -> None:
    """Fill in the trajectory. Its last row ends with the last reply, and its messages are that reply's dialogue."""
    threads = _threads(exchanges)
    turns = [exchange for thread in threads for exchange in thread]
    trajectory.rows = [_row(thread) for thread in threads]
    trajectory.turn_numbers = [exchange.number for exchange in turns]
    trajectory.turn_lengths = [len(exchange.reply.tokens) for exchange in turns]
    trajectory.log_probs = torch.tensor([value for exchange in turns for value in exchange.reply.log_probs])
    trajectory.entropies = torch.tensor([value for exchange in turns for value in exchange.reply.entropies])
    trajectory.calls = [call for exchange in turns for call in _calls(exchange)]
    for exchange in (exchange for exchange in turns if not exchange.reply.ended):
        is_full = len(exchange.prompt) + len(exchange.reply.tokens) >= limits.max_seq_len
        trajectory.ended, trajectory.cut_off = False, "max_seq_len" if is_full else "max_new_tokens"

    last = turns[-1]
    opening = _opening(last, exchanges)
    trajectory.text, trajectory.answer = last.reading.text, last.answer.content
    trajectory.messages = [turn.message for turn in _dialogue(last)[len(opening.asked.turns) :]]
    trajectory.side_dialogues = [
        [turn.message for turn in _dialogue(thread[-1])]
        for thread in threads[:-1]
        if not any(later.follows(thread[-1]) for later in exchanges)
    ]
    prompt = trajectory.source.prompt
    if all(turn.is_empty for turn in prompt.conversation.turns):  # the agent has set the task itself
        first: Conversation = min(exchanges, key=lambda exchange: exchange.number).asked
        prompt = replace(prompt, conversation=first, original=first.messages)
    trajectory.source = EncodedPrompt(prompt, opening.asked, opening.prompt)


def _threads(exchanges: Sequence[Exchange]) -> list[list[Exchange]]:
    """Sort the exchanges into rows, ordered by their last ones. Each extends a row that its prompt starts with."""
    threads: list[list[Exchange]] = []
    for exchange in sorted(exchanges, key=lambda exchange: exchange.number):
        prompt = exchange.prompt
        fitting = [thread for thread in threads if prompt[: len(tokens := thread[-1].tokens)] == tokens]
        thread = max(fitting, key=lambda thread: len(thread[-1].tokens), default=[])
        threads = [other for other in threads if other is not thread] + [[*thread, exchange]]
    return threads


def _row(thread: Sequence[Exchange]) -> Row:
    trained = [place for exchange in thread for place in range(len(exchange.prompt), len(exchange.tokens))]
    return Row(thread[-1].tokens, trained)


def _opening(last: Exchange, exchanges: Sequence[Exchange]) -> Exchange:
    """The first exchange of the dialogue that `last` ends."""
    earlier = [exchange for exchange in exchanges if last.follows(exchange)]
    return min(earlier, key=lambda exchange: len(exchange.asked.turns), default=last)


def _dialogue(exchange: Exchange) -> list[Turn]:
    return [*exchange.asked.turns, exchange.answer]


def _calls(exchange: Exchange) -> list[ToolCall]:
    """The agent runs the tools itself, so only a malformed call is known to have failed."""
    calls = [ToolCall(call["function"]["name"], "") for call in exchange.answer.tool_calls]
    malformed = ToolCall("unknown", exchange.answer.content[:200], error="malformed")
    return calls + [malformed] * exchange.reading.has_malformed_call
