"""Run jobs as Slurm arrays."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from coati.errors import UserError, brief
from coati.tools.sweep.jobs import Job, SweepFolder, quoted, secrets_of

LARGEST_ARRAY = 1001  # Slurm's default MaxArraySize
CPUS_PER_GPU = 8  # unless a job asks, Slurm gives it one core and little memory
TEMPLATE = """\
#!/usr/bin/env bash
#SBATCH --job-name={{name}}
#SBATCH --array={{array}}
#SBATCH --nodes=1
#SBATCH --ntasks=1
#SBATCH --gpus-per-node={{gpus}}
#SBATCH --cpus-per-task={{cpus}}
#SBATCH --mem-per-cpu=8G
#SBATCH --signal=TERM@300

{{run}}
"""
_PLACEHOLDER = re.compile(r"\{\{\s*(\w+)\s*\}\}")
# Slurm's --signal reaches only job steps. Some of its versions do not pass a job's --cpus-per-task on to them.
_STEP = """\
step() {
  if command -v srun >/dev/null; then set -- srun --nodes=1 --ntasks=1 "$@"; fi
  "$@"
}
[ -z "${SLURM_CPUS_PER_TASK:-}" ] || export SRUN_CPUS_PER_TASK="$SLURM_CPUS_PER_TASK\""""


def scripts(
    template: str | Path | None, name: str, folder: SweepFolder, jobs: Sequence[Job], workers: int | None
) -> list[str]:
    """Fill the template in, once for each array."""
    try:
        text = TEMPLATE if template is None else Path(template).read_text("utf-8-sig")
    except (OSError, ValueError) as error:
        raise UserError(f"--slurm_template {template} cannot be read: {brief(error)}. Give a job script.") from None
    used = set(_PLACEHOLDER.findall(text))
    if not {"array", "run"} <= used <= {"array", "run", "name", "gpus", "cpus"}:
        raise UserError(
            f"--slurm_template {template} must hold {{{{array}}}} and {{{{run}}}}, and may hold {{{{name}}}}, "
            f"{{{{gpus}}}} and {{{{cpus}}}}. It has: {', '.join(sorted(used)) or 'none'}."
        )
    arrays = (jobs[first : first + LARGEST_ARRAY] for first in range(0, len(jobs), LARGEST_ARRAY))
    return [_filled(text, name, folder, array, workers) for array in arrays]


def _filled(text: str, name: str, folder: SweepFolder, jobs: Sequence[Job], workers: int | None) -> str:
    gpus = max(job.trial.processes for job in jobs)
    values = {
        "name": name,
        "array": f"0-{len(jobs) - 1}" + (f"%{workers}" if workers else ""),
        "gpus": str(gpus),
        "cpus": str(CPUS_PER_GPU * gpus),
        "run": _run(folder, jobs),
    }
    return _PLACEHOLDER.sub(lambda match: values[match[1]], text)


def check_queue(folder: SweepFolder) -> None:
    if not (shutil.which("sbatch") and shutil.which("squeue")):
        raise UserError("--slurm needs sbatch and squeue. Run it on a login node, or add --dry_run to see the script.")
    earlier = folder.record.get("slurm_job")
    # squeue fails on a job that it has forgotten, and then prints nothing here.
    if earlier and subprocess.run(["squeue", "--noheader", f"--jobs={earlier}"], capture_output=True).stdout.strip():
        ids = earlier.replace(",", " ")
        raise UserError(f"This sweep is still in Slurm's queue. Wait for it, or run `scancel {ids}`.")


def submit(texts: list[str], folder: SweepFolder, in_turn: bool) -> list[str]:
    """Submit each array's script, and return the jobs' ids. With `in_turn`, an array waits for the one before."""
    path, ids = folder.path.absolute(), list[str]()
    output = str(path / "logs").replace("%", "%%") + "/slurm-%A_%a.out"
    environment = os.environ | secrets_of(folder.jobs)  # which Slurm passes on to the tasks
    for array, text in enumerate(texts, 1):
        file = path / ("sweep.sbatch" if array == 1 else f"sweep-{array}.sbatch")
        file.write_text(text, "utf-8")
        waits = [f"--dependency=afterany:{ids[-1]}"] if ids and in_turn else []
        command = ["sbatch", "--parsable", *waits, f"--output={output}", str(file)]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        if done.returncode or not (number := re.search(r"^\d+", done.stdout, re.MULTILINE)):
            said = " ".join((done.stderr or done.stdout).split()).rstrip(".")
            raise UserError(f"sbatch refused {file}: {said}. Give a --slurm_template that suits your cluster.")
        ids.append(number[0])
        folder.note([], slurm_job=",".join(ids))  # at once, as sbatch may refuse the next
    return ids


def _run(folder: SweepFolder, jobs: Sequence[Job]) -> str:
    """Every task ends by writing the report anew, so the last one leaves it whole."""
    path = folder.path.absolute()
    report = [sys.executable, "-m", "coati", "report", str(path), f"--output={path / folder.report.name}"]
    lines = [f"cd {quoted([str(Path.cwd())])} || exit", _STEP, "status=0", 'case "$SLURM_ARRAY_TASK_ID" in']
    for task, job in enumerate(jobs):
        lines.append(f"{task}) step {job.shell_line} >>{quoted([str(job.log)])} 2>&1 || status=$? ;;")
    return "\n".join([*lines, "esac", quoted(report), 'exit "$status"'])
