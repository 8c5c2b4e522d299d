"""Small data sets, and ways to run coati and read what it wrote."""

import hashlib
import json
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from coati.assembly.builders import spec_of
from coati.distributed.workers import torchrun_here
from coati.distributed.world import World
from coati.embedded import helpdesk
from coati.models import Source
from coati.strategies import StrategyOptions, create_strategy

ROOT = Path(__file__).parents[2]
PUBLIC_DATA = ROOT.parent / "shared" / "data"

ANSWERS = helpdesk.sft_rows(11)
PAIRS = helpdesk.pair_rows(held_out=True)[:11]
PROMPTS = [{"prompt": " ".join(row["instruction"].split()[: 2 + i])} for i, row in enumerate(ANSWERS[:7])]


def count_vowels(prompts, completions, **columns):
    return [sum(map(text.count, "aeiou")) / 4 for text in completions]


def hash_tokens(completion_ids, **columns):
    """It ties only replies that are the same."""
    return [hash(tuple(tokens)) % 1000 / 1000 for tokens in completion_ids]


def engine_of(kind, folder, *arguments, optimizer=None, precision="fp32", budget=None, strategy="naive"):
    source = Source.open(folder, "--pretrain")
    source = source.as_classifier() if "SequenceClassification" in source.config.architectures[0] else source
    return create_strategy(strategy, World(), StrategyOptions(precision, budget)).prepare(
        spec_of(kind, source, *arguments), optimizer
    )


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_rows(path):
    return [json.loads(line, parse_constant=pytest.fail) for line in path.read_text().splitlines()]


def flags(**settings):
    return [text for name, value in settings.items() for text in (f"--{name}", str(value))]


def run(*command, check=True, timeout=900, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=timeout, **options)
    assert not check or done.returncode == 0, done.stdout[-3000:] + done.stderr[-6000:]
    return done


def torchrun(ranks, *command, **options):
    return run(sys.executable, *torchrun_here(ranks), *command, **options)


def run_on_ranks(ranks, commands, folder):
    """Many coati commands in one launch, because starting the processes costs more than the training."""
    (folder / "commands.json").write_text(json.dumps(commands))
    return torchrun(ranks, ROOT / "tests/support/worker.py", folder / "commands.json", timeout=900)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def outcome(folder):
    """All that a run left, timings aside, to compare bit for bit."""
    weights = [file for file in folder.rglob("*.safetensors") if "checkpoints" not in file.parts]
    found = {str(file.relative_to(folder)): hashlib.sha256(file.read_bytes()).hexdigest() for file in weights}
    for file in folder.glob("*.jsonl"):
        found[file.name] = [{k: v for k, v in row.items() if not k.startswith("time/")} for row in read_rows(file)]
    assert "model.safetensors" in found and found["metrics.jsonl"]
    return found
