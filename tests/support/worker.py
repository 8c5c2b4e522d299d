"""scripts/run_commands.py with small chunks in the output head, so that ranks differ in how many they have."""

import runpy
from pathlib import Path

from coati.models import heads

heads.rows_per_head_call = lambda *_: 16
runpy.run_path(str(Path(__file__).parents[2] / "scripts/run_commands.py"))
