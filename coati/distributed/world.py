"""The ranks of a run, and the collectives that they use outside an engine."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, TypeVar

import psutil
import torch
import torch.distributed as dist

from coati.distributed.process_group import limit_waiting, start_process_group, takes_cpu_tensors
from coati.distributed.slurm import assign_gpus, is_one_of_several, is_slurm_task
from coati.errors import CoatiError, UserError

T = TypeVar("T")


@dataclass(frozen=True)
class World:
    """This process's place among the ranks of a run. `World()` is one process on the CPU, even under torchrun."""

    rank: int = 0
    size: int = 1
    device: torch.device = torch.device("cpu")  # noqa: RUF009
    lacks_gpus: bool = False  # there are GPUs, but not one for each rank, so all ranks are on the CPU

    @staticmethod
    def alone() -> "World":
        """This process by itself, on its GPU if it has one."""
        if not torch.cuda.is_available() or _must_use_cpu():
            return World()
        return World(device=torch.device("cuda", torch.cuda.current_device()))

    @staticmethod
    def join(timeout: float | None = None) -> "World":
        """Join the ranks that the launcher has started. Each gets a GPU, or all use the CPU if there are too few.

        From now on, a rank waits at most `timeout` seconds for the others. None leaves that limit as it is.
        """
        if not is_one_of_several() and (not dist.is_initialized() or dist.get_world_size() == 1):
            return World.alone()
        if not dist.is_initialized():  # the user's program may have ended an earlier group
            _all_ranks.cache_clear()
        world = _all_ranks()
        limit_waiting(timeout)
        share_threads(world.local_size)
        return world

    def require_enough_gpus(self) -> None:
        """Refuse to leave the GPUs idle, because a real model would take days on the CPU."""
        if self.lacks_gpus:
            raise UserError.on_every_rank(
                f"There are {self.size} processes, but not a GPU for each: this host has {self.local_size} processes "
                f"and shows {_gpu_count()}. Lower --nproc_per_node (under Slurm, the tasks on a node), or hide the "
                'GPUs with CUDA_VISIBLE_DEVICES="" to run on the CPU.'
            )

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @property
    def local_size(self) -> int:
        """How many of the ranks share this host."""
        return min(self.size, int(os.environ.get("LOCAL_WORLD_SIZE", self.size)))

    def require_process_group(self) -> None:
        """Start a process group if there is none, because engines need one even for a single process."""
        start_process_group(self.device.type == "cuda", store=dist.HashStore(), rank=0, world_size=1)

    def gather(self, value: T) -> list[T]:
        """Every rank's value, in rank order, on every rank."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value)
        return values

    def meet(self, while_waiting: Callable[[], object] = lambda: None) -> None:
        """Wait for all ranks. Unlike in other collectives, this process still handles signals meanwhile."""
        if self.size > 1:
            work = dist.all_reduce(torch.zeros(1, device="cpu" if takes_cpu_tensors() else self.device), async_op=True)
            while not work.is_completed():
                while_waiting()
                time.sleep(0.001)
            work.wait()

    def pooled(self, items: Sequence[T]) -> tuple[list[T], range]:
        """Join all ranks' items in rank order, and return them with the indices of this rank's."""
        parts = self.gather(list(items))
        first = sum(map(len, parts[: self.rank]))
        return [item for part in parts for item in part], range(first, first + len(items))

    def from_main(self, value: Any) -> Any:
        """The first rank's value, on every rank."""
        values = [value]
        if self.size > 1:
            dist.broadcast_object_list(values, 0)
        return values[0]

    def broadcast(self, tensor: torch.Tensor | None) -> torch.Tensor:
        """The first rank's fp32 tensor, on every rank's device."""
        shape = self.from_main(None if tensor is None else tensor.shape)
        tensor = torch.empty(shape, device=self.device) if tensor is None else tensor.to(self.device)
        if self.size > 1:
            dist.broadcast(tensor := tensor.contiguous(), 0)
        return tensor

    def concatenate(self, shard: torch.Tensor) -> torch.Tensor:
        """Join every rank's shard [n] into one tensor [ranks * n] on this rank's device."""
        whole = shard.new_empty(self.size, len(shard), device=self.device)
        dist.all_gather(list(whole), shard.detach().to(self.device))
        return whole.flatten()

    def slice(self, whole: torch.Tensor) -> torch.Tensor:
        """This rank's part of a flattened tensor, which is padded until the ranks divide it."""
        return torch.nn.functional.pad(whole.flatten(), (0, -whole.numel() % self.size)).chunk(self.size)[self.rank]

    def share(self, items: Sequence[T], cost: Callable[[T], int]) -> list[T]:
        """Pick this rank's part of `items`, which all ranks hold. They are dealt costliest first, in snake order."""
        turns = (self.rank, 2 * self.size - 1 - self.rank)
        return [item for i, item in enumerate(sorted(items, key=cost, reverse=True)) if i % (2 * self.size) in turns]

    @contextmanager
    def sync_errors(self) -> Iterator[None]:
        """If the block raises a `CoatiError` on any rank, raise it on all. The block must hold no collective."""
        failure = None
        try:
            yield
        except CoatiError as error:
            failure = error
        for other in self.gather(failure):
            if other is not None:
                other.on_all_ranks = True
                raise other


def share_threads(ranks: int) -> None:
    """Divide a host's cores between its ranks, unless the user has chosen. Launchers give each one core, or all."""
    if not _user_chose_threads():
        cores = psutil.cpu_count(logical=False) or 1
        allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else cores
        is_bound = "SLURM_CPUS_PER_TASK" in os.environ and "TORCHELASTIC_RUN_ID" not in os.environ  # to its own cores
        torch.set_num_threads(max(1, min(cores // ranks, allowed if is_bound else allowed // ranks)))


def _user_chose_threads() -> bool:
    if "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("OMP_NUM_THREADS") == "1":
        with suppress(psutil.Error):
            return "OMP_NUM_THREADS" in psutil.Process(os.getppid()).environ()  # as the launcher itself was started
    return "OMP_NUM_THREADS" in os.environ


def _must_use_cpu() -> bool:
    """Whether the config of `accelerate launch` says `use_cpu`."""
    return os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("true", "1", "yes")


def _gpu_count() -> int:
    return 0 if _must_use_cpu() else torch.cuda.device_count()


@cache
def _all_ranks() -> World:
    """Start the process group and choose devices, on all ranks together. If any lacks a GPU, all use the CPU."""
    gpu = _gpu_under_slurm() if is_slurm_task() else _gpu_under_torchrun()
    if gpu is not None:
        torch.cuda.set_device(gpu)
    start_process_group(with_nccl=gpu is not None)
    world = World(dist.get_rank(), dist.get_world_size())
    if None in world.gather(gpu) or gpu is None:
        return replace(world, lacks_gpus=any(world.gather(_gpu_count())))
    return replace(world, device=torch.device("cuda", gpu))


def _gpu_under_torchrun() -> int | None:
    has_enough = _gpu_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return int(os.environ.get("LOCAL_RANK", 0)) if has_enough else None


def _gpu_under_slurm() -> int | None:
    seen = [str(torch.cuda.get_device_properties(index).uuid) for index in range(_gpu_count())]
    start_process_group(with_nccl=bool(seen))  # NCCL touches no GPU until a collective needs it
    world = World(dist.get_rank(), dist.get_world_size())
    indices = assign_gpus(world.gather(seen))
    if indices is None:
        return None
    os.environ["LOCAL_RANK"] = str(indices[world.rank])  # engines take it for the device's index
    return indices[world.rank]
