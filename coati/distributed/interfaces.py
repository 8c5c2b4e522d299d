"""Choose the network interface on which ranks on several hosts reach each other."""

import socket
from collections.abc import Mapping
from contextlib import suppress

import psutil

LOCAL_ONLY = "^lo,docker,virbr"


def gloo_interface(environment: Mapping[str, str]) -> str | None:
    """The interface that gloo should bind, or None if its own choice will do.

    gloo binds whatever the host's name resolves to, which is often the loopback address, and ignores NCCL's setting.
    """
    ranks = environment.get("WORLD_SIZE", "1")
    if "GLOO_SOCKET_IFNAME" in environment or environment.get("LOCAL_WORLD_SIZE", ranks) == ranks:
        return None
    pattern, states = environment.get("NCCL_SOCKET_IFNAME") or LOCAL_ONLY, psutil.net_if_stats()
    names = {
        entry.address: name
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family == socket.AF_INET and name in states and states[name].isup and matches(name, pattern)
    }
    return names.get(_own_address_toward(environment["MASTER_ADDR"])) or next(iter(names.values()), None)


def matches(name: str, pattern: str) -> bool:
    """NCCL's syntax: a list of prefixes. A leading `^` excludes them, and `=` asks for whole names."""
    words = pattern.lstrip("^=").split(",")
    is_listed = name in words if pattern.lstrip("^").startswith("=") else name.startswith(tuple(words))
    return is_listed != pattern.startswith("^")


def _own_address_toward(host: str) -> str:
    with suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((host, 9))  # this only looks the route up, and sends nothing
        return probe.getsockname()[0]
    return ""
