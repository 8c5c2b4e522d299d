"""The earlier stages of the embedded default, trained once and cached."""

import hashlib
import logging
import subprocess
import sys
from pathlib import Path
from typing import Literal

from filelock import FileLock

import coati
from coati.data.cache import cache_folder
from coati.distributed.janitor import scratch_folder
from coati.distributed.workers import environment_alone
from coati.embedded import helpdesk
from coati.errors import TrainingError, UserError, brief

log = logging.getLogger(__name__)


def embedded_stage(stage: Literal["sft", "reward"]) -> Path:
    """Whichever rank comes first has it trained, on the CPU and in fp32, so that it is the same for every run."""
    folder = _cache() / stage
    if not folder.exists():
        start = ["--pretrain", str(embedded_stage("sft"))] if stage == "reward" else []
        with FileLock(f"{folder}.lock"), scratch_folder(f"{stage}-", folder.parent) as scratch:
            if not folder.exists():
                log.info("Training the embedded %s stage once, for %s.", stage, folder)
                _run_alone([stage, *start, "--precision", "fp32", "--save_path", f"{scratch}/{stage}"])
                Path(scratch, stage).rename(folder)
    return folder


def _run_alone(arguments: list[str]) -> None:
    """In a new process, because in this one transformers would save nothing unless it is the first rank."""
    # More than one thread gains little here, and crawls on a busy host.
    environment = environment_alone() | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    if subprocess.run([sys.executable, "-m", "coati", *arguments], env=environment).returncode:
        raise TrainingError(f"The embedded {arguments[0]} stage failed to train; its own message is above.")


def _cache() -> Path:
    task = hashlib.sha256(Path(helpdesk.__file__).read_bytes()).hexdigest()[:8]
    folder = cache_folder() / f"helpdesk-{coati.__version__}-{task}"
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(
            f"The cache {folder} cannot be made: {brief(error)}. Set COATI_CACHE to another folder."
        ) from None
    return folder
