"""Apart from the checkpoints, so that reading a run needs no torch."""

import os
from contextlib import suppress
from pathlib import Path


def flush(*paths: Path) -> None:
    """Wait until these files and folders would survive a power cut."""
    for path in paths:
        if path.is_file():
            with open(path, "ab") as file:
                os.fsync(file.fileno())
            continue
        with suppress(OSError):  # not every system can do it for a folder
            descriptor = os.open(path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
