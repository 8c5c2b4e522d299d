"""Workers on a Ray cluster. This is the only module that imports Ray."""

import os
import socket
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, TypeVar

import torch

from coati.config.placement import WorkerGroup
from coati.distributed.shared_memory import Bucket
from coati.distributed.workers import WorkerDied, WorkerState, attempt, results
from coati.errors import CoatiError, UserError, brief, require_extra

T = TypeVar("T")

RESERVING_SECONDS = 30


class _Host:
    """The Ray actor behind a worker."""

    def __init__(self) -> None:
        self.state = WorkerState()

    def do(self, name: str, work: Callable[..., T], *arguments: Any) -> T | CoatiError:
        return attempt(name, work, self.state, *arguments)


class RayWorker:
    def __init__(self, name: str, actor: Any, place: Any) -> None:
        self.name, self.actor, self.place = name, actor, place

    def submit(self, work: Callable[..., T], *arguments: Any) -> Future[T]:
        import ray

        outcome = Future[T]()

        def pass_on(call: Future[Any]) -> None:
            error = call.exception()
            if isinstance(error, ray.exceptions.RayTaskError):  # `attempt` catches all but what fails before it
                cure = "Every node needs the same packages as this one"
                outcome.set_exception(UserError(f"{self.name} cannot read its work: {brief(error.cause)}. {cure}."))
            elif error:
                outcome.set_exception(WorkerDied(f"{self.name} died: {brief(error)}."))
            elif isinstance(answer := call.result(), CoatiError):
                outcome.set_exception(answer)
            else:
                outcome.set_result(answer)

        self.actor.do.remote(self.name, work, *arguments).future().add_done_callback(pass_on)
        return outcome

    def share(self, bucket: Bucket) -> object:
        """Ray's object store is shared memory on each node, and sends a node one copy for all of its workers."""
        import ray

        return ray.put(bucket.with_bytes())

    def signal(self, process: int, number: int) -> None:
        """Send a signal to a process on the worker's node. A new task sends it, because the worker itself is busy."""
        import ray

        ray.remote(lambda: os.kill(process, number)).options(num_cpus=0, scheduling_strategy=self.place).remote()


@contextmanager
def connected() -> Iterator[None]:
    """Connect to the cluster that this program has joined or that Ray finds, or else start one on this host."""
    require_extra("ray", "--placement")
    import ray

    if ray.is_initialized():
        yield
        return
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    try:
        ray.init(include_dashboard=False)
    except ConnectionError as error:
        raise UserError(f"Ray cannot be reached: {brief(error)}. Check RAY_ADDRESS.") from None
    try:
        yield
    finally:
        ray.shutdown()


