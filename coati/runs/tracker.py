import logging
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, cast

from tqdm import tqdm

from coati.errors import UserError, brief
from coati.runs.dashboards import DASHBOARDS, Dashboard
from coati.runs.disk import flush
from coati.runs.findings import findings
from coati.runs.folder import RunFolder
from coati.runs.lines import Lines

log = logging.getLogger(__name__)

_ON_THE_BAR = ("loss", "reward_smoothed", "kl", "eval/accuracy", "time/tokens_per_second")
_FILES = ("metrics", "samples", "eval_samples")

Rows = Sequence[Mapping[str, Any]]


class Tracker:
    """Records a run's steps after `start`. Without a folder, as on all ranks but the first, it writes nothing."""

    def __init__(
        self, folder: RunFolder | None, start: int, total: int, dashboards: Sequence[str], interval: int
    ) -> None:
        self.folder, self.total, self.interval = folder, total, interval
        self.files = {name: Lines(folder.path / f"{name}.jsonl") for name in _FILES} if folder else {}
        earlier = {name: file.rewind(start) for name, file in self.files.items() if start}
        self.history: list[dict[str, float]] = earlier.get("metrics", [])
        self.dashboards: dict[str, Dashboard] = {}
        self.reported: set[str] = set()
        for kind in dashboards if folder else ():
            with self._may_fail(kind):
                self.dashboards[kind] = DASHBOARDS[kind](cast(RunFolder, folder), start)
        name, pace = folder.record["command"] if folder else None, 0.2 if sys.stderr.isatty() else 10
        self.bar = tqdm(total=total, initial=start, desc=name, disable=not folder, mininterval=pace)

    def log(self, step: int, metrics: Mapping[str, float], samples: Rows = (), held_out_samples: Rows = ()) -> None:
        self.history.append({"step": step, **metrics})
        if self.folder is None:
            return
        self.folder.claim()
        for file, rows in zip(self.files.values(), ([metrics], samples, held_out_samples), strict=True):
            file.append({"step": step, **row} for row in rows)
        if step % self.interval == 0 or step == self.total or any(key.startswith("eval/") for key in metrics):
            shown = {key.removeprefix("time/"): metrics[key] for key in _ON_THE_BAR if key in metrics}
            self.bar.set_postfix(shown, refresh=False)
            self._tell_dashboards(lambda dashboard: dashboard.log(step, metrics))
        with suppress(OSError):  # stderr may go to a file on a full disk
            self.bar.update()
        for finding in findings(self.history, self.folder.record["settings"]):
            level = logging.WARNING if finding.is_fault else logging.INFO
            self._say_once(finding.key, f"Episode {step}: {finding.message}", level)

    def flush(self) -> None:
        """Before a checkpoint, whose steps must all be on record. Raises `OSError` if they are not."""
        for file in self.files.values():
            file.append()
            if file.waiting:
                raise OSError(f"{file.path.name} is behind")
            flush(file.path)

    def close(self) -> None:
        with suppress(OSError):
            self.bar.close()
        for file in self.files.values():
            if file.waiting:
                file.append()
        status = self.folder.record["status"] if self.folder else None
        self._tell_dashboards(lambda dashboard: dashboard.close(str(status)))

    def _tell_dashboards(self, tell: Callable[[Dashboard], None]) -> None:
        for name, dashboard in self.dashboards.items():
            with self._may_fail(name):
                tell(dashboard)

    @contextmanager
    def _may_fail(self, name: str) -> Iterator[None]:
        try:
            yield
        except UserError:
            raise
        except Exception as error:
            self._say_once(name, f"{name} failed ({brief(error)}). Training goes on, and so does metrics.jsonl.")

    def _say_once(self, key: str, message: str, level: int = logging.WARNING) -> None:
        if key not in self.reported:
            self.reported.add(key)
            log.log(level, "%s", message)
