"""The earlier stages of the embedded default, trained once and cached."""

import hashlib
import logging
import os
import tempfile
from pathlib import Path
from typing import Literal

from filelock import FileLock

import coati
from coati.config import RewardConfig, SFTConfig
from coati.distributed import World
from coati.embedded import helpdesk
from coati.errors import UserError, brief

log = logging.getLogger(__name__)


def embedded_stage(stage: Literal["sft", "reward"]) -> Path:
    """Whichever process comes first trains it, alone, on the CPU and in fp32, so that it is the same for every run."""
    from coati.recipes.supervised import reward_in, sft_in  # those recipes use this cache

    folder = _cache() / stage
    if not folder.exists():
        sft = embedded_stage("sft") if stage == "reward" else None
        with FileLock(f"{folder}.lock"), tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            if not folder.exists():
                log.info("Training the embedded %s stage once, into %s.", stage, folder)
                partial = Path(scratch) / stage
                if sft is None:
                    sft_in(World(), SFTConfig(save_path=partial, precision="fp32"))
                else:
                    reward_in(World(), RewardConfig(pretrain=sft, save_path=partial, precision="fp32"))
                partial.rename(folder)
    return folder


def _cache() -> Path:
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    task = hashlib.sha256(Path(helpdesk.__file__).read_bytes()).hexdigest()[:8]
    folder = Path(os.environ.get("COATI_CACHE") or user_cache / "coati") / f"helpdesk-{coati.__version__}-{task}"
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(
            f"The cache {folder} cannot be made: {brief(error)}. Set COATI_CACHE to another folder."
        ) from None
    return folder
