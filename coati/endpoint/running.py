"""The agents of one batch while they run: it starts them, passes their calls to the decoder, and records them.

Calls are gathered until every agent has made one or has ended, and then join the batch together. That saves prefills,
and no clock decides the batch. Once an agent has used up the others' patience, each call joins as soon as it comes.
"""

import logging
import math
import secrets
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from coati.agents.environments import Broken
from coati.agents.interaction import Limits
from coati.distributed.signals import arrived_signal
from coati.endpoint.calls import Call, Choice, Refusal
from coati.endpoint.dispatcher import Dispatcher
from coati.endpoint.history import Exchange
from coati.endpoint.player import AgentPlayer, row_of
from coati.endpoint.programs import Running
from coati.endpoint.recording import record
from coati.endpoint.session import Job, Session
from coati.errors import Interrupted
from coati.rewards.waiting import GRACE_SECONDS
from coati.rollout import Reply
from coati.rollout.base import Decoder
from coati.seeding import derive
from coati.trajectory import Trajectory

if TYPE_CHECKING:
    from coati.endpoint.server import Endpoint

log = logging.getLogger(__name__)

POLL_SECONDS = 0.02


class RecordedSession(Session):
    """The calls of one trajectory."""

    def __init__(self, player: AgentPlayer, limits: Limits, seed: int, trajectory: Trajectory) -> None:
        super().__init__(player.builder, limits, seed, trajectory.index)
        self.exchanges: list[Exchange] = []

    def deliver(self, call: Call, exchange: Exchange) -> Choice:
        self.exchanges.append(exchange)
        return super().deliver(call, exchange)


@dataclass(eq=False)
class Agent:
    player: AgentPlayer
    trajectory: Trajectory
    key: str
    running: Running
    deadline: float


