import os
import re
import runpy
import subprocess
import sys
import time

import psutil
import pytest

from tests.support.runs import ROOT, run

SCRIPT = ROOT / "scripts" / "gpu_check.py"
ABSENT = ("datasets", "trl", "hypothesis", "deepspeed", "colossalai", "ray", "vllm", "wandb", "bitsandbytes")


@pytest.fixture(scope="module")
def script():
    return runpy.run_path(str(SCRIPT))


def test_the_gpu_check_runs_on_a_cpu_with_only_the_core_libraries(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({ABSENT}))")
    variables = os.environ | {"PYTHONPATH": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, SCRIPT, "--rehearse", "--minutes", "30", "--output", "logs"]
    done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    rows = re.findall(r"(?m)^(\S.*?) +(ok|skipped) +\d+ s  (.*)", done.stdout)
    assert [status for _, status, _ in rows] == ["skipped"] * 3 + ["ok"] * 3 + ["skipped"] * 3
    assert [name for name, _, details in rows if "s an iteration" in details] == ["gpu-1b", "gpu-gpt2", "gpu-grpo"]
    assert all(re.fullmatch(r"\d+ skipped", details) for _, _, details in rows[:3])
    assert (tmp_path / "logs" / "table.txt").read_text() in done.stdout


def test_the_gpu_check_goes_on_past_failures(script, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "executable", "false")
    rows = script["check"](60, tmp_path, [], None)
    assert [row.status for row in rows] == ["FAILED"] * 6 + ["skipped"] * 3


def test_a_check_that_runs_over_is_ended_with_its_children(script, tmp_path, monkeypatch):
    (slow := tmp_path / "slow").write_text("#!/bin/sh\nsleep 100 &\necho $!\nwait\n")
    slow.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(slow))
    row = script["run"]("slow", [], 2, tmp_path, script["read_timing"])
    assert row.status == "TIMED OUT"
    for _ in range(100):
        if not any(each.pid == int(row.details) and each.info["cmdline"] for each in psutil.process_iter(["cmdline"])):
            return
        time.sleep(0.1)
    pytest.fail("the child lives on")


def test_the_table_shows_what_the_gpu_tests_measured(script):
    output = "peak | sft | plan +3.2%\npeak | ppo | plan -11.0%\nlearned | from 20% to 90%\n1 failed, 2 passed in 3s"
    row = script["read_tests"](script["Row"]("tests", "FAILED", 3, output.splitlines()[-1]), output)
    assert row[1:4] == ("FAILED", 3, "1 failed, 2 passed; from 20% to 90%; the plan is off by -11% to +3%")


def test_trl_does_the_same_work_as_coati():
    pytest.importorskip("trl")
    program = """
from time_trl import BenchConfig, Tuning, time_trl
from coati.tools.bench import bench

for workload in ("cpu-agent", "cpu-dpo", "cpu-sft"):
    config = BenchConfig(workload=workload, shape="tiny-llama", precision="fp32", max_input_len=12, iterations=2)
    ours, theirs = bench(config), time_trl(config, Tuning(2))
    assert len(theirs["iteration_seconds"]) == 2
    if workload == "cpu-agent":
        assert ours["response_length"] == theirs["response_length"] == 3 * 24
    else:
        assert sum(ours["iteration_tokens"]) == sum(theirs["iteration_tokens"])
"""
    run(sys.executable, "-c", program, cwd=ROOT / "benchmarks")
