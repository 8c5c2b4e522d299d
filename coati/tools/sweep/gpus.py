"""Which GPUs the next run gets."""

import os
import shutil
import subprocess
from collections.abc import Sequence

from coati.errors import UserError

_QUERY = ["nvidia-smi", "--query-gpu=index,uuid,memory.used,utilization.gpu", "--format=csv,noheader,nounits"]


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
