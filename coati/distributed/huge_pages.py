"""Ask Linux for huge pages. Mapping each large tensor 4 KiB at a time costs a CPU run a tenth of its time."""

import os
from contextlib import suppress
from pathlib import Path

_POLICY = Path("/sys/kernel/mm/transparent_hugepage/enabled")


def ask_for_huge_pages() -> None:
    """Call this early, because torch reads the variable only once, when it makes its first tensor."""
    with suppress(OSError):
        if "[madvise]" in _POLICY.read_text():
            os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
