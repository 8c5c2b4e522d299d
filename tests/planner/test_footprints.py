"""What the plan says that each strategy holds, against the tensors that benchmarks/memory.py finds on two ranks."""

import json

import pytest

from coati.strategies.registry import STRATEGIES
from tests.support.runs import ROOT, torchrun

BUILT_IN = [name for name, kind in STRATEGIES.items() if kind.__module__.startswith("coati.")]
CASES = [
    *(f"{name},bf16" for name in BUILT_IN),
    *("fsdp,bf16,lora", "deepspeed_zero3,lora", "ddp,bf16,lora,4bit", "shard,bf16", "replicate,8bit"),
]


@pytest.fixture(scope="module")
def rows():
    done = torchrun(2, ROOT / "benchmarks/memory.py", *CASES, timeout=300)
    print(done.stdout)
    return {row["case"]: row for row in map(json.loads, done.stdout.splitlines())}


@pytest.mark.parametrize("case", CASES)
def test_model_and_optimizer_bytes_are_within_2_percent(rows, case):
    measured, planned = dict(rows[case]["measured"]), rows[case]["planned"]
    gradients = measured.pop("gradients", 0)
    assert {kind: planned[kind] for kind in measured} == pytest.approx(measured, rel=0.02)
    # Some engines still hold the gradients that they sent last.
    assert 0.98 * planned.get("gradients", 0) <= gradients <= planned.get("gradients", 0) + planned["reducing"]
