"""A run's folder, and where its numbers go: the progress bar, metrics.jsonl, wandb and TensorBoard."""

from coati.tracking.lines import json_line
from coati.tracking.run_folder import RunFolder
from coati.tracking.tracker import Tracker

__all__ = ["RunFolder", "Tracker", "json_line"]
