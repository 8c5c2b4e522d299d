"""Run each coati command in a JSON list, as one of several ranks. Starting ranks costs more than a tiny run does."""

import json
import sys
from pathlib import Path

from coati.cli import main

for arguments in json.loads(Path(sys.argv[1]).read_text("utf-8")):
    main(arguments)
