import os

import psutil
import pytest
import torch

from coati.distributed.world import share_threads

TORCHRUN = {"TORCHELASTIC_RUN_ID": "a", "OMP_NUM_THREADS": "1"}


@pytest.mark.parametrize(
    ("variables", "launchers", "allowed", "ranks", "threads"),
    [
        (TORCHRUN, {}, 32, 4, [4]),
        (TORCHRUN, {}, 2, 4, [1]),
        (TORCHRUN, {"OMP_NUM_THREADS": "1"}, 32, 4, []),
        ({"OMP_NUM_THREADS": "3"}, {}, 32, 4, []),
        ({"SLURM_CPUS_PER_TASK": "4"}, {}, 4, 2, [4]),
    ],
)
def test_sixteen_cores_are_shared_unless_the_user_chose(monkeypatch, variables, launchers, allowed, ranks, threads):
    chosen = []
    monkeypatch.delenv("OMP_NUM_THREADS")
    os.environ.update(variables)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 16)
    monkeypatch.setattr(psutil.Process, "environ", lambda self: launchers)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(allowed), raising=False)
    monkeypatch.setattr(torch, "set_num_threads", chosen.append)
    share_threads(ranks)
    assert chosen == threads
