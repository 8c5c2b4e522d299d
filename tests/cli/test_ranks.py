"""How processes find out that they are ranks, and how they reach and wait for each other."""

import os
import pty
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import psutil
import pytest
import torch

import coati
from coati.cli.commands import COMMANDS
from coati.cli.parser import parse
from coati.distributed import process_group, world
from coati.distributed.cluster import _set_environment
from coati.distributed.slurm import as_torchrun, is_one_of_several
from tests.support.forks import on_ranks
from tests.support.runs import ANSWERS, free_port, run, torchrun, write_rows

STEP = {"JOB_ID": 7, "STEP_NUM_TASKS": 4, "STEP_TASKS_PER_NODE": 4, "STEP_NODELIST": "localhost"}
TASK = {f"SLURM_{name}": str(value) for name, value in (STEP | {"PROCID": 0, "LOCALID": 0}).items()}
ASK = "from coati.distributed.slurm import is_one_of_several; print(is_one_of_several())"


def test_an_interactive_shell_is_no_rank_but_a_step_that_it_starts_is():
    """Slurm 22.05 gives both SLURM_PTY_PORT. Only the shell, which is the first step's task, has a terminal."""
    controller, terminal = pty.openpty()
    attached = ["sh", "-c", f"exec sleep 60 <{os.ttyname(terminal)}"]
    shell, task = (subprocess.Popen(words, start_new_session=True) for words in (attached, ["sleep", "60"]))
    try:
        while psutil.Process(shell.pid).name() != "sleep":
            pass
        inherited = TASK | {"SLURM_PTY_PORT": "34287"}
        assert as_torchrun(inherited | {"SLURM_TASK_PID": str(shell.pid)}) == {}
        assert as_torchrun(inherited | {"SLURM_TASK_PID": str(task.pid)})["WORLD_SIZE"] == "4"
    finally:
        for process in (shell, task):
            process.kill()
            process.wait()
        os.close(controller)
        os.close(terminal)


def test_the_command_of_rays_symmetric_run_is_no_rank():
    launcher = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {ASK!r}])"
    answers = [run(sys.executable, "-c", launcher, word, env=os.environ | TASK) for word in ("symmetric-run", "other")]
    assert [answer.stdout.strip() for answer in answers] == ["False", "True"]


def test_a_ray_worker_is_no_task_of_the_step_that_started_ray():
    os.environ.update(TASK)
    _set_environment({}, os.getcwd(), {})
    assert not is_one_of_several()


@pytest.mark.parametrize(
    ("variables", "toward_first_host", "chosen"),
    [
        ({}, "10.1.0.2", "ib0"),
        ({}, "127.0.1.1", "eth0"),  # the first host's own name often resolves to this
        ({"NCCL_SOCKET_IFNAME": "ib"}, "10.0.0.2", "ib0"),
        ({"NCCL_SOCKET_IFNAME": "=eth01"}, "10.0.0.2", "eth01"),
        ({"NCCL_SOCKET_IFNAME": "^lo,docker,eth"}, "10.0.0.2", "ib0"),
        ({"NCCL_SOCKET_IFNAME": "^=lo,docker0,eth0"}, "10.0.0.2", "eth01"),
        ({"GLOO_SOCKET_IFNAME": "eth0"}, "10.1.0.2", None),
        ({"LOCAL_WORLD_SIZE": "4"}, "10.1.0.2", None),
    ],
)
def test_gloo_binds_an_interface_that_other_hosts_reach(monkeypatch, variables, toward_first_host, chosen):
    addresses = {"lo": "127.0.0.1", "docker0": "172.17.0.1", "down0": "10.3.0.2"}
    addresses |= {"eth0": "10.0.0.2", "eth01": "10.2.0.2", "ib0": "10.1.0.2"}
    entries = {name: [SimpleNamespace(family=socket.AF_INET, address=own)] for name, own in addresses.items()}
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: entries)
    monkeypatch.setattr(psutil, "net_if_stats", lambda: {n: SimpleNamespace(isup=n != "down0") for n in addresses})
    monkeypatch.setattr(process_group, "_address_toward", lambda host: toward_first_host)
    two_hosts = {"WORLD_SIZE": "4", "LOCAL_WORLD_SIZE": "2", "MASTER_ADDR": "first"}
    assert process_group.gloo_interface(two_hosts | variables) == chosen


@pytest.mark.parametrize(("backends", "device"), [("cuda:nccl", "meta"), ("cpu:gloo,cuda:nccl", "cpu")])
def test_ranks_meet_on_their_device_in_a_group_that_has_only_nccl(monkeypatch, backends, device):
    reduced = []

    def all_reduce(tensor, async_op):
        reduced.append(tensor.device.type)
        return SimpleNamespace(is_completed=lambda: True, wait=lambda: None)

    monkeypatch.setattr(torch.distributed, "get_backend_config", lambda: backends)
    monkeypatch.setattr(torch.distributed, "all_reduce", all_reduce)
    world.World(0, 2, torch.device("meta")).meet()
    assert reduced == [device]


def test_a_rank_that_waits_at_the_start_says_so(tmp_path):
    program = "from coati.distributed import process_group as g; g.QUIET_SECONDS = 0.1; g.start_process_group(False)"
    group = os.environ | {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port := free_port())}
    command = [sys.executable, "-c", program]
    with subprocess.Popen(command, env=group | {"RANK": "0"}, stderr=subprocess.PIPE, text=True) as first:
        said = next(line for line in first.stderr if line.startswith("coati: "))
        ThreadPoolExecutor(1).submit(first.stderr.read)
        run(*command, env=group | {"RANK": "1"}, check=False)
    assert f"Rank 0 of 2 is waiting for the others at 127.0.0.1:{port}" in said


def run_with_one_gpu(model, folder):
    world._gpu_count = lambda: 1
    for command in (
        f"sft --dataset {folder}/rows.jsonl --save_path {folder}/own",
        f"generate --prompt_dataset {folder}",
    ):
        with pytest.raises(coati.UserError, match=r"2 processes, but not a GPU for each.* Lower --nproc_per_node"):
            name, config = parse([*command.split(), "--pretrain", str(model)])
            COMMANDS[name].run(config)
    coati.train_sft(coati.SFTConfig(model="llama", max_steps=1, save_path=folder / "built-in"))


def test_more_ranks_than_gpus_are_refused_but_for_the_built_in_task(tiny, tmp_path):
    write_rows(tmp_path / "rows.jsonl", ANSWERS)
    on_ranks(2, run_with_one_gpu, tiny.causal("llama"), tmp_path)
    assert (tmp_path / "built-in/model.safetensors").exists() and not (tmp_path / "own").exists()


SLOW_RANK = """
import time, torch
from coati.distributed.world import World
from coati.strategies import create_strategy
from coati.strategies.spec import ModelSpec, OptimizerConfig

world = World.join()
strategy = create_strategy("deepspeed_zero2", world, precision="fp32")
world.gather(None)
World.join(timeout=10)
engine = strategy.prepare(ModelSpec(lambda: torch.nn.Linear(4, 4)), OptimizerConfig(1, 1))
assert engine.optimizer.dp_process_group is not torch.distributed.group.WORLD
time.sleep(600 * world.rank)
torch.distributed.all_reduce(torch.zeros(1), group=engine.optimizer.dp_process_group)
"""


def test_the_timeout_holds_in_the_group_that_deepspeed_makes(tmp_path):
    (tmp_path / "slow.py").write_text(SLOW_RANK)
    assert "Timed out waiting 10000ms" in torchrun(2, tmp_path / "slow.py", check=False, timeout=300).stderr
