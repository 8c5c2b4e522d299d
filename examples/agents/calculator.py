"""A tool, and data on which a model learns to use it: see docs/first-agent.md.

python examples/agents/calculator.py FOLDER writes traces.jsonl, train.jsonl and test.jsonl there.
"""

import json
import random
import sys
from pathlib import Path

from transformers.utils import get_json_schema

WITH_TOOL = 0.35  # of the traces; the others guess


def multiply(a: int, b: int) -> int:
    """Multiply.

    Args:
        a: A number.
        b: A number.
    """
    return int(a) * int(b)


def problem(a: int, b: int) -> dict:
    return {"prompt": [{"role": "user", "content": f"What is {a} * {b}?"}], "answer": str(a * b)}


def trace(a: int, b: int, rng: random.Random) -> dict:
    if rng.random() < WITH_TOOL:
        call = {"type": "function", "function": {"name": "multiply", "arguments": {"a": a, "b": b}}}
        turns = [
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "name": "multiply", "content": str(a * b)},
            {"role": "assistant", "content": str(a * b)},
        ]
    else:
        turns = [{"role": "assistant", "content": str(round(a, -1) * round(b, -1))}]
    return {"messages": problem(a, b)["prompt"] + turns, "tools": [get_json_schema(multiply)]}


def write_data(folder: Path) -> None:
    rng = random.Random(0)
    pairs = rng.sample([(a, b) for a in range(100, 1000) for b in range(100, a + 1)], 1000)  # no pair twice
    pairs = [rng.sample(pair, 2) for pair in pairs]
    files = {
        "traces": [trace(a, b, rng) for a, b in pairs[:400]],
        "train": [problem(a, b) for a, b in pairs[400:900]],
        "test": [problem(a, b) for a, b in pairs[900:]],
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name, rows in files.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    write_data(Path(sys.argv[1]))
