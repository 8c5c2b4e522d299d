"""Let `srun` start the ranks, by giving its variables the names that torchrun uses."""

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress

import psutil


def is_one_of_several() -> bool:
    """Whether a launcher started this process beside others. Afterwards, torchrun's variables describe them."""
    os.environ.update(as_torchrun(os.environ))
    return int(os.environ.get("WORLD_SIZE", 1)) > 1


def as_torchrun(slurm: Mapping[str, str]) -> dict[str, str]:
    """Translate Slurm's variables, if `srun` has started this process as one of several with no launcher between."""
    if "RANK" in slurm or int(slurm.get("SLURM_STEP_NUM_TASKS", 1)) == 1:
        return {}
    if _is_in_interactive_shell(slurm) or _is_started_by_ray():
        return {}
    tasks = _tasks_per_node(slurm["SLURM_STEP_TASKS_PER_NODE"])
    step = int(slurm["SLURM_JOB_ID"]) * 16 + int(slurm.get("SLURM_STEP_ID", 0))
    return {
        "RANK": slurm["SLURM_PROCID"],
        "WORLD_SIZE": slurm["SLURM_STEP_NUM_TASKS"],
        "LOCAL_RANK": slurm["SLURM_LOCALID"],
        "LOCAL_WORLD_SIZE": tasks[int(slurm.get("SLURM_NODEID", 0))],
        "MASTER_ADDR": slurm.get("MASTER_ADDR") or _first_host(slurm["SLURM_STEP_NODELIST"]),
        "MASTER_PORT": slurm.get("MASTER_PORT") or str(20000 + step % 10000),
    }


def is_slurm_task() -> bool:
    """Whether `srun` itself started this rank, and so chose the GPUs that it sees."""
    return "TORCHELASTIC_RUN_ID" not in os.environ and int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1


def assign_gpus(seen: Sequence[Sequence[str]]) -> list[int] | None:
    """Give each rank a different GPU, as an index into the UUIDs that it sees. None if there are too few.

    Slurm's variables do not tell: a rank that sees one GPU may be bound to it, or share it with the others.
    """
    indices, taken = [0] * len(seen), set[str]()
    for rank in sorted(range(len(seen)), key=lambda rank: len(seen[rank])):
        free = [index for index, gpu in enumerate(seen[rank]) if gpu not in taken]
        if not free:
            return None
        indices[rank] = free[0]
        taken.add(seen[rank][free[0]])
    return indices


def _is_in_interactive_shell(slurm: Mapping[str, str]) -> bool:
    """The shell of `srun -n4 --pty bash` has a step's variables, but what is typed into it runs only once.

    A step that is started from that shell inherits SLURM_PTY_PORT. Its tasks differ in having no terminal.
    """
    if "SLURM_PTY_PORT" not in slurm:
        return False
    with suppress(KeyError, psutil.Error):
        task = psutil.Process(int(slurm["SLURM_TASK_PID"]))
        return task.pid != os.getpid() and task.terminal() is not None
    return True


def _is_started_by_ray() -> bool:
    """`srun ray symmetric-run` has a task on each node, but runs its command only on the first."""
    with suppress(psutil.Error):
        return any("symmetric-run" in parent.cmdline() for parent in psutil.Process().parents())
    return False


def _tasks_per_node(counts: str) -> list[str]:
    """4(x2),3 -> 4, 4, 3"""
    return [count for count, nodes in re.findall(r"(\d+)(?:\(x(\d+)\))?", counts) for _ in range(int(nodes or 1))]


def _first_host(hosts: str) -> str:
    """gpu[03-05,09],cpu1 -> gpu03"""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", hosts).split(",")[0]
