import json

from coati.cli.command import Command
from coati.config.bench import BenchConfig


def _bench(config: BenchConfig) -> str:
    from coati.tools.bench import bench, table

    result = bench(config)
    return json.dumps(result) if config.json else table(result)


COMMANDS = {"bench": Command(BenchConfig, _bench)}
