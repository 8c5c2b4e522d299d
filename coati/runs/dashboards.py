"""wandb and TensorBoard, each imported only when asked for."""

import os
import sys
from collections.abc import Mapping
from typing import Any, Protocol

from coati.config.secrets import without_secrets
from coati.errors import UserError, brief, require_extra
from coati.runs.folder import RunFolder

_EXIT_CODES = {"finished": 0, "stopped": 0, "interrupted": 255}  # the last is wandb's own for Ctrl-C


class Dashboard(Protocol):
    def log(self, step: int, metrics: Mapping[str, float]) -> None: ...

    def close(self, status: str) -> None:
        """`status` is that of run.json."""


class Wandb:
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

    def close(self, status: str) -> None:
        if self.writer is not None:
            self.writer.close()


DASHBOARDS: dict[str, type[Wandb | TensorBoard]] = {"wandb": Wandb, "tensorboard": TensorBoard}


def named_dashboards(log_with: str | None, use_wandb: bool) -> list[str]:
    names = sorted({*(log_with or "").replace(",", " ").split(), *["wandb"] * use_wandb} - {"none"})
    for name in names:
        if name not in DASHBOARDS:
            raise UserError(f"--log_with {name!r} is unknown. Choose wandb, tensorboard or wandb,tensorboard.")
    return names


def dashboard_names(log_with: str | None, use_wandb: bool) -> list[str]:
    """Checked to be installed."""
    names = named_dashboards(log_with, use_wandb)
    for name in names:
        require_extra(name, f"--log_with {name}")
    return names
