"""Share a host's cores between its ranks."""

import os
from contextlib import suppress

import psutil
import torch


def share_threads(ranks: int) -> None:
    """torchrun gives each rank one thread, and other launchers give each every core. The user's own number stays."""
    if not _set_by_user("OMP_NUM_THREADS"):
        cores = psutil.cpu_count(logical=False) or 1
        allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else cores
        is_bound = "SLURM_CPUS_PER_TASK" in os.environ and "TORCHELASTIC_RUN_ID" not in os.environ  # to its own cores
        torch.set_num_threads(max(1, min(cores // ranks, allowed if is_bound else allowed // ranks)))


def _set_by_user(name: str) -> bool:
    if "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get(name) == "1":
        with suppress(psutil.Error):
            return name in psutil.Process(os.getppid()).environ()  # as the launcher itself was started
    return name in os.environ
