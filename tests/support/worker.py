"""scripts/run_commands.py with small tiles in the output head, so that ranks differ in how many they have."""

import runpy
from pathlib import Path

from coati.models import heads

heads.tile_width = lambda rows, device: 100 + 3 * rows
heads.KEPT_LOGITS = 5000
runpy.run_path(str(Path(__file__).parents[2] / "scripts/run_commands.py"))
