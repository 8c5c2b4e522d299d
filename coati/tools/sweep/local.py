"""Run jobs on this machine, a few at a time, each on the GPUs that are least used."""

import os
import shutil
import signal
import subprocess
import time
from collections.abc import Sequence
from typing import NamedTuple

import psutil

from coati.distributed.terminal import say
from coati.errors import UserError
from coati.tools.sweep.jobs import NEW_ATTEMPT, Job

_QUERY = ["nvidia-smi", "--query-gpu=index,uuid,memory.used,utilization.gpu", "--format=csv,noheader,nounits"]


class _Running(NamedTuple):
    job: Job
    process: subprocess.Popen[bytes]
    gpus: list[str]


def check_gpus(jobs: Sequence[Job]) -> None:
    count = len(least_used())
    for job in jobs:
        if 0 < count < job.trial.processes:
            problem = f"{job.trial.name} has {job.trial.processes} processes, but this machine shows {count} GPUs"
            raise UserError(f"{problem}. Lower `processes`, or use --slurm.")


def run_all(jobs: Sequence[Job], workers: int) -> None:
    """A run that fails stops no other. If the sweep is interrupted, so are its runs."""
    waiting = list(jobs)
    running: list[_Running] = []
    endings = [signal.SIGTERM, signal.SIGHUP]
    endings = [number for number in endings if signal.getsignal(number) == signal.SIG_DFL]  # not so under nohup
    try:
        for number in endings:
            signal.signal(number, signal.default_int_handler)
        while waiting or running:
            while waiting and len(running) < workers:
                taken = [gpu for run in running for gpu in run.gpus]
                running.append(_start(waiting.pop(0), taken, min(workers, len(jobs))))
            time.sleep(0.05)
            for run in [run for run in running if run.process.poll() is not None]:
                running.remove(run)
                outcome = "finished" if run.job.is_finished else f"failed with status {run.process.returncode}"
                say(f"{run.job.trial.name} {outcome} ({len(jobs) - len(waiting) - len(running)} of {len(jobs)}).")
    finally:
        for run in running:
            run.process.terminate()
        for run in running:
            run.process.wait()
        for number in endings:
            signal.signal(number, signal.SIG_DFL)


def _start(job: Job, taken: list[str], workers: int) -> _Running:
    gpus = least_used(taken)[: job.trial.processes]
    threads = max(1, (psutil.cpu_count(logical=False) or 1) // (workers * job.trial.processes))
    environment = {"OMP_NUM_THREADS": str(threads)} if workers > 1 else {}
    environment |= {**os.environ, **job.environment, **job.secrets}
    if gpus and "CUDA_VISIBLE_DEVICES" not in environment:
        environment["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"  # as nvidia-smi counts
    if gpus:
        environment["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
    say(f"Starting {job.trial.name}{' on GPU ' + ','.join(gpus) if gpus else ''}. Its log is {job.log}.")
    with job.log.open("ab", buffering=0) as log:
        log.write(NEW_ATTEMPT.encode())
        # In a session of its own, a run gets one signal from the sweep, and not a second from the terminal.
        process = subprocess.Popen(
            job.command, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
        )
    return _Running(job, process, gpus)


def least_used(taken: Sequence[str] = ()) -> list[str]:
    """The visible GPUs, best first. Those `taken` come last, because a run that has just started uses nothing yet."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is not None and visible.strip() in ("", "-1"):
        return []
    cards = _cards()
    names = [card[0] for card in cards] if visible is None else visible.replace(",", " ").split()

    def load(name: str) -> list[int]:
        by_uuid = name.startswith("GPU-")  # of which CUDA takes any prefix
        used = next((used for index, uuid, *used in cards if (uuid.startswith(name) if by_uuid else index == name)), [])
        return [taken.count(name), *(int(text) if text.isdecimal() else 0 for text in used)]  # MIG reports [N/A]

    return sorted(names, key=load)


def _cards() -> list[list[str]]:
    if shutil.which(_QUERY[0]) is None:
        return []
    done = subprocess.run(_QUERY, capture_output=True, text=True)
    if done.returncode:
        said = (done.stdout + done.stderr).strip().partition("\n")[0].rstrip(".")
        raise UserError(f'nvidia-smi failed: {said}. Mend that, or set CUDA_VISIBLE_DEVICES="" to run on the CPU.')
    return [[text.strip() for text in line.split(",")] for line in done.stdout.splitlines() if line.strip()]
