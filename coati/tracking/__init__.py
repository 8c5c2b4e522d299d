"""A run's folder, and where its numbers go: the progress bar, metrics.jsonl, wandb and TensorBoard."""

from coati.tracking.run_folder import RunFolder
from coati.tracking.tracker import Tracker, json_line

__all__ = ["RunFolder", "Tracker", "json_line"]
