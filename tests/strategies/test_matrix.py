"""Every family trains under every strategy, and test_ci.sh picks its GPUs and reports its cells."""

import os
import sys
from itertools import product

import pytest

from coati.strategies.registry import STRATEGIES
from tests.support.models import plain_classifier, plain_lm
from tests.support.runs import PAIRS, PROMPTS, ROOT, flags, read_rows, run, run_on_ranks, write_rows

CELLS = list(product(["gpt2", "bloom", "opt", "llama", "roberta", "deberta"], STRATEGIES))


def precision_of(strategy):
    return "bf16" if strategy == "colossalai_gemini" else "fp32"


@pytest.fixture(scope="module")
def matrix(tmp_path_factory):
    folder = tmp_path_factory.mktemp("matrix")
    prompts, pairs = write_rows(folder / "prompts.jsonl", PROMPTS), write_rows(folder / "pairs.jsonl", PAIRS[:4])
    ppo = [
        "ppo",
        *flags(prompt_dataset=prompts, num_episodes=1, num_update_steps=1, experience_batch_size=2, max_new_tokens=3),
    ]
    commands = [
        [
            *(["reward", "--dataset", str(pairs)] if family == "deberta" else ppo),
            *flags(
                model=family, strategy=strategy, precision=precision_of(strategy), save_path=folder / family / strategy
            ),
        ]
        for family, strategy in CELLS
    ]
    assert "naive is for one process" in run_on_ranks(2, commands, folder).stderr
    return folder


@pytest.mark.parametrize(("family", "strategy"), CELLS)
def test_a_family_trains_under_a_strategy_as_it_does_under_ddp(matrix, family, strategy):
    (plain_classifier if family == "deberta" else plain_lm)(matrix / family / strategy)
    [got], [wanted] = (read_rows(matrix / family / name / "metrics.jsonl") for name in (strategy, "ddp"))
    assert got["grad_norm"] > 0
    if precision_of(strategy) == "fp32":
        keys = [key for key in wanted if key.endswith("grad_norm")]
        assert [got[key] for key in keys] == pytest.approx([wanted[key] for key in keys], rel=1e-4)


def ci_script(*words, **environment):
    inherited = {key: value for key, value in os.environ.items() if key != "CUDA_VISIBLE_DEVICES"}
    return run(ROOT / "test_ci.sh", *words, env={**inherited, "PYTHON": sys.executable, **environment}, check=False)


@pytest.mark.parametrize(
    ("used", "allowed", "picked"),
    [
        ([900, 10, 8000, 0, 70, 10], None, "3,1,5,4"),
        ([900, 10, 8000, 0, 70, 10], "0,2,4", "4,0,2"),
        ([900, 10, 8000], "GPU-b,2", "1,2"),
        ([5], None, "0"),
        ([5, 5], "", "none"),
        ([5, 5], "-1", "none"),
        (None, None, "none"),
    ],
)
def test_the_least_used_gpus_are_picked(tmp_path, used, allowed, picked):
    lines = "".join(f"echo '{memory}, {i}, GPU-{'abcdef'[i]}123'\n" for i, memory in enumerate(used or []))
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\n" + (lines or "echo 'NVIDIA-SMI has failed'; exit 9\n"))
    (tmp_path / "nvidia-smi").chmod(0o755)
    visible = {} if allowed is None else {"CUDA_VISIBLE_DEVICES": allowed}
    first, *cells = ci_script("--list", PATH=f"{tmp_path}:{os.environ['PATH']}", **visible).stdout.splitlines()
    assert first == f"GPUs: {picked}" and len(cells) == 44


@pytest.mark.extra
def test_a_failed_cell_fails_the_script_and_the_later_cells_still_run(tmp_path):
    pattern = "^ppo/gpt2/ddp|reward/roberta/log_sig"
    done = ci_script(pattern, PROMPT_PATH="missing.jsonl", TMPDIR=str(tmp_path), CUDA_VISIBLE_DEVICES="")
    rows = [line.split() for line in done.stdout.splitlines() if "/" in line]
    assert rows == [["ppo/gpt2/ddp", "FAILED"], ["reward/roberta/log_sig/hh-rlhf", "ok"]]
    assert done.returncode == 1 and "missing.jsonl: there is no such file" in done.stderr
    assert not list(tmp_path.rglob("*.jsonl")), "it cleans up"
