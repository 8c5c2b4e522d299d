"""A run's JSON Lines files."""

import json
import logging
import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from coati.errors import brief

log = logging.getLogger(__name__)


class Lines:
    """Rows in the order of their `step`. What cannot be written now, say on a full disk, is written with the next."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.written = 0  # bytes of whole lines
        self.waiting = b""

    def rewind(self, step: int) -> list[dict[str, Any]]:
        """Go on after `step`, and return the rows up to there. The next write drops the others."""
        rows = []
        for line in self.path.read_bytes().splitlines(keepends=True) if self.path.exists() else ():
            try:
                row = json.loads(line)
                if row["step"] > step or not line.endswith(b"\n"):
                    break
                rows.append({key: math.nan if value is None else value for key, value in row.items()})
            except (ValueError, LookupError, TypeError):
                if not line.endswith(b"\n"):  # the run was killed while writing it
                    break
            self.written += len(line)
        return rows

    def append(self, rows: Iterable[Mapping[str, Any]] = ()) -> None:
        was_behind = bool(self.waiting)
        self.waiting += "".join(json_line(row) + "\n" for row in rows).encode()
        if not self.waiting and not self.path.exists():
            return
        try:
            with open(self.path, "ab") as file:
                file.truncate(kept := min(self.written, file.tell()))
                file.write(self.waiting)
            self.written, self.waiting = kept + len(self.waiting), b""
        except OSError as error:
            if not was_behind:
                log.warning("%s cannot be written (%s). Its lines are kept until it can.", self.path, brief(error))


def json_line(row: Mapping[str, Any]) -> str:
    """Strict JSON, which has no NaN: a number that is not finite becomes null."""
    return json.dumps(
        {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in row.items()}, default=str
    )
