"""Samples that were dropped because their environment or agent failed."""

import logging
from collections.abc import Sequence

from coati.errors import TrainingError

log = logging.getLogger(__name__)

MOST_DROPPED_IN_A_ROW = 16  # samples; and more than two prompts' worth, so that one bad row stops nothing


class FaultCounter:
    """It logs a task's dropped samples, and stops a run in which they keep coming."""

    def __init__(self) -> None:
        self.in_a_row = 0

    def count(self, faults: Sequence[str | None], group_size: int) -> None:
        """`faults` has an entry for each sample of all ranks, in their order."""
        most = max(MOST_DROPPED_IN_A_ROW, 2 * group_size + 1)
        for fault in faults:
            self.in_a_row = self.in_a_row + 1 if fault else 0
            if self.in_a_row >= most:
                raise TrainingError.on_every_rank(f"{most} samples in a row were dropped. Fix this first: {fault}.")
        if found := list(filter(None, faults)):
            log.warning("Dropped %d of %d samples. The first: %s.", len(found), len(faults), found[0])
