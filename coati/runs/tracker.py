"""Where a run's numbers go: the progress bar, its JSON Lines files, wandb and TensorBoard."""

import json
import logging
import math
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, cast

from tqdm import tqdm

from coati.config.secrets import without_secrets
from coati.errors import UserError, brief, require_extra
from coati.runs.disk import flush
from coati.runs.findings import findings
from coati.runs.folder import RunFolder
from coati.runs.samples import Rows, readable

log = logging.getLogger(__name__)

_ON_THE_BAR = ("loss", "reward_smoothed", "kl", "eval/accuracy", "time/tokens_per_second")
_FILES = ("metrics", "samples", "eval_samples")
_TABLE = ("step", "task", "group", "prompt", "reply", "reward", "advantage", "notes")
_EXIT_CODES = {"finished": 0, "stopped": 0, "interrupted": 255}  # the last is wandb's own for Ctrl-C


class Tracker:
    """Records a run's steps after `start`. Without a folder, as on all ranks but the first, it writes nothing."""

    def __init__(
        self, folder: RunFolder | None, start: int, total: int, dashboards: Sequence[str], interval: int
    ) -> None:
        self.folder, self.total, self.interval = folder, total, interval
        self.files = {name: Lines(folder.path / f"{name}.jsonl") for name in _FILES} if folder else {}
        earlier = {name: file.rewind(start, name == "metrics") for name, file in self.files.items() if start}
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
            tables = {name: rows for name, rows in zip(_FILES[1:], (samples, held_out_samples), strict=True) if rows}
            if tables:
                self._tell_dashboards(lambda dashboard: dashboard.log_samples(step, tables))
        with suppress(OSError):  # stderr may go to a file on a full disk
            self.bar.update()
        for finding in findings(self.history, self.folder.record["settings"]):
            level = logging.WARNING if finding.is_fault else logging.INFO
            self._say_once(finding.key, f"Episode {step}: {finding.message}", level)

    def flush(self) -> None:
        """Put every logged step on disk, as a checkpoint requires. Raises `OSError` if that fails."""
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

    def _tell_dashboards(self, tell: Callable[["Dashboard"], None]) -> None:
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


class Wandb:
    """A run on Weights & Biases. A resumed run goes on in the same one."""

    def __init__(self, folder: RunFolder, start: int) -> None:
        import wandb

        settings = folder.record["settings"]
        project = None if "WANDB_PROJECT" in os.environ else "coati"
        earlier = {"id": folder.record["wandb_id"], "resume": "allow"} if "wandb_id" in folder.record else {}
        arguments, sys.argv = sys.argv, list(map(without_secrets, sys.argv))  # wandb uploads the command line
        try:
            self.run = wandb.init(
                project=project, name=folder.path.name, config=settings, reinit="create_new", **earlier
            )
        except (wandb.errors.UsageError, wandb.errors.AuthenticationError) as error:
            raise UserError(
                f"wandb cannot start: {brief(error)}. Run `wandb login`, or set WANDB_MODE=offline."
            ) from None
        finally:
            sys.argv = arguments
        # wandb drops a step of its own that is logged again, as after a resume. So the run's step is a metric.
        self.run.define_metric("*", step_metric="step")
        folder.note(wandb_id=self.run.id)

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        self.run.log({**metrics, "step": step})

    def log_samples(self, step: int, tables: Mapping[str, Rows]) -> None:
        import wandb

        cells = {name: [_cells(step, sample) for sample in samples] for name, samples in tables.items()}
        self.run.log({name: wandb.Table(list(_TABLE), rows) for name, rows in cells.items()} | {"step": step})

    def close(self, status: str) -> None:
        self.run.finish(exit_code=_EXIT_CODES.get(status, 1))


class TensorBoard:
    def __init__(self, folder: RunFolder, start: int) -> None:
        self.path, self.start = folder.path / "tensorboard", start
        self.writer: Any = None  # opened late, once the folder is this run's

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self.writer = self.writer or SummaryWriter(str(self.path), purge_step=self.start + 1)
        for key, value in metrics.items():
            self.writer.add_scalar(key, value, step)

    def log_samples(self, step: int, tables: Mapping[str, Rows]) -> None:
        for name, samples in tables.items():
            blocks = (_code_block(zip(_TABLE, _cells(step, sample), strict=True)) for sample in samples)
            self.writer.add_text(name, "\n\n---\n\n".join(blocks), step)

    def close(self, status: str) -> None:
        if self.writer is not None:
            self.writer.close()


def _cells(step: int, sample: Mapping[str, Any]) -> list[Any]:
    """A sample's row under `_TABLE`. A column of wandb's holds one type, so the user's values go together, as text."""
    shown = readable(sample)
    shown["notes"] = "\n".join(f"{name}: {text}" for name, text in shown["notes"].items())
    shown = {name: text.encode(errors="replace").decode() for name, text in shown.items()}
    row = {**sample, **shown, "step": step}
    return [_finite_or_none(row.get(name)) for name in _TABLE]


def _code_block(fields: Iterable[tuple[str, Any]]) -> str:
    """TensorBoard renders Markdown. Text can close a fence, but it cannot leave a block whose lines are indented."""
    text = "\n".join(f"{name}: {value}" for name, value in fields if value not in (None, ""))
    return "\n".join(f"    {line}" for line in text.splitlines())


Dashboard = Wandb | TensorBoard
DASHBOARDS: dict[str, type[Dashboard]] = {"wandb": Wandb, "tensorboard": TensorBoard}


def dashboard_names(log_with: str | None, use_wandb: bool) -> list[str]:
    """The dashboards that these flags ask for. One that is unknown or not installed is refused."""
    names = sorted({*(log_with or "").replace(",", " ").split(), *["wandb"] * use_wandb} - {"none"})
    for name in names:
        if name not in DASHBOARDS:
            raise UserError(f"--log_with {name!r} is unknown. Choose wandb, tensorboard or wandb,tensorboard.")
    for name in names:
        require_extra(name, f"--log_with {name}")
    return names


class Lines:
    """A JSON Lines file with rows in the order of their `step`. What a full disk refuses is written with the next."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.written = 0  # bytes of whole lines
        self.waiting = b""

    def rewind(self, step: int, returns_rows: bool) -> list[dict[str, Any]]:
        """Go on after `step`, and return the rows up to there if asked to. The next write drops the others."""
        rows = []
        for line in self._lines():
            try:
                row = json.loads(line)
                if row["step"] > step or not line.endswith(b"\n"):
                    break
                if returns_rows:
                    rows.append({key: math.nan if value is None else value for key, value in row.items()})
            except (ValueError, LookupError, TypeError):
                if not line.endswith(b"\n"):  # the run was killed while writing it
                    break
            self.written += len(line)
        return rows

    def _lines(self) -> Iterator[bytes]:
        if self.path.exists():
            with open(self.path, "rb") as file:
                yield from file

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
    return json.dumps({key: _finite_or_none(value) for key, value in row.items()}, default=str)


def _finite_or_none(value: Any) -> Any:
    return None if isinstance(value, float) and not math.isfinite(value) else value
