"""Give the calls of many sessions rows in one decoder, and send their replies back."""

from collections import defaultdict
from functools import partial
from itertools import count

from coati.data.conversation import common_start
from coati.endpoint.calls import Completion, Delta, Refusal
from coati.endpoint.session import Job, Question, Session
from coati.endpoint.streaming import Stream
from coati.rollout import Reply
from coati.rollout.base import Decoder


class Dispatcher:
    """Its rows have negative numbers, so that the decoder's other users can count theirs from 0."""

    def __init__(self, decoder: Decoder) -> None:
        self.decoder = decoder
        self.running: dict[int, Question] = {}  # by row
        self._streams: dict[int, Stream] = {}
        self._idle = defaultdict[Session, dict[int, list[int]]](dict)  # paused rows with their tokens, oldest first
        self._numbers = count(-1, -1)

    def start(self, job: Job) -> None:
        try:
            questions = job.session.questions(job)
        except Refusal as refusal:
            job.send(refusal)
            return
        for question in questions:
            row, watch = self._row_for(job.session, question.request.prompt), None
            if job.call.streams:
                self._streams[row], watch = Stream(job.call, question.choice), partial(self._stream, row)
                job.send(Delta(question.choice))
            self.running[row] = question
            self.decoder.add(row, question.request, watch)

    def receive(self, row: int, reply: Reply) -> None:
        """Take a row's reply. A call is answered, and so counts, once all its choices are there."""
        question = self.running.pop(row)
        job, session = question.job, question.job.session
        exchange = job.exchanges[question.choice] = session.exchange(question, reply)
        if stream := self._streams.pop(row, None):
            job.send(stream.finish(exchange.answer.content, exchange.answer.reasoning))
        if len(job.exchanges) == job.call.choices and not job.is_cancelled:
            choices = [session.deliver(job.call, job.exchanges[choice]) for choice in range(job.call.choices)]
            job.send(Completion(choices, len(exchange.prompt)))
        idle = self._idle[session]
        idle[row] = exchange.tokens
        if len(idle) > session.most_idle_rows:
            del idle[oldest := next(iter(idle))]
            self.decoder.drop(oldest)

    def drop_cancelled(self) -> None:
        for row in [row for row, question in self.running.items() if question.job.is_cancelled]:
            del self.running[row]
            self._streams.pop(row, None)
            self.decoder.drop(row)

    def refuse(self, session: Session) -> None:
        """Refuse the unanswered calls of a session that has ended."""
        for job in {question.job for question in self.running.values() if question.job.session is session}:
            job.is_cancelled = True
            job.send(Refusal.of_key())

    def close(self, session: Session) -> None:
        """Refuse the session's unanswered calls, and free its cache."""
        self.refuse(session)
        self.drop_cancelled()
        for row in self._idle.pop(session, {}):
            self.decoder.drop(row)

    def _row_for(self, session: Session, prompt: list[int]) -> int:
        """The paused row whose cache serves the prompt best, if half of that cache does. Otherwise a new row."""
        idle = self._idle[session]
        useful = [row for row, tokens in idle.items() if prompt[: len(tokens) // 2] == tokens[: len(tokens) // 2]]
        if not useful:
            return next(self._numbers)
        del idle[best := max(useful, key=lambda row: common_start(prompt, idle[row]))]
        return best

    def _stream(self, row: int, tokens: list[int]) -> None:
        if len(tokens) % (1 + len(tokens) // 64):  # each look reads the whole reply, so long ones get fewer
            return
        question = self.running[row]
        delta = self._streams[row].update(question.job.session.read(question, tokens))
        if delta.content or delta.reasoning:
            question.job.send(delta)
