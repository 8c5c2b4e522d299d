"""One global batch gives one result, whatever the strategy, the number of ranks and the micro-batch size."""

import json
import sys

import pytest

from tests.support.cases import CASES, RL
from tests.support.forks import on_ranks
from tests.support.runs import ROOT, free_port, read_rows, run
from tests.support.worker import with_small_tiles

EXACT = [
    "ddp",
    "fsdp",
    "colossalai_zero2",
    "colossalai_zero2_cpu",
    "deepspeed_zero1",
    "deepspeed_zero2",
    "deepspeed_zero3",
]
THROUGH_SHARDS = "--generation sharded --frozen_models shard"
ON_TWO = [
    *((case, strategy) for strategy in EXACT for case in CASES),
    *(("ppo", f"{name} --offload --frozen_models offload") for name in ("naive", "fsdp")),
    *(("sft", f"deepspeed_zero{stage} --offload") for stage in (1, 2, 3)),
    *((case, f"{name} {THROUGH_SHARDS}") for name in ("fsdp", "deepspeed_zero3") for case in ("ppo", "ppo-lora-bloom")),
]
GEMINI = [*((case, "colossalai_gemini --precision bf16") for case in CASES)]
GEMINI += [("ppo", f"colossalai_gemini --precision bf16 {THROUGH_SHARDS}")]


@pytest.fixture(scope="module")
def on_two(cases):
    on_ranks(2, with_small_tiles, [cases.command(case, label, 2) for case, label in ON_TWO + GEMINI])


@pytest.mark.parametrize(("case", "label"), ON_TWO)
def test_two_ranks_give_the_result_of_one_process(cases, on_two, case, label):
    cases.assert_matches_one_process(case, label, 2)


def have_the_same_replies(ours, theirs):
    same_entropy = ours["entropy"] == pytest.approx(theirs["entropy"], rel=2e-4)
    return same_entropy and ours["reward"] == pytest.approx(theirs["reward"], abs=5e-3)


@pytest.mark.parametrize(("case", "label"), GEMINI)
def test_gemini_follows_plain_bf16(cases, on_two, case, label):
    runs = cases.path(case, f"{label} on 2"), cases.alone(case, "naive --precision bf16")
    gaps = []
    for ours, theirs in zip(*(read_rows(path / "metrics.jsonl") for path in runs), strict=True):
        keys = ["ptx_loss"] if case.startswith(RL) else ["loss"]
        # A DPO loss is a small difference of large sums. On a single pair, plain bf16 is itself 0.8% from fp32.
        if case.startswith("dpo"):
            keys = ["grad_norm"] if theirs["step"] % 2 == 0 else ["loss", "grad_norm"]
        # Rounding in bf16 can tip a draw, and the value losses of different replies say nothing.
        if case.startswith("ppo") and have_the_same_replies(ours, theirs):
            keys.append("value_loss")
        gaps += [abs(ours[key] / theirs[key] - 1) for key in keys]
    print(f"\nparity | {label} on 2 | {case} | losses {max(gaps):.1e}")
    assert max(gaps) < 0.01  # as the README states


@pytest.mark.parametrize("ranks", [3, pytest.param(4, marks=pytest.mark.extra)])
def test_more_ranks_give_it_too(cases, ranks):
    on_ranks(ranks, with_small_tiles, [cases.command(case, "fsdp", ranks) for case in CASES])
    for case in CASES:
        cases.assert_matches_one_process(case, "fsdp", ranks)


@pytest.mark.parametrize(
    ("config", "strategy", "chosen"),
    [
        ("ddp", "accelerate", CASES),
        *(pytest.param(name, name, ["ppo"], marks=pytest.mark.extra) for name in ("deepspeed_zero3", "fsdp")),
    ],
)
def test_accelerate_launch_with_each_example_config(cases, tmp_path, config, strategy, chosen):
    label = f"accelerate # {config}.yaml"
    (tmp_path / "commands.json").write_text(json.dumps([cases.command(case, label, 2) for case in chosen]))
    launcher = [sys.executable, "-m", "accelerate.commands.launch", "--main_process_port", free_port()]
    example = ROOT / f"examples/accelerate/{config}.yaml"
    run(*launcher, "--config_file", example, ROOT / "tests/support/worker.py", tmp_path / "commands.json")
    for case in chosen:
        record = json.loads((cases.path(case, f"{label} on 2") / "run.json").read_text())
        assert (record["world_size"], record["settings"]["strategy"]) == (2, strategy)
        cases.assert_matches_one_process(case, label, 2)
