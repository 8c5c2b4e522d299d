"""What Slurm, Accelerate and wandb hand to a run, or expect of it. The GPUs here are stand-ins."""

import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

import coati
from coati.cli.parser import parse
from coati.distributed.slurm import as_torchrun, assign_gpus
from coati.distributed.world import World
from coati.runs.tracker import Wandb
from coati.strategies import StrategyOptions
from coati.strategies.accelerate import delegate
from tests.support.runs import ROOT, free_port, run

STEP = {"SLURM_JOB_ID": "7", "SLURM_STEP_NODELIST": "127.0.0.1", "SLURM_STEP_NUM_TASKS": "2"}


@pytest.mark.parametrize(
    ("seen", "indices"),
    [
        pytest.param(["a", "b", "c"], [0, 0, 0], id="bound"),
        pytest.param(["ab", "ab", "cd", "cd"], [0, 1, 0, 1], id="unbound on two hosts"),
        pytest.param(["ab", "cd"], [0, 0], id="two each"),
        pytest.param(["ab", "a"], [1, 0], id="overlapping"),
        pytest.param(["a", "a"], None, id="too few"),
        pytest.param(["a", ""], None, id="one has none"),
    ],
)
def test_each_rank_gets_a_gpu_of_its_own_among_those_it_sees(seen, indices):
    assert assign_gpus(seen) == indices


def test_a_host_with_fewer_tasks_counts_its_own():
    task = STEP | {"SLURM_PROCID": "0", "SLURM_LOCALID": "0", "SLURM_STEP_TASKS_PER_NODE": "4(x2),3"}
    assert [as_torchrun(task | {"SLURM_NODEID": node})["LOCAL_WORLD_SIZE"] for node in "012"] == ["4", "4", "3"]


TASK = """
import os, time, types, torch
from coati.distributed import world as module
from coati.distributed.watchdog import watched

start, rank = module.start_process_group, int(os.environ["SLURM_PROCID"])
module.start_process_group = lambda with_nccl: start(False)
torch.cuda.set_device = lambda device: None
for seen in (["a", "b"][rank], "ab", "a"):
    torch.cuda.device_count = lambda: len(seen)
    torch.cuda.get_device_properties = lambda index: types.SimpleNamespace(uuid=seen[index])
    module._all_ranks.cache_clear()
    print(module.World.join().device, flush=True)
with watched(module.World.join()):
    module.World.join(timeout=1)
    time.sleep(600 * rank)
"""


def test_slurms_tasks_agree_on_gpus_and_a_timeout_holds_once_they_have_joined():
    shared = os.environ | STEP | {"SLURM_STEP_TASKS_PER_NODE": "2", "MASTER_PORT": str(free_port())}

    def task(rank):
        own = {"SLURM_PROCID": rank, "SLURM_LOCALID": rank, "SLURM_GPUS_PER_TASK": "1"}
        return run(sys.executable, "-c", TASK, env=shared | own, check=False, timeout=200)

    first, second = ThreadPoolExecutor(2).map(task, "01")
    assert [first.stdout.split(), second.stdout.split()] == [["cuda:0", "cuda:0", "cpu"], ["cuda:0", "cuda:1", "cpu"]]
    for done in (first, second):
        assert done.returncode == 1 and "raise --distributed_timeout" in done.stderr


def test_the_example_job_goes_on_when_it_is_requeued(tmp_path):
    (srun := tmp_path / "srun").write_text('#!/bin/sh\nshift 2\necho "$@"')
    srun.chmod(0o755)
    script, environment = ROOT / "examples/slurm.sbatch", {"PATH": f"{tmp_path}:{os.environ['PATH']}", **STEP}
    usual, own = (
        parse(run("bash", script, *flags, env=environment).stdout.split())[1] for flags in ([], ["--save_path=mine"])
    )
    assert (usual.save_path, usual.resume, own.save_path) == ("runs/ppo-7", True, "mine") and usual.save_every
    for asked in ("signal=TERM@", "cpus-per-task=", "mem="):
        assert f"\n#SBATCH --{asked}" in script.read_text()


def test_accelerates_use_cpu_keeps_a_run_off_the_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    for use_cpu, device in (("False", "cuda"), ("True", "cpu")):
        monkeypatch.setenv("ACCELERATE_USE_CPU", use_cpu)
        assert World.join().device.type == device


@pytest.mark.parametrize("in_file", [False, True])
def test_accelerates_offload_param_device_is_read(monkeypatch, tmp_path, messages, in_file):
    def delegated(stage, device):
        settings = {"ZERO_STAGE": str(stage), "OFFLOAD_PARAM_DEVICE": device}
        if in_file:
            zero = {"stage": stage, "offload_param": {"device": device}}
            (file := tmp_path / "ds.json").write_text(json.dumps({"zero_optimization": zero}))
            settings = {"CONFIG_FILE": str(file)}
        for name, value in settings.items():
            monkeypatch.setenv(f"ACCELERATE_DEEPSPEED_{name}", value)
        name, options = delegate(StrategyOptions())
        return name, options.offload

    monkeypatch.setenv("ACCELERATE_USE_DEEPSPEED", "true")
    assert [delegated(3, "none"), delegated(2, "cpu")] == [("deepspeed_zero3", False), ("deepspeed_zero2", False)]
    assert "offload_param_device" not in messages.text
    assert delegated(3, "cpu") == ("deepspeed_zero3", True) and "keeps its working shards" in messages.text
    with pytest.raises(coati.UserError, match="offload to cpu or none"):
        delegated(3, "nvme")


def test_wandb_keeps_a_step_that_is_made_again(tmp_path, wandb_runs):
    import wandb
    from wandb.proto.wandb_internal_pb2 import MetricRecord

    folder = SimpleNamespace(record={"settings": {}}, path=tmp_path, note=lambda **facts: None)
    dashboard = Wandb(folder, 0)
    for step, loss in ((1, 0.5), (2, 0.25), (3, 0.125), (2, 0.75)):  # as after a resume from step 1
        dashboard.log(step, {"loss": loss})
    assert (dashboard.run.summary["step"], dashboard.run.summary["loss"], dashboard.run.step) == (2, 0.75, 4)
    dashboard.close("finished")
    wandb.teardown()  # older releases write the file only now
    [file] = wandb_runs()
    assert MetricRecord(glob_name="*", step_metric="step").SerializeToString() in file.read_bytes()
