"""Memory falls as each strategy promises. benchmarks/memory.py does the measuring, on four ranks."""

import json

import pytest

from tests.support.runs import ROOT, torchrun

pytestmark = pytest.mark.extra  # tests/planner checks the same bytes on two ranks

# Bytes for each parameter on one of four ranks: weights with their masters, gradients, and Adam's state.
PROMISES = {
    "ddp": (4, 4 + 4, 8),  # the gradients that a step accumulates, and the buckets that it sends them in
    "accelerate": (4, 4 + 4, 8),
    "deepspeed_zero1": (4 + 1, 4, 2),
    "deepspeed_zero2": (4 + 1, 1, 2),
    "colossalai_zero2": (4 + 1, 1, 2),
    "colossalai_zero2_cpu": (4 + 1, 1, 2),
    "fsdp": (1, 1, 2),
    "deepspeed_zero3": (1, 1, 2),
    "colossalai_gemini": (0.5 + 1, 0.5, 2),
}
BUFFERS = 0.6  # communication buckets, and the unused ends of Gemini's chunks


@pytest.fixture(scope="module")
def measured():
    done = torchrun(4, ROOT / "benchmarks/memory.py")
    print(done.stdout)
    return {row["case"]: row for row in map(json.loads, done.stdout.splitlines())}


@pytest.mark.parametrize("strategy", PROMISES)
def test_bytes_on_each_rank(measured, strategy):
    for kind, promised in zip(("weights", "gradients", "optimizer"), PROMISES[strategy], strict=True):
        assert 0.95 * promised <= measured[strategy]["measured"][kind] <= promised + BUFFERS, kind


@pytest.mark.parametrize("case", ["fsdp", "ddp,lora"])
def test_loading_saving_resuming_and_exporting_add_less_than_one_bf16_copy(case, tmp_path):
    done = torchrun(4, ROOT / "benchmarks/memory.py", case, "--host", tmp_path, "--layers", 8)
    print(done.stdout)
    peaks = json.loads(done.stdout)
    assert max(peaks[stage] for stage in ("loading", "saving", "resuming", "exporting")) <= peaks["training"] + 1
