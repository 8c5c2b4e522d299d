"""What surrounds a training loop: the run's folder, its logs, its checkpoints and its export. Start at `run.py`."""

from coati.runs.tracker import json_line as json_line