@contextmanager
def workers_for(groups: Sequence[WorkerGroup], tensor_parallel: int) -> Iterator[list[list[RayWorker]]]:
    """Start each group's workers. Those of a group that trains or scores are set up as a launcher's ranks would be."""
    import ray

    bundles = [{"CPU": group.per_node, "GPU": group.gpus} for group in groups for _ in range(group.nodes)]
    _check_room(groups, [node["Resources"] for node in ray.nodes() if node["Alive"]])
    with ExitStack() as stack:
        reserved, numbers = ray.util.placement_group(bundles), iter(range(len(bundles)))
        stack.callback(ray.util.remove_placement_group, reserved)  # which ends its workers too
        if not reserved.wait(RESERVING_SECONDS):
            free = _amount(ray.available_resources())
            raise UserError(f"--placement: the cluster is busy, with {free} free. Wait for its jobs, or ask for less.")
        placed = []
        for group in groups:
            size, workers = tensor_parallel if group.generates_only else 1, list[RayWorker]()
            for bundle in [next(numbers) for _ in range(group.nodes)]:
                place = ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy(reserved, bundle)
                host = ray.remote(_Host).options(
                    num_cpus=size, num_gpus=size * bool(group.gpus), scheduling_strategy=place
                )
                for _ in range(group.per_node // size):
                    workers.append(RayWorker(f"Worker {len(workers)} of {group.name}", host.remote(), place))
            placed.append(workers)
        for group, workers in zip(groups, placed, strict=True):
            _set_up_ranks(group, workers)
        _share_cores([worker for workers in placed for worker in workers])
        yield placed


def _set_up_ranks(group: WorkerGroup, workers: list[RayWorker]) -> None:
    shared = {} if group.gpus else {"CUDA_VISIBLE_DEVICES": ""}
    if len(workers) > 1 and not group.generates_only:
        # Each worker sees only its own GPU.
        shared |= {"WORLD_SIZE": str(len(workers)), "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}
        shared |= workers[0].submit(_free_address).result()
    variables = [shared | ({"RANK": str(rank)} if "WORLD_SIZE" in shared else {}) for rank in range(len(workers))]
    results(worker.submit(_set_environment, os.getcwd(), variables[rank]) for rank, worker in enumerate(workers))


def _free_address(_: WorkerState) -> dict[str, str]:
    import ray

    with socket.socket() as probe:
        probe.bind(("", 0))
        return {"MASTER_ADDR": ray.util.get_node_ip_address(), "MASTER_PORT": str(probe.getsockname()[1])}


def _set_environment(_: WorkerState, folder: str, variables: dict[str, str]) -> None:
    os.environ.pop("SLURM_STEP_NUM_TASKS", None)  # if srun has started Ray, its tasks are not this group's ranks
    os.environ.update(variables)
    with suppress(OSError):  # then only absolute paths work, and the others are named as missing
        os.chdir(folder)


def _share_cores(workers: list[RayWorker]) -> None:
    """Divide each node's cores between its workers, unless OMP_NUM_THREADS is set. Ray gives only the reserved ones."""
    import ray

    resources = {node["NodeID"]: node["Resources"] for node in ray.nodes()}
    nodes = results(worker.submit(_node) for worker in workers)
    threads = [os.environ.get("OMP_NUM_THREADS") or threads_on(resources[node], nodes.count(node)) for node in nodes]
    results(worker.submit(_set_threads, str(count)) for worker, count in zip(workers, threads, strict=True))


def threads_on(node: dict[str, float], workers: int) -> int:
    """Count a worker's share of a node's CPUs. A GPU that this run does not use keeps its share, for another job."""
    return max(1, int(node.get("CPU", 1) // max(workers, node.get("GPU", 0))))


def _node(_: WorkerState) -> str:
    import ray

    return ray.get_runtime_context().get_node_id()


def _set_threads(_: WorkerState, threads: str) -> None:
    os.environ["OMP_NUM_THREADS"] = threads  # for its own workers, and so that `share_threads` leaves it
    torch.set_num_threads(int(threads.partition(",")[0]))  # OpenMP takes a list, for nested levels


def _check_room(groups: Sequence[WorkerGroup], nodes: list[dict[str, float]]) -> None:
    """Refuse a placement that cannot fit, for which Ray would wait for ever. It packs the largest groups first."""
    free = [{kind: node.get(kind, 0) for kind in ("GPU", "CPU")} for node in nodes]
    for group in sorted(groups, key=lambda group: (group.gpus, group.per_node), reverse=True):
        need = {"GPU": group.gpus, "CPU": group.per_node}
        for _ in range(group.nodes):
            able = [node for node in free if all(node[kind] >= need[kind] for kind in need)]
            if not able:
                problem = f"{group.name} needs {group.nodes} x ({_amount(need)}), and there is no room for that"
                raise UserError(f"--placement: {problem}. The nodes have: {'; '.join(map(_amount, nodes))}.")
            node = min(able, key=lambda node: tuple(node.values()))
            node.update({kind: node[kind] - need[kind] for kind in need})


def _amount(resources: Any) -> str:
    return f"{resources.get('GPU', 0):g} GPUs and {resources.get('CPU', 0):g} CPUs"
