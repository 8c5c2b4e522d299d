"""All calls that come with one API key: those of one trajectory, or of a server's clients."""

from collections.abc import Callable
from dataclasses import dataclass, field

from jinja2 import TemplateError

from coati.agents.context import Context, ContextBuilder
from coati.agents.interaction import MOST_CHARACTERS, Limits
from coati.data import Turn
from coati.data.replies import Reading
from coati.endpoint.calls import Call, Choice, Event, FinishReason, Refusal
from coati.endpoint.history import Exchange, History
from coati.endpoint.streaming import before_stop
from coati.endpoint.tool_choice import call_opening
from coati.errors import UserError, brief
from coati.rollout import Reply, Request
from coati.rollout.requests import StopStrings
from coati.seeding import derive
from coati.trajectory import CutOff


@dataclass(eq=False)
class Job:
    """A call on its way through the decoder. `send` hands an event to the client, from any thread."""

    session: "Session"
    call: Call
    send: Callable[[Event], None]
    is_cancelled: bool = False  # the client has hung up
    exchanges: dict[int, Exchange] = field(default_factory=dict)  # the choices that are finished


@dataclass(frozen=True)
class Question:
    """One choice of a call, as the decoder is to answer it."""

    job: Job
    choice: int
    number: int  # among the session's replies
    context: Context
    opening: list[int]
    request: Request


class Session:
    """It turns calls into requests for the decoder, and replies into messages. Only the decoder's thread uses it."""

    most_exchanges: int | None = None  # that it recognises
    most_idle_rows = 4  # whose cache is kept for its next calls

    def __init__(self, builder: ContextBuilder, limits: Limits, *seed: int) -> None:
        self.builder, self.limits, self.seed = builder, limits, seed
        self.history = History(builder, self.most_exchanges)
        self.asked_for = 0  # replies
        self.refused_by: CutOff | None = None  # the limit that has kept the latest call from being answered

    def questions(self, job: Job) -> list[Question]:
        """A question for each of the call's choices. It raises a `Refusal` if the call cannot be answered."""
        call, limits = job.call, self.limits
        if limits.max_turns and self.asked_for + call.choices > limits.max_turns:
            self.refused_by = "max_turns"
            raise Refusal(f"The trajectory has had its {limits.max_turns} turns.", code="max_turns_exceeded")
        context, opening = self._prompt_of(call)
        prompt = context.tokens + opening
        if len(prompt) >= limits.max_seq_len:
            raise self._too_long(f"{len(prompt)} tokens")
        room = min(limits.max_new_tokens, limits.max_seq_len - len(prompt), call.max_tokens or limits.max_new_tokens)
        stop = StopStrings(call.stop, self.builder.codec.tokenizer) if call.stop else None
        numbers = range(self.asked_for, self.asked_for + call.choices)
        self.asked_for, self.refused_by = numbers.stop, None
        return [
            Question(job, choice, number, context, opening, Request(prompt, self.seed_for(call, number), room, stop))
            for choice, number in enumerate(numbers)
        ]

    def seed_for(self, call: Call, number: int) -> int:
        """The same seeds as for the turns of a trajectory with tools."""
        return derive(*self.seed, number) if number else derive(*self.seed)

    def read(self, question: Question, tokens: list[int]) -> Reading:
        call = question.job.call
        tools = call.conversation.tools if call.reads_calls else ()
        return self.builder.codec.reader.read(question.context.tokens, question.opening + tokens, tools)

    def exchange(self, question: Question, reply: Reply) -> Exchange:
        call, reading = question.job.call, self.read(question, reply.tokens)
        kept = reading.tool_calls[: None if call.parallel_tool_calls else 1] if call.reads_calls else []
        ids = (derive(*self.seed, question.number, "call", place) for place in range(len(kept)))
        # Mistral's templates ask for ids of nine letters or digits.
        calls = [{"id": f"{id % 16**9:09x}", **call} for id, call in zip(ids, kept, strict=True)]
        content, reasoning = before_stop(reading.content, call.stop), before_stop(reading.reasoning, call.stop)
        answer = Turn("assistant", content, reasoning=reasoning, extra={"tool_calls": calls} if calls else {})
        return Exchange(question.number, call.conversation, question.context, question.opening, reply, reading, answer)

    def deliver(self, call: Call, exchange: Exchange) -> Choice:
        """Note that the client gets this reply."""
        self.history.add(exchange)
        reply, tokenizer = exchange.reply, self.builder.codec.tokenizer
        reason: FinishReason = "length" if not reply.ended else "tool_calls" if exchange.answer.tool_calls else "stop"
        texts = tokenizer.batch_decode([[token] for token in reply.tokens]) if call.with_log_probs else None
        return Choice(exchange.answer, reason, reply, texts)

    def _prompt_of(self, call: Call) -> tuple[Context, list[int]]:
        asked = call.conversation
        if (characters := asked.characters + len(str(asked.tools))) > MOST_CHARACTERS * self.limits.max_seq_len:
            raise self._too_long(f"{characters} characters")
        try:
            if asked.tools and call.reads_calls:
                self.builder.codec.reader.require_readable_calls()
            if "reasoning_effort" in asked.template_kwargs and not self.builder.template.reads("reasoning_effort"):
                raise Refusal("This model's chat template has no reasoning_effort. Leave it out.", "reasoning_effort")
            context = self.history.context_for(asked)
            if not context.tokens:
                raise Refusal("The chat template writes nothing for these messages.", "messages")
            return context, call_opening(self.builder, context, call.forced_tools) if call.forced_tools else []
        except TemplateError as error:
            raise Refusal(f"The model's chat template refuses these messages: {brief(error)}.", "messages") from None
        except UserError as error:
            raise Refusal(str(error), "messages") from None

    def _too_long(self, size: str) -> Refusal:
        self.refused_by = "max_seq_len"
        # Frameworks know this error by its first words as well as by its code.
        limit = f"This model's maximum context length is {self.limits.max_seq_len} tokens, with the reply"
        return Refusal(f"{limit}. The messages have {size}. Shorten them.", "messages", "context_length_exceeded")
