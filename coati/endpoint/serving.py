"""Answer an endpoint's clients with a finished model, until the endpoint is closed."""

import logging
from collections import deque
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from coati.endpoint.calls import Call, Refusal
from coati.endpoint.dispatcher import Dispatcher
from coati.endpoint.session import Job, Session
from coati.errors import brief
from coati.rollout import Rollout, Sampling
from coati.rollout.base import Decoder
from coati.seeding import derive

if TYPE_CHECKING:
    from coati.endpoint.server import Endpoint

log = logging.getLogger(__name__)

POLL_SECONDS = 0.2


class SharedSession(Session):
    """The calls of all clients. It recognises their latest exchanges, so that they get the contexts of training."""

    most_exchanges, most_idle_rows = 1024, 64

    def seed_for(self, call: Call, number: int) -> int:
        """A call's own seed gives the same choices every time."""
        if call.seed is None:
            return super().seed_for(call, number)
        return derive(call.seed, number - self.asked_for + call.choices)


class Service:
    """A batch has one temperature, top-k and top-p. A call that asks for others waits for the batch to end."""

    def __init__(self, endpoint: "Endpoint", rollout: Rollout, sampling: Sampling) -> None:
        self.endpoint, self.rollout, self.sampling = endpoint, rollout, sampling
        self._waiting: deque[Job] = deque()

    def run(self) -> None:
        while not self.endpoint.is_closed:
            self._waiting += self.endpoint.arrivals(0 if self._waiting else POLL_SECONDS)
            if self._waiting:
                self._serve(self._sampling_for(self._waiting[0]))

    def _serve(self, sampling: Sampling) -> None:
        """Answer the calls that want this sampling, until there is one that wants another."""
        jobs = [job for job in self._waiting if self._sampling_for(job) == sampling]
        self._waiting = deque(job for job in self._waiting if self._sampling_for(job) != sampling)
        try:
            self.rollout.decode(sampling, partial(self._loop, sampling, jobs))
        except Exception as error:  # out of memory, say: the next calls may be fine
            log.warning("Decoding failed: %s (%s).", type(error).__name__, brief(error))
            for job in jobs:
                job.send(Refusal(f"Decoding failed: {type(error).__name__} ({brief(error)}).", status=500))

    def _loop(self, sampling: Sampling, jobs: list[Job], decoder: Decoder) -> None:
        """`jobs` are the calls to start with. The list is kept up to date with those that are being answered."""
        dispatcher = Dispatcher(decoder)
        for job in jobs:
            dispatcher.start(job)
        while not self.endpoint.is_closed and (dispatcher.running or not self._waiting):
            self._waiting += self.endpoint.arrivals(0 if dispatcher.running else POLL_SECONDS)
            jobs[:] = [job for job in jobs if not job.is_cancelled]
            while self._waiting and self._sampling_for(self._waiting[0]) == sampling:
                jobs.append(self._waiting.popleft())
                dispatcher.start(jobs[-1])
            dispatcher.drop_cancelled()
            for row, reply in decoder.step().items():
                dispatcher.receive(row, reply)

    def _sampling_for(self, job: Job) -> Sampling:
        drawing: dict = dict(job.call.drawing)
        if drawing.get("top_p") == 0 or drawing.get("temperature", 1) < 1e-4:  # both mean the likeliest token
            drawing = {"temperature": 0.0}
        return replace(self.sampling, **drawing)
