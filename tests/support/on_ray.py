"""Runs coati commands on a Ray cluster of its own, and notes how each ended. Start it only by the `on_ray` fixture."""

import json
import os
import socket
import sys
from pathlib import Path

import ray

import coati
from coati.cli.commands import COMMANDS
from coati.cli.parser import parse

assert [name for _, name in socket.if_nameindex()] == ["lo"], "Ray would contact cloud metadata addresses"
os.environ["LAUNCHER"] = str(os.getpid())
ray.init(num_cpus=8, object_store_memory=2**28, include_dashboard=False)
endings = {}
for name, words in json.loads(Path(sys.argv[1]).read_text()).items():
    try:
        command, config = parse(words)
        result = COMMANDS[command].run(config)
        endings[name] = result if COMMANDS[command].has_result else None
    except (coati.UserError, coati.TrainingError, SystemExit) as error:
        endings[name] = f"{type(error).__name__}: {error}"
Path(sys.argv[2]).write_text(json.dumps(endings))
