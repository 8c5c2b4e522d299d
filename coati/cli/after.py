"""`coati generate`, `coati eval` and `coati export`."""

import json
import os
import sys
from contextlib import closing

import coati
from coati.cli.command import Command
from coati.config.after import EvalConfig, ExportConfig, GenerateConfig


def _generate(config: GenerateConfig) -> None:
    from tqdm import tqdm

    from coati.tools.generate import stream

    prints = config.output is None and os.environ.get("RANK", "0") == "0"
    try:
        with closing(stream(config)) as batches:
            for rows in batches:
                if prints and rows:
                    tqdm.write("\n".join(map(json.dumps, rows)))  # in ASCII, which no terminal obeys
                    sys.stdout.flush()
    except BrokenPipeError:  # as with `| head`; Python would fail again when it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _eval(config: EvalConfig) -> str:
    from coati.tools.evaluate.table import table

    result = coati.evaluate(config)
    return json.dumps(result) if config.json else table(result)


def _export(config: ExportConfig) -> str:
    return str(coati.export(config))


COMMANDS = {
    "generate": Command(GenerateConfig, _generate),
    "eval": Command(EvalConfig, _eval),
    "export": Command(ExportConfig, _export),
}
