"""A run's folder, and where its numbers go: the progress bar, metrics.jsonl, wandb and TensorBoard."""

from coati.runs.folder import RunFolder
from coati.runs.lines import json_line
from coati.runs.tracker import Tracker

__all__ = ["RunFolder", "Tracker", "json_line"]
