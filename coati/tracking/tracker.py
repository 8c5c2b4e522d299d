import json
import math
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tqdm import tqdm

from coati.tracking.dashboards import DASHBOARDS, Dashboard
from coati.tracking.run_folder import RunFolder

_ON_THE_BAR = ("loss", "reward", "kl", "eval/accuracy")


class Tracker:
    """Records a run's steps. Without a folder, as on all ranks but the first, it writes nothing."""

    def __init__(self, folder: RunFolder | None, total: int, dashboards: Sequence[str] = (), interval: int = 1) -> None:
        self.folder = folder
        self.total = total
        self.interval = interval
        self.history: list[dict[str, float]] = []
        self.dashboards: list[Dashboard] = [DASHBOARDS[name](folder) for name in dashboards] if folder else []
        name = folder.record["command"] if folder else None
        self.bar = tqdm(total=total, desc=name, disable=not folder, mininterval=0.2 if sys.stderr.isatty() else 10)

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        self.history.append({"step": step, **metrics})
        self._append("metrics.jsonl", self.history[-1:])
        if step % self.interval == 0 or step == self.total or any(key.startswith("eval/") for key in metrics):
            self.bar.set_postfix({key: metrics[key] for key in _ON_THE_BAR if key in metrics}, refresh=False)
            for dashboard in self.dashboards:
                dashboard.log(step, metrics)
        self.bar.update()

    def log_samples(self, step: int, samples: Iterable[Mapping[str, Any]]) -> None:
        self._append("samples.jsonl", ({"step": step, **sample} for sample in samples))

    def close(self) -> None:
        self.bar.close()
        for dashboard in self.dashboards:
            dashboard.close()

    def _append(self, name: str, rows: Iterable[Mapping[str, Any]]) -> None:
        if self.folder is not None:
            self.folder.claim()
            with open(self.folder.path / name, "a", encoding="utf-8") as file:
                file.writelines(json_line(row) + "\n" for row in rows)


def json_line(row: Mapping[str, Any]) -> str:
    """Strict JSON, which has no NaN: a number that is not finite becomes null."""
    return json.dumps({k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in row.items()})
