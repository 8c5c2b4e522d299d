"""Run each command in a JSON list, as one of torchrun's ranks."""

import json
import sys
from pathlib import Path

from coati.cli import main

for arguments in json.loads(Path(sys.argv[1]).read_text()):
    main(arguments)
