"""Start a recipe on a Ray cluster. The actor's workers run it as ranks, and the other groups serve them."""

import logging
import os
import signal
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from contextlib import ExitStack
from functools import partial
from typing import Any, TypeVar, cast

from coati.config import RLConfig
from coati.config.common import Location
from coati.config.placement import WorkerGroup, read_placement
from coati.config.plugins import import_file
from coati.distributed.cluster import RayWorker, connected, workers_for
from coati.distributed.signals import leave, noted_signals
from coati.distributed.slurm import is_one_of_several
from coati.distributed.workers import Worker, WorkerDied, WorkerState, results
from coati.distributed.world import World
from coati.errors import UserError
from coati.runs.console import console

log = logging.getLogger(__name__)

T = TypeVar("T")
RemoteWorkers = Mapping[str, Sequence[Worker]]  # the workers of each model that is not in the actor's group

POLL_SECONDS = 1.0


def placed(config: RLConfig, recipe: Callable[[RemoteWorkers], T]) -> T:
    """Run `recipe` in this process or, with --placement, on the cluster, and give its result."""
    if config.placement is None:
        return recipe({})
    if is_one_of_several():
        raise UserError("--placement starts its own ranks. Run the command once, without torchrun or srun.")
    groups = read_placement(config, has_critic=hasattr(config, "critic_lr"))
    with console(World()), connected():
        for restart in range(1, config.max_restarts + 1):
            try:
                return _attempt(config, groups, recipe)
            except WorkerDied as error:
                log.warning("%s Restart %d of %d, from the newest checkpoint.", error, restart, config.max_restarts)
        try:
            return _attempt(config, groups, recipe)
        except WorkerDied as error:
            raise WorkerDied(f"{error} --resume goes on from the newest checkpoint.") from None


def init_worker(state: WorkerState, plugin: Location | None) -> None:
    """Give a worker that only serves what a recipe would have set up."""
    state["console"] = ExitStack()
    state["console"].enter_context(console(World(rank=int(os.environ.get("RANK", 0)))))
    if plugin is not None:
        import_file(plugin, f"--plugin {plugin}")


def _attempt(config: RLConfig, groups: list[WorkerGroup], recipe: Callable[[RemoteWorkers], T]) -> T:
    with workers_for(groups, config.tensor_parallel) as (ranks, *others):
        serving = [worker for workers in others for worker in workers]
        initialized = [worker.submit(init_worker, config.plugin) for worker in serving]
        first_process = ranks[0].submit(_process).result()
        results(initialized)
        elsewhere = {
            model: workers for group, workers in zip(groups[1:], others, strict=True) for model in group.models
        }
        running = [worker.submit(_run, recipe, elsewhere) for worker in ranks]
        _wait_for(running, partial(ranks[0].signal, first_process, signal.SIGTERM))
        if any(future.done() and future.exception() for future in running):
            _raise_if_one_died([*ranks, *serving])
        return cast(T, results(running)[0])


def _wait_for(running: list[Future[Any]], ask_to_save: Callable[[], None]) -> None:
    """Wait until all ranks are done or one fails. A signal is passed on, and ends this process once they saved."""
    with noted_signals(announce=False) as signals:
        has_asked = False
        while True:
            done, busy = wait(running, POLL_SECONDS, FIRST_EXCEPTION)
            has_failed = any(future.exception() for future in done)
            if (signals and has_failed) or (not has_failed and any(future.result() is None for future in done)):
                leave(signals[0] if signals else signal.SIGTERM)
            if has_failed or not busy:
                return
            if signals and not has_asked:
                ask_to_save()
                has_asked = True


def _raise_if_one_died(workers: list[RayWorker]) -> None:
    """A worker's death often shows first as another's broken connection."""
    for future in wait([worker.submit(_process) for worker in workers], 10, FIRST_EXCEPTION).done:
        future.result()


def _process(_: WorkerState) -> int:
    return os.getpid()


def _run(_: WorkerState, recipe: Callable[[RemoteWorkers], T], elsewhere: RemoteWorkers) -> T | None:
    """The recipe's result, or None if a signal has ended it."""
    try:
        return recipe(elsewhere)
    except (SystemExit, KeyboardInterrupt):
        return None
