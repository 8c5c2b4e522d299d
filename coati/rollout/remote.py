"""Rollouts that decode in other processes, which are sent the actor's weights after every update."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor

from coati.distributed.shared_memory import SharedMemory
from coati.distributed.workers import Pending, Worker, WorkerState, results
from coati.distributed.world import World
from coati.errors import CoatiError, TrainingError
from coati.rollout.base import Decoder, Rollout
from coati.rollout.native import NativeRollout
from coati.rollout.requests import Reply, Request, Sampling
from coati.strategies import StrategyOptions, TrainingEngine, create_strategy
from coati.strategies.spec import ModelSpec
from coati.strategies.state import gathered_weights

BUCKET_BYTES = 2**28


@dataclass
class RoundDecoder(Decoder):
    """A decoder for engines that take closed batches. Each step is a round, which completes every unfinished row.

    Requests that are added later go into the next round. The ranks make their rounds together.
    """

    complete: Callable[[list[Request]], list[Reply]]

    def _step(self) -> dict[int, Reply]:
        self.vote()
        if not self._must_keep_pace or not self.is_busy:
            return {}
        rows = self.unfinished if self._is_working else []
        self._must_keep_pace = False  # if the round fails, it fails on every rank, and none is left waiting
        replies = self.complete([row.request for row in rows])
        self._must_keep_pace = self.world.size > 1
        for row, reply in zip(rows, replies, strict=True):
            if row.watch:
                row.watch(reply.tokens)
        return {row.number: reply for row, reply in zip(rows, replies, strict=True)}

    def _idle_step(self) -> None:
        self._step()


class RoundRollout(Rollout):
    """A rollout that can only `complete` closed batches, and therefore decodes in rounds."""

    @abstractmethod
    def complete(self, requests: Sequence[Request], sampling: Sampling) -> list[Reply]: ...

    def decode(self, sampling: Sampling, loop: Callable[[Decoder], None]) -> None:
        with self.world.sync_errors():
            RoundDecoder(self.world, partial(self.complete, sampling=sampling)).run(loop)


class Generator(ABC):
    """A worker's copy of the policy."""

    @abstractmethod
    def complete(self, requests: Sequence[Request], sampling: Sampling) -> list[Reply]:
        """Return one reply for each request."""

    @abstractmethod
    def receive(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """Copy some of the actor's trained weights. The given tensors are overwritten once this has returned."""

    def commit(self) -> None:  # noqa: B027
        """Start to use the new weights, all of which have now been received."""


class NativeGenerator(NativeRollout, Generator):
    """A generator that decodes with coati's own decoder."""

    def __init__(self, model: ModelSpec, options: StrategyOptions) -> None:
        super().__init__(create_strategy("naive", World.alone(), options).prepare(model))

    def receive(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        for name, weight in weights:
            self.engine.module.get_parameter(name).data.copy_(weight)


class RemoteRollout(RoundRollout):
    """A rollout over workers. Each rank brings its own workers, or none, and together they serve all ranks."""

    has_exact_log_probs = False

    def __init__(self, actor: TrainingEngine, workers: Sequence[Worker], make: Callable[[], Generator]) -> None:
        self.actor, self.world, self.workers = actor, actor.world, workers
        self.worker_counts = self.world.gather(len(workers))
        self.memory = SharedMemory()
        self.version: int | None = None  # the actor's optimizer step when its weights were last sent
        self._free_the_gpu()
        self._on_every_worker(_start, make)

    def complete(self, requests: Sequence[Request], sampling: Sampling) -> list[Reply]:
        return self._submit(requests, sampling)()

    def start(self, prompts: Sequence[list[int]], seeds: Sequence[int], sampling: Sampling) -> Pending[list[Reply]]:
        return self._submit(sampling.requests(prompts, seeds), sampling)

    def detached(self) -> Rollout | None:
        self._update()
        return OwnWorkers(self.workers, self.actor.steps) if self.workers else None

    def _update(self) -> None:
        self._free_the_gpu()
        if self.version != self.actor.steps:
            self.send_weights()

    def _submit(self, requests: Sequence[Request], sampling: Sampling) -> Pending[list[Reply]]:
        self._update()
        all_requests, places = self.world.pooled(requests)
        parts = _dealt(all_requests, sum(self.worker_counts))[sum(self.worker_counts[: self.world.rank]) :]
        futures = [
            worker.submit(_complete, self.version, part, sampling)
            for worker, part in zip(self.workers, parts, strict=False)
        ]

        def collect() -> list[Reply]:
            with self.world.sync_errors():
                replies = [reply for part in results(futures) for reply in part]
            return self.world.pooled(replies)[0][places.start : places.stop]

        return collect

    def send_weights(self) -> None:
        """Send the trained weights to the workers. Under LoRA, that is only the adapter."""
        try:
            with gathered_weights(self.actor) as weights:
                if self.workers:
                    self._send(weights)
            self._on_every_worker(_commit, self.actor.steps)
        except CoatiError as error:
            error.args = (f"The new weights did not reach the rollout engines, so the run stops. {error}",)
            raise
        self.version = self.actor.steps

    def _send(self, weights: Iterator[tuple[str, Tensor]]) -> None:
        for bucket in self.memory.buckets(weights, BUCKET_BYTES, self.actor.compute.dtype):
            shared = self.workers[0].share(bucket)
            results(worker.submit(_receive, shared) for worker in self.workers)

    def _on_every_worker(self, work: Callable[..., None], *arguments: object) -> None:
        with self.world.sync_errors():
            results(worker.submit(work, *arguments) for worker in self.workers)

    def _free_the_gpu(self) -> None:
        """Give back the memory that torch keeps for later, so that an engine on the same GPU can use it."""
        torch.cuda.empty_cache()
        self.world.gather(None)


@dataclass
class OwnWorkers(RoundRollout):
    """One rank's workers, with the weights of one optimizer step. It never talks to other ranks."""

    workers: Sequence[Worker]
    version: int
    has_exact_log_probs = False

    def complete(self, requests: Sequence[Request], sampling: Sampling) -> list[Reply]:
        parts = zip(self.workers, _dealt(list(requests), len(self.workers)), strict=True)
        replies = results(worker.submit(_complete, self.version, part, sampling) for worker, part in parts)
        return [reply for part in replies for reply in part]


def _dealt(requests: list[Request], count: int) -> list[list[Request]]:
    """Each worker gets neighbouring requests, so that it reads a repeated prompt once."""
    cuts = [len(requests) * number // count for number in range(count + 1)]
    return [requests[start:end] for start, end in pairwise(cuts)]


def _start(state: WorkerState, make: Callable[[], Generator]) -> None:
    state["generator"], state["version"] = make(), None


def _receive(state: WorkerState, weights: Iterable[tuple[str, Tensor]]) -> None:
    state["version"] = None
    state["generator"].receive(weights)


def _commit(state: WorkerState, version: int) -> None:
    state["generator"].commit()
    state["version"] = version


def _complete(state: WorkerState, version: int, requests: list[Request], sampling: Sampling) -> list[Reply]:
    if state["version"] != version:
        raise TrainingError(f"A rollout engine does not have the weights of optimizer step {version}.")
    return state["generator"].complete(requests, sampling)
