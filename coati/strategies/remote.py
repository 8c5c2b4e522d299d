"""Engines that live on another group of workers, under a strategy of their own there."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from torch import Tensor

from coati.batch import Row
from coati.distributed.workers import Pending, Worker, WorkerState, results
from coati.distributed.world import World
from coati.strategies.compute import StrategyOptions
from coati.strategies.engine import Engine
from coati.strategies.registry import create_strategy
from coati.strategies.spec import ModelSpec, OptimizerConfig

T = TypeVar("T")


@dataclass(frozen=True)
class RemoteEngine:
    """A `Handle`. All of the trainer's ranks call it together, and the first speaks to all of the workers."""

    world: World
    workers: Sequence[Worker]
    key: str

    def submit(self, work: Callable[..., T], *arguments: Any) -> Pending[T]:
        return _on_all(self.world, self.workers, _with_engine, self.key, work, *arguments)

    def start_infer(self, rows: Sequence[Row], temperature: float | None = None) -> Pending[list[Tensor]]:
        all_rows, local = self.world.pooled(rows)
        pending = self.submit(Engine.infer_together, all_rows, temperature)
        return lambda: pending()[local.start : local.stop]


@dataclass
class RemoteStrategy:
    world: World
    workers: Sequence[Worker]
    name: str | None
    options: StrategyOptions
    role: str
    timeout: float | None = None  # --distributed_timeout
    engines: list[RemoteEngine] = field(default_factory=list)

    def prepare(self, model: ModelSpec, optimizer: OptimizerConfig | None = None) -> RemoteEngine:
        key = f"{self.role} {len(self.engines)}"
        _on_all(self.world, self.workers, _prepare, key, self.name, self.options, self.timeout, model, optimizer)()
        self.engines.append(RemoteEngine(self.world, self.workers, key))
        return self.engines[-1]

    def compile(self) -> bool:
        return sum(_on_all(self.world, self.workers, _compile, engine.key)() for engine in self.engines) > 0


def _on_all(world: World, workers: Sequence[Worker], work: Callable[..., T], *arguments: Any) -> Pending[T]:
    """The first worker's result."""
    futures = [worker.submit(_as_a_rank, work, *arguments) for worker in workers if world.is_main]

    def result() -> T:
        with world.sync_errors():
            answers = results(futures)
        return world.from_main(answers and answers[0])

    return result


def _as_a_rank(state: WorkerState, work: Callable[..., T], *arguments: Any) -> T | None:
    if "world" not in state:
        state["world"] = World.join()
    result = work(state, *arguments)
    return result if state["world"].is_main else None


def _prepare(
    state: WorkerState, key: str, name: str | None, options: StrategyOptions, timeout: float | None, *model: Any
) -> None:
    state["world"] = World.join(timeout)
    strategy = state[f"{key} strategy"] = create_strategy(name, state["world"], options)
    state[key] = strategy.prepare(*model)


def _compile(state: WorkerState, key: str) -> bool:
    return state[f"{key} strategy"].compile()


def _with_engine(state: WorkerState, key: str, work: Callable[..., T], *arguments: Any) -> T:
    return work(state[key], *arguments)
