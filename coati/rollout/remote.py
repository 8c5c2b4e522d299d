"""Generate in other processes, which are sent the actor's weights after every update."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from torch import Tensor

from coati.distributed.shared_memory import SharedMemory
from coati.distributed.workers import Pending, Worker, WorkerState, results
from coati.distributed.world import World
from coati.errors import CoatiError, TrainingError
from coati.rollout.base import Reply, Rollout, Sampling
from coati.rollout.native import NativeRollout
from coati.strategies import StrategyOptions, TrainingEngine, create_strategy
from coati.strategies.spec import ModelSpec
from coati.strategies.state import gathered_weights

BUCKET_BYTES = 2**28


class Generator(Rollout, ABC):
    """A worker's own copy of the policy."""

    @abstractmethod
    def receive(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """Some of the actor's trained weights, by the actor's names. They are overwritten when this returns."""

    def commit(self) -> None:
        """All have arrived."""


class NativeGenerator(NativeRollout, Generator):
    def __init__(self, model: ModelSpec, options: StrategyOptions) -> None:
        super().__init__(create_strategy("naive", World.alone(), options).prepare(model))

    def receive(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        for name, weight in weights:
            self.engine.module.get_parameter(name).data.copy_(weight)


class RemoteRollout(Rollout):
    """Each rank brings its own workers, or none. Together they serve the prompts of all ranks."""

    has_exact_log_probs = False

    def __init__(self, actor: TrainingEngine, workers: Sequence[Worker], make: Callable[[], Generator]) -> None:
        self.actor, self.world, self.workers = actor, actor.world, workers
        self.counts = self.world.gather(len(workers))
        self.memory = SharedMemory()
        self.version: int | None = None  # the actor's steps when its weights were last sent
        self._free_the_gpu()
        self._on_each(_start, make)

    def generate(self, prompts: Sequence[list[int]], seeds: Sequence[int], sampling: Sampling) -> list[Reply]:
        return self.start(prompts, seeds, sampling)()

    def start(self, prompts: Sequence[list[int]], seeds: Sequence[int], sampling: Sampling) -> Pending[list[Reply]]:
        self._free_the_gpu()
        if self.version != self.actor.steps:
            self.send_weights()
        requests, mine = self.world.pooled(list(zip(prompts, seeds, strict=True)))
        # Neighbours stay together, so that an engine reads a repeated prompt once.
        cuts = [len(requests) * number // sum(self.counts) for number in range(sum(self.counts) + 1)]
        futures = [
            worker.submit(_generate, self.version, requests[cuts[number] : cuts[number + 1]], sampling)
            for number, worker in enumerate(self.workers, sum(self.counts[: self.world.rank]))
        ]

        def replies() -> list[Reply]:
            with self.world.sync_errors():
                own = [reply for part in results(futures) for reply in part]
            return self.world.pooled(own)[0][mine.start : mine.stop]

        return replies

    def send_weights(self) -> None:
        """Only the trained ones: under LoRA, the adapter."""
        try:
            with gathered_weights(self.actor) as weights:
                if self.workers:
                    self._send(weights)
            self._on_each(_commit, self.actor.steps)
        except CoatiError as error:
            error.args = (f"The new weights did not reach the rollout engines, so the run stops. {error}",)
            raise
        self.version = self.actor.steps

    def _send(self, weights: Iterator[tuple[str, Tensor]]) -> None:
        for bucket in self.memory.buckets(weights, BUCKET_BYTES, self.actor.compute.dtype):
            shared = self.workers[0].share(bucket)
            results(worker.submit(_receive, shared) for worker in self.workers)

    def _on_each(self, work: Callable[..., None], *arguments: object) -> None:
        with self.world.sync_errors():
            results(worker.submit(work, *arguments) for worker in self.workers)

    def _free_the_gpu(self) -> None:
        """An engine beside the trainer cannot use the blocks that torch keeps for later."""
        torch.cuda.empty_cache()
        self.world.gather(None)


def _start(state: WorkerState, make: Callable[[], Generator]) -> None:
    state["generator"], state["version"] = make(), None


def _receive(state: WorkerState, weights: Iterable[tuple[str, Tensor]]) -> None:
    state["version"] = None
    state["generator"].receive(weights)


def _commit(state: WorkerState, version: int) -> None:
    state["generator"].commit()
    state["version"] = version


def _generate(
    state: WorkerState, version: int, requests: list[tuple[list[int], int]], sampling: Sampling
) -> list[Reply]:
    if state["version"] != version:
        raise TrainingError(f"A rollout engine does not have the weights of optimizer step {version}.")
    return state["generator"].generate([p for p, _ in requests], [s for _, s in requests], sampling)
