"""Start torch's process group, and limit how long its ranks wait for each other."""

import atexit
import os
import socket
import threading
from collections.abc import Mapping
from contextlib import suppress
from datetime import timedelta
from typing import Any

import psutil
import torch.distributed as dist

from coati.distributed.terminal import say

QUIET_SECONDS = 15.0  # ranks that start together take up to about this long to import torch
_NOT_LOCAL = "^lo,docker,virbr"  # in NCCL's syntax: the network interfaces that may reach other hosts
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
    """Whether collectives work on CPU tensors. A group that the user or Accelerate has made may have only NCCL."""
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
    rank, size, host, port = map(os.environ.get, ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"))
    variables = "SLURM_STEP_NUM_TASKS" if "SLURM_STEP_NUM_TASKS" in os.environ else "WORLD_SIZE"
    say(
        f"Rank {rank} of {size} is waiting for the others at {host}:{port}. Check that they have started and can "
        f"reach that address. If this process should run alone, unset {variables}."
    )


def gloo_interface(environment: Mapping[str, str]) -> str | None:
    """Choose the network interface on which gloo reaches other hosts, or return None to let gloo choose.

    gloo binds whatever the host's name resolves to, which is often the loopback address, and ignores NCCL's setting.
    """
    ranks = environment.get("WORLD_SIZE", "1")
    if "GLOO_SOCKET_IFNAME" in environment or environment.get("LOCAL_WORLD_SIZE", ranks) == ranks:
        return None
    pattern, states = environment.get("NCCL_SOCKET_IFNAME") or _NOT_LOCAL, psutil.net_if_stats()
    names = {
        entry.address: name
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family == socket.AF_INET and name in states and states[name].isup and _matches(name, pattern)
    }
    return names.get(_address_toward(environment["MASTER_ADDR"])) or next(iter(names.values()), None)


def _matches(name: str, pattern: str) -> bool:
    """Match a name as NCCL does: by a list of prefixes. A leading `^` excludes them, and `=` asks for whole names."""
    words = pattern.lstrip("^=").split(",")
    is_listed = name in words if pattern.lstrip("^").startswith("=") else name.startswith(tuple(words))
    return is_listed != pattern.startswith("^")


def _address_toward(host: str) -> str:
    with suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((host, 9))  # this only looks the route up, and sends nothing
        return probe.getsockname()[0]
    return ""
