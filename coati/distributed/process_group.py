"""Start torch's process group, and limit how long its ranks wait for each other."""

import atexit
import os
import threading
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from coati.distributed.interfaces import gloo_interface
from coati.distributed.terminal import say

QUIET_SECONDS = 15.0  # ranks that start together take up to about this long to import torch
_timeout: timedelta | None = None


def start_process_group(with_nccl: bool, **options: Any) -> None:
    """Wait until all ranks have joined. A group that the user's program has made is used as it is."""
    if dist.is_initialized():
        return
    if interface := gloo_interface(os.environ):
        os.environ["GLOO_SOCKET_IFNAME"] = interface
    notice = threading.Timer(QUIET_SECONDS, _say_who_waits)
    notice.daemon = True
    notice.start()
    try:
        dist.init_process_group("cpu:gloo,cuda:nccl" if with_nccl else "gloo", **options)
    finally:
        notice.cancel()
    atexit.register(lambda: dist.destroy_process_group() if dist.is_initialized() else None)


def limit_waiting(seconds: float | None = None) -> None:
    """Give every process group this time-out, or the last one that was given. Engines make groups of their own."""
    global _timeout
    _timeout = timedelta(seconds=seconds) if seconds else _timeout
    if _timeout:
        for group in dist.distributed_c10d._world.pg_map:
            dist.distributed_c10d._set_pg_timeout(_timeout, group)


def takes_cpu_tensors() -> bool:
    """Whether the process group does. One that the user or Accelerate has made may have only NCCL."""
    return "cpu:" in dist.get_backend_config()


def all_stopped_alike() -> bool:
    """Whether all ranks call this within a few seconds, and have begun the same collectives.

    If so, they can talk to each other again after a failure. This goes through the launcher's store, because any rank
    that has not failed is waiting inside a collective.
    """
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return False
    c10d, ranks = dist.distributed_c10d, range(dist.get_world_size())
    begun = [group._get_sequence_number_for_group() for group in c10d._world.pg_map]  # type: ignore[attr-defined]
    store = dist.PrefixStore(f"coati-stopped-{begun}", c10d._get_default_store())
    store.set(str(dist.get_rank()), "")
    try:
        store.wait(list(map(str, ranks)), timedelta(seconds=QUIET_SECONDS))
    except RuntimeError:
        return False
    return True


def _say_who_waits() -> None:
    names = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
    rank, size, host, port = (os.environ.get(name) for name in names)
    variables = "SLURM_STEP_NUM_TASKS" if "SLURM_STEP_NUM_TASKS" in os.environ else "WORLD_SIZE"
    say(
        f"Rank {rank} of {size} is waiting for the others at {host}:{port}. Check that they have started and can "
        f"reach that address. If this process should run alone, unset {variables}."
    )