class RunningAgents:
    """The `Guests` of one `Rollout.interact`."""

    def __init__(self, endpoint: "Endpoint", seed: int, group_size: int) -> None:
        self.endpoint, self.seed, self.group_size = endpoint, seed, group_size
        self._queued: list[tuple[AgentPlayer, Trajectory, Limits]] = []
        self._agents: dict[RecordedSession, Agent] = {}  # those that have not ended
        self._ended: list[RecordedSession] = []  # those that may still have rows in the decoder
        self._waiting: list[Job] = []
        self._gathers, self._gathered_at = True, -math.inf
        self._stop_at = math.inf

    def add(self, player: AgentPlayer, trajectory: Trajectory, limits: Limits) -> None:
        trajectory.is_multi_turn = trajectory.is_by_agent = True
        self._queued.append((player, trajectory, limits))

    @contextmanager
    def visiting(self, decoder: Decoder) -> Iterator[None]:
        """Start the agents. However the block ends, none of them is left running."""
        self.decoder, self.dispatcher = decoder, Dispatcher(decoder)
        try:
            for player, trajectory, limits in self._queued:
                self._start(player, trajectory, limits)
            yield
        finally:
            for agent in self._agents.values():
                self._stop(agent)
            for session in self._agents:
                self.dispatcher.refuse(session)
            for job in self._waiting + self.endpoint.arrivals():
                job.send(Refusal.of_key())

    def admit(self) -> bool:
        """Let calls join the batch if that is due. Return whether any agent is still at work."""
        self._listen(0)
        if self._gathers and not self._is_due():
            return True
        if self._gathers:
            self._gather()
        elif not (self._waiting or self.decoder.is_busy):
            self._listen(POLL_SECONDS)
        for session in sorted(self._ended, key=lambda session: session.seed):
            self.dispatcher.close(session)
        self.dispatcher.drop_cancelled()
        waiting, self._waiting, self._ended = self._waiting, [], []
        for job in sorted(waiting, key=lambda job: job.session.seed):
            if job.session not in self._agents:
                job.send(Refusal.of_key())
            elif not job.is_cancelled:
                self.dispatcher.start(job)
        return bool(self._agents)

    def receive(self, row: int, reply: Reply) -> None:
        self.dispatcher.receive(row, reply)

    def _start(self, player: AgentPlayer, trajectory: Trajectory, limits: Limits) -> None:
        session, key = RecordedSession(player, limits, self.seed, trajectory), f"coati-{secrets.token_hex(16)}"
        self.endpoint.open(key, session)
        row, timeout = row_of(trajectory.source.prompt), player.config.agent_timeout
        seed = derive(self.seed, "reset", trajectory.index // self.group_size)
        try:
            running = player.program.start(self.endpoint.base_url, key, row, seed)
        except Broken as error:
            trajectory.fault = str(error)
            self.endpoint.revoke(key)
            return
        self._agents[session] = Agent(player, trajectory, key, running, time.monotonic() + timeout)
        running.result.add_done_callback(lambda _: self.endpoint.revoke(key))

    def _is_due(self) -> bool:
        """Gathering stalls the batch. So as with tools it is done late, and only if most agents are outside."""
        decoder, outside = self.decoder, len(self._agents) + len(self._ended) - len(self._decoding())
        if not decoder.unfinished or self._gathered_at < 0:
            return True
        return decoder.steps - self._gathered_at >= decoder.patience and outside > decoder.batch_size

    def _gather(self) -> None:
        """Wait until each agent has a call under way or has ended, or else give up gathering for good."""
        self._gathered_at = self.decoder.steps
        patience = min((agent.player.patience for agent in self._agents.values()), default=0)
        end = time.monotonic() + patience
        while self._gathers and self._agents.keys() - self._decoding() - {job.session for job in self._waiting}:
            has_work = bool(self._waiting or self.decoder.unfinished)
            self._listen(POLL_SECONDS if has_work or not self.decoder.is_busy else 0)
            if not (has_work or self._waiting):  # nothing waits here, and other ranks may need this one's steps
                return
            if time.monotonic() >= end:
                self._gathers = False
                if patience > 1:
                    log.info("Calls waited %g s for a slower agent, and now go on. See --agent_patience.", patience)

    def _decoding(self) -> set[Session]:
        return {question.job.session for question in self.dispatcher.running.values()}

    def _listen(self, seconds: float) -> None:
        """Take in new calls, and note which agents have ended."""
        for job in self.endpoint.arrivals(seconds):
            self._gathers &= job.session not in self._decoding()  # calls that are made side by side have no order
            self._waiting.append(job)
        now = time.monotonic()
        for session, agent in list(self._agents.items()):
            if (is_late := now > agent.deadline) or agent.running.result.done():
                self._finish(session, is_late and not agent.running.result.done())
        if number := arrived_signal():
            self._stop_at = min(self._stop_at, now + GRACE_SECONDS)
        if now > self._stop_at or self.endpoint.is_closed:
            raise Interrupted(number or signal.SIGTERM)

    def _finish(self, session: RecordedSession, is_late: bool) -> None:
        agent = self._agents.pop(session)
        trajectory = agent.trajectory
        self._stop(agent)
        self._ended.append(session)
        if session.exchanges:
            record(trajectory, session.exchanges, session.limits)
        if session.refused_by:
            trajectory.ended, trajectory.cut_off = False, session.refused_by
        try:
            reward = _reward_of(agent, session, is_late)
        except Broken as error:
            trajectory.fault = str(error).replace(agent.key, "KEY")
            return
        if reward is not None:
            trajectory.turn_rewards = [0.0] * (len(trajectory.turn_lengths) - 1) + [reward]

    def _stop(self, agent: Agent) -> None:
        self.endpoint.revoke(agent.key)
        agent.running.stop()


def _reward_of(agent: Agent, session: RecordedSession, is_late: bool) -> float | None:
    """What an agent that has ended gives. It raises `Broken` if the sample is to be dropped."""
    result = agent.running.result
    if is_late:
        raise Broken(f"the agent did not end within --agent_timeout {agent.player.config.agent_timeout:g}")
    if result.cancelled():
        raise Broken("the agent was cancelled")
    if error := result.exception():
        if session.refused_by and session.exchanges:  # if it were dropped, nothing would teach it to end in time
            agent.trajectory.failed_at_limit = True
            return 0.0
        raise Broken(str(error) or repr(error))
    if not session.exchanges:
        raise Broken("the agent got no reply from the model. It must call the base_url that it is given")
    if result.result() is None and agent.player.must_give_reward:
        raise Broken("the agent gave no reward, and there is no other. Make it give a number, or add --reward_fn")
    return result.result()
