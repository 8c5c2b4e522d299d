"""`coati generate`, `coati eval` and `coati export`."""

import json
import os
from contextlib import closing, suppress

import coati
from coati.cli.command import Command
from coati.config.after import EvalConfig, ExportConfig, GenerateConfig
from coati.distributed.terminal import print_result


def _generate(config: GenerateConfig) -> None:
    from tqdm import tqdm

    from coati.tools.generate import stream

    prints = config.output is None and os.environ.get("RANK", "0") == "0"
    with suppress(BrokenPipeError), closing(stream(config)) as batches:  # as with `| head`
        for rows in batches:
            if prints and rows:
                with tqdm.external_write_mode():
                    print_result("\n".join(map(json.dumps, rows)))  # in ASCII, which no terminal obeys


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
