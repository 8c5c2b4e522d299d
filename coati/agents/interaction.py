"""The agent loop: the policy writes a turn, tools or an environment answer it, and the policy goes on."""

import logging
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import cache, partial

import torch
from jinja2 import TemplateError

from coati.agents.context import Context, ContextBuilder
from coati.agents.environments import Broken, Environment
from coati.agents.tools import Toolbox, failed, too_long
from coati.batch import Row
from coati.data import Conversation, EncodedPrompt, Turn
from coati.data.replies import Reading
from coati.distributed.workers import Pending
from coati.errors import UserError, brief
from coati.images import Image
from coati.rewards.waiting import finished, in_thread
from coati.rollout import Reply, Request
from coati.seeding import derive
from coati.trajectory import CutOff, ToolCall, Trajectory

log = logging.getLogger(__name__)

MOST_CHARACTERS = 32  # a token of the context; a text with more is taken not to fit, without being tokenized
MALFORMED = "The tool call is malformed."


@dataclass(frozen=True)
class Limits:
    """The limits at which a trajectory is cut off."""

    max_new_tokens: int  # in a turn
    max_seq_len: int  # in a turn's context and reply together
    max_turns: int | None


class Interaction:
    """It fills in one trajectory. `begin` gives the first request, and `respond` takes each reply and finds the next.

    Tools and environments run on other threads. All that is recorded happens on the caller's, in a fixed order.
    """

    def __init__(
        self,
        trajectory: Trajectory,
        seed: int,
        builder: ContextBuilder,
        limits: Limits,
        toolbox: Toolbox,
        game: Environment | None,
    ) -> None:
        """`game` is an environment that has a `step` method. `seed` is shared by all trajectories of the episode."""
        self.trajectory, self.seed, self.builder, self.limits = trajectory, seed, builder, limits
        self.toolbox, self.game = toolbox, game

    def begin(self, observation: Turn | str) -> Request:
        """Make the first request. As in TRL, an environment's first observation is added to the last question."""
        source = self.trajectory.source
        if not self.trajectory.is_multi_turn:  # a single reply needs no chat template, and has its prompt's tokens
            self.context = Context(source.seen, "", source.tokens)
            return self._request()
        observation = Turn("user", observation) if isinstance(observation, str) else observation
        if observation.characters > MOST_CHARACTERS * self.limits.max_seq_len:
            raise Broken(f"reset gave {observation.characters} characters, which leaves no room in --max_seq_len")
        if refusal := self._refusal(observation.images):
            raise Broken(refusal)
        quoted = observation._replace(content=self.builder.codec.quoting(observation.content))
        conversation = _observed(source.seen, quoted)
        conversation = replace(conversation, tools=self.toolbox.schemas or conversation.tools)
        try:
            self.context = self.builder.first(conversation)
        except TemplateError as error:
            raise UserError(f"The chat template refuses a prompt with its tools: {brief(error)}.") from None
        if (length := len(self.context.tokens)) >= self.limits.max_seq_len:
            raise Broken(f"the first turn's prompt has {length} tokens, which leaves no room in --max_seq_len")
        self.trajectory.source = _with_observation(source, observation, self.context.tokens)
        return self._request()

    def respond(self, reply: Reply) -> Pending[Request | None] | None:
        """Record a turn. If tools or the game must answer it, start them, and return a wait for the next request."""
        trajectory, tools = self.trajectory, self.toolbox.schemas
        reading = self.builder.codec.reader.read(self.context.tokens, reply.tokens, tools)
        if trajectory.is_multi_turn:
            turn = self.builder.reply_turn(self.context, reading, bool(tools))
        else:
            turn = Turn.of(reading.unsplit_message)
        malformed = reading.has_malformed_call and bool(tools)
        self._record(reply, reading, turn)
        is_last = len(trajectory.turn_lengths) == self.limits.max_turns
        if (turn.tool_calls or malformed) and reply.ended:
            if is_last:
                self._cut_off("max_turns")
                return None
            results = in_thread(partial(self.toolbox.run, turn.tool_calls))
            return partial(self._after_tools, reply, turn, results, malformed)
        if self.game:
            return partial(self._after_step, reply, turn, in_thread(partial(self.game.step, reading.content)), is_last)
        return None

    def _after_tools(
        self, reply: Reply, turn: Turn, running: Future[list[ToolCall]], malformed: bool
    ) -> Request | None:
        results = list(map(self._readable, finished(running)))
        results += [failed("unknown", "malformed", MALFORMED)] * malformed
        answers = partial(self.builder.result_turns, turn, results)
        # While the context is too long, results are replaced by an error that says so, the longest first.
        for index in sorted(range(len(results)), key=lambda i: (-len(results[i].images), -len(results[i].text))):
            if (outcome := self._following(reply, turn, answers())) != "max_seq_len":
                break
            result = results[index]
            if result.images or (not result.error and len(too_long(result).text) < len(result.text)):
                results[index] = too_long(result)
        else:
            outcome = self._following(reply, turn, answers())
        self.trajectory.calls += results
        return self._go_on(outcome, answers())

    def _after_step(
        self, reply: Reply, turn: Turn, running: Future[tuple[Turn, float, bool]], is_last: bool
    ) -> Request | None:
        try:
            observation, self.trajectory.turn_rewards[-1], done = finished(running)
        except Broken as error:
            self.trajectory.fault = str(error)
            return None
        if done:
            return None
        if refusal := self._refusal(observation.images):
            self.trajectory.fault = refusal
            return None
        return self._go_on("max_turns" if is_last else self._following(reply, turn, [observation]), [observation])

    def _readable(self, result: ToolCall) -> ToolCall:
        """The result, or an error if the policy cannot read its images."""
        if refusal := self._refusal(result.images):
            _warn_once(f"{refusal}. The policy is told that the call has failed.")
            return failed(result.name, "exception", "The result has an image that cannot be shown.", result.seconds)
        return result

    def _refusal(self, images: Sequence[Image]) -> str | None:
        """Why the policy cannot read these images, if it cannot."""
        try:
            self.builder.codec.placeholders.require(images)
        except UserError as error:
            return brief(error)
        return None

    def _following(self, reply: Reply, turn: Turn, answers: list[Turn]) -> Context | CutOff:
        """Build the next turn's context, or return the reason why there can be none."""
        if sum(answer.characters for answer in answers) > MOST_CHARACTERS * self.limits.max_seq_len:
            return "max_seq_len"
        try:
            context = self.builder.following(self.context, reply.tokens, turn, answers)
        except TemplateError as error:  # some refuse two calls in one turn
            _warn_once(f"The chat template refuses a turn, which ends its sample: {brief(error)}.")
            return "template"
        return context if len(context.tokens) < self.limits.max_seq_len else "max_seq_len"

    def _go_on(self, outcome: Context | CutOff, answers: list[Turn]) -> Request | None:
        if not isinstance(outcome, Context):
            self._cut_off(outcome)
            return None
        self.context = outcome
        self.trajectory.messages += [answer.message for answer in answers]
        return self._request()

    def _request(self) -> Request:
        """Make the request for the present context. A first turn has the seed that a single reply would have."""
        tokens, turns, index = self.context.tokens, len(self.trajectory.turn_lengths), self.trajectory.index
        seed = derive(self.seed, index, turns) if turns else derive(self.seed, index)
        return Request(tokens, seed, min(self.limits.max_new_tokens, self.limits.max_seq_len - len(tokens)))

    def _record(self, reply: Reply, reading: Reading, turn: Turn) -> None:
        trajectory, prompt, rows = self.trajectory, self.context.tokens, self.trajectory.rows
        row = Row.reply(prompt, reply.tokens)
        # The turn extends the last row, unless the template has rewritten history.
        earlier = rows.pop().trained if rows and prompt[: len(rows[-1].tokens)] == rows[-1].tokens else ()
        rows.append(Row(row.tokens, [*earlier, *row.trained]))
        trajectory.text, trajectory.answer = reading.text, reading.content
        trajectory.messages.append(turn.message)
        trajectory.turn_lengths.append(len(reply.tokens))
        trajectory.turn_rewards += [0.0] if self.game else []
        trajectory.log_probs = torch.cat([trajectory.log_probs, torch.tensor(reply.log_probs)])
        trajectory.entropies = torch.cat([trajectory.entropies, torch.tensor(reply.entropies)])
        if not reply.ended:
            self._cut_off("max_new_tokens" if len(reply.tokens) == self.limits.max_new_tokens else "max_seq_len")

    def _cut_off(self, reason: CutOff) -> None:
        self.trajectory.ended, self.trajectory.cut_off = False, reason


@cache
def _warn_once(message: str) -> None:
    log.warning("%s", message)


def _observed(conversation: Conversation, observation: Turn) -> Conversation:
    """Append the observation to the last question."""
    turns = list(conversation.turns)
    last = -2 if conversation.is_prefilled and len(turns) > 1 else -1
    content, images = turns[last].content + observation.content, turns[last].images + observation.images
    turns[last] = turns[last]._replace(content=content, images=images)
    return conversation.with_turns(*turns)


def _with_observation(source: EncodedPrompt, observation: Turn, tokens: list[int]) -> EncodedPrompt:
    """Add the observation to the prompt that rewards and logs get."""
    prompt = source.prompt
    if observation.content:
        conversation = _observed(prompt.conversation, observation)
        original = prompt.original + observation.text if isinstance(prompt.original, str) else conversation.messages
        prompt = replace(prompt, conversation=conversation, original=original)
    return EncodedPrompt(prompt, _observed(source.seen, observation), tokens)
