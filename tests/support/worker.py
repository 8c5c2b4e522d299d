"""scripts/run_commands.py with small tiles in the output head, so that ranks differ in how many they have."""

import runpy
from pathlib import Path

from coati.cli import main
from coati.models import heads


def with_small_tiles(commands):
    heads.tile_width = lambda rows, device: 100 + 3 * rows
    heads.KEPT_LOGITS = 5000
    for command in commands:
        main(command)


if __name__ == "__main__":
    with_small_tiles([])
    runpy.run_path(str(Path(__file__).parents[2] / "scripts/run_commands.py"))
