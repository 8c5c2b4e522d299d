"""Make sure, before the first step, that the disk has room for what a run will save."""

import errno
import os
import resource
import shutil
from contextlib import suppress
from pathlib import Path

from coati.config import RLConfig, TrainConfig
from coati.errors import UserError
from coati.models.weight_files import LARGEST_FILE
from coati.planner.host import SavedSizes
from coati.runs.checkpoints import FILE_BYTES

BESIDE_WEIGHTS = 50 * 10**6  # bytes for an export's tokenizer, of which Gemma's takes 38 MB


class Room:
    """The disk space that a run needs. Creating one refuses a disk that is too small.

    The export's share is reserved until `release`, so a disk that others fill costs checkpoints, but not the model.
    """

    def __init__(self, folder: Path, config: TrainConfig, sizes: SavedSizes, steps: int, is_resumed: bool) -> None:
        """`steps` are those that remain."""
        self.folder, self.config = folder, config
        self.export = sum(sizes.exports) + BESIDE_WEIGHTS
        self.count = _checkpoints_at_once(config, steps)
        self.checkpoints = self.count * sizes.checkpoint
        keeps_best = isinstance(config, RLConfig) and config.eval_every and steps
        self.best = 2 * sizes.exports[0] if keeps_best else 0  # a better one is written before the last goes
        self._check_file_limit(min(max(sizes.exports), LARGEST_FILE), min(sizes.checkpoint, FILE_BYTES))
        self._check_free_space(replaces_checkpoints=is_resumed or config.overwrite)
        self._held: int | None = None
        self._reserve()

    def release(self) -> None:
        if self._held is not None:
            with suppress(OSError):
                os.ftruncate(self._held, 0)  # a forked process may have the file open too
            os.close(self._held)
            self._held = None

    def _check_file_limit(self, export_file: int, checkpoint_file: int) -> None:
        limit, _ = resource.getrlimit(resource.RLIMIT_FSIZE)
        largest = max(export_file, checkpoint_file if self.count else 0)
        if limit != resource.RLIM_INFINITY and limit < largest:
            problem = (
                f"The run saves files of {_shown(largest)}, but this process may write only {_shown(limit)} to one"
            )
            raise UserError(f"{problem}. Raise `ulimit -f`.")

    def _check_free_space(self, replaces_checkpoints: bool) -> None:
        usage = shutil.disk_usage(self.folder)
        earlier = self.folder.glob("checkpoints/*/*") if replaces_checkpoints else ()
        reused = min(self.checkpoints, sum(file.stat().st_size for file in earlier))
        needed = self.export + self.best + self.checkpoints - reused
        if usage.total and usage.free < needed:  # a mounted object store may report no size at all
            raise self._refusal(f"{_shown(usage.free)} are free, and the run needs {_shown(needed)}")

    def _reserve(self) -> None:
        """Hold the space in a file without a name, which goes with the process. Not every file system can do that."""
        try:
            self._held = os.open(self.folder, os.O_TMPFILE | os.O_WRONLY, 0o600)
            os.posix_fallocate(self._held, 0, self.export)
        except (AttributeError, OSError) as error:  # the former outside Linux
            self.release()
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise self._refusal(str(error.strerror)) from None

    def _refusal(self, problem: str) -> UserError:
        config, parts = self.config, [f"{_shown(self.export)} for the model"]
        parts += [f"{_shown(self.best)} for best/"] * bool(self.best)
        parts += [f"{_shown(self.checkpoints)} for checkpoints, of which {self.count} exist at once"] * bool(self.count)
        savings = {
            "--export_dtype bf16": config.export_dtype == "fp32",
            "a lower --keep_checkpoints": config.save_every and config.keep_checkpoints > 1,
            "--save_minutes 0, with which a crash loses more work": config.save_minutes and self.count,
        }
        less = ", or ".join(saving for saving, applies in savings.items() if applies)
        cure = "Free some disk, or choose another folder" + (f". To need less, give {less}" if less else "")
        return UserError(f"--save_path {self.folder} has no room: {problem} ({'; '.join(parts)}). {cure}.")


def _checkpoints_at_once(config: TrainConfig, steps: int) -> int:
    """The most that are on disk together. A new one is written before an old one goes."""
    asked = -(-steps // config.save_every) if config.save_every else int(config.need_optim_ckpt and steps > 0)
    timed = int(config.save_minutes > 0 and steps > 1 and config.save_every != 1)
    return min(config.keep_checkpoints, max(asked - 1, 0)) + timed + 1 if asked or timed else 0


def _shown(size: float) -> str:
    unit, scale = next((unit for unit in (("GB", 1e9), ("MB", 1e6)) if size >= unit[1]), ("kB", 1e3))
    return f"{size / scale:,.1f} {unit}"
