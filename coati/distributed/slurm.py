"""Let `srun` start the ranks, by giving its variables the names that torchrun uses."""

import os
import re
from collections.abc import Mapping


def is_one_of_several() -> bool:
    """Whether a launcher started this process beside others. Afterwards, torchrun's variables describe them."""
    os.environ.update(as_torchrun(os.environ))
    return int(os.environ.get("WORLD_SIZE", 1)) > 1


def as_torchrun(slurm: Mapping[str, str]) -> dict[str, str]:
    """Nothing, unless this is one of several tasks of a job step, and no other launcher stands in between."""
    if "RANK" in slurm or int(slurm.get("SLURM_STEP_NUM_TASKS", 1)) == 1:
        return {}
    has_own_gpu = slurm.get("SLURM_GPUS_PER_TASK") == "1"  # then it sees no other
    step = int(slurm["SLURM_JOB_ID"]) * 16 + int(slurm.get("SLURM_STEP_ID", 0))
    return {
        "RANK": slurm["SLURM_PROCID"],
        "WORLD_SIZE": slurm["SLURM_STEP_NUM_TASKS"],
        "LOCAL_RANK": "0" if has_own_gpu else slurm["SLURM_LOCALID"],
        "LOCAL_WORLD_SIZE": "1" if has_own_gpu else re.split(r"[(,]", slurm["SLURM_STEP_TASKS_PER_NODE"])[0],
        "MASTER_ADDR": slurm.get("MASTER_ADDR") or _first_host(slurm["SLURM_STEP_NODELIST"]),
        "MASTER_PORT": slurm.get("MASTER_PORT") or str(20000 + step % 10000),
    }


def _first_host(hosts: str) -> str:
    """gpu[03-05,09],cpu1 -> gpu03"""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", hosts).split(",")[0]
