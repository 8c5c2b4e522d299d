"""Two hosts, made of network namespaces that are joined only to each other; and ranks started as Slurm starts them."""

import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from coati.distributed.slurm import as_torchrun
from tests.support.runs import ROOT, free_port, run

ADDRESSES = ["10.77.0.1", "10.77.0.2"]
FAILING_REWARDS = """
import os, signal, time

def raises(prompts, completions):
    if os.environ["RANK"] == "1":
        from coati.trainer.rl import RLTrainer
        RLTrainer.set_advantages = lambda *_: [][0]
    return [0.0] * len(prompts)

def dies(prompts, completions):
    if os.environ["RANK"] == "1":
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(600)  # as in a collective that never notices
"""


@pytest.fixture(scope="module")
def hosts():
    names = [f"coati-{os.getpid()}-{index}" for index in range(2)]
    if not shutil.which("ip") or run("ip", "netns", "add", names[0], check=False).returncode:
        pytest.skip("making network namespaces needs root and iproute2")
    try:
        run("ip", "netns", "add", names[1])
        run("ip", "-n", names[0], "link", "add", "wire", "type", "veth", "peer", "name", "wire", "netns", names[1])
        for name, address in zip(names, ADDRESSES, strict=True):
            for words in (f"address add {address}/24 dev wire", "link set wire up", "link set lo up"):
                run("ip", "-n", name, *words.split())
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], capture_output=True)


def side_by_side(launch):
    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(launch, range(2)))


def on_hosts(hosts, *command, **environment):
    def launch(index):
        place = [
            "--nnodes=2",
            f"--node_rank={index}",
            f"--master_addr={ADDRESSES[0]}",
            f"--local_addr={ADDRESSES[index]}",
        ]
        torchrun = ["ip", "netns", "exec", hosts[index], sys.executable, "-m", "torch.distributed.run", *place]
        variables = {name: value for name, value in os.environ.items() if name != "GLOO_SOCKET_IFNAME"} | environment
        return run(*torchrun, *command, env=variables, check=False, timeout=200)

    return side_by_side(launch)


def test_two_hosts_give_the_result_of_one_process(hosts, cases, tmp_path):
    runs = [("ppo", "colossalai_zero2 # two hosts"), ("sft", "fsdp # two hosts")]
    (tmp_path / "commands.json").write_text(json.dumps([cases.command(case, label, 2) for case, label in runs]))
    first, second = on_hosts(hosts, ROOT / "scripts/run_commands.py", tmp_path / "commands.json")
    assert (first.returncode, second.returncode) == (0, 0), first.stderr + second.stderr
    assert "coati: Saved" in first.stderr and "coati: " not in second.stderr
    for case, label in runs:
        cases.assert_matches_one_process(case, label, 2)


@pytest.mark.parametrize(("reward", "cause"), [("raises", "raised IndexError"), ("dies", "has been silent for 8 s")])
def test_when_a_rank_fails_the_other_host_ends_with_the_cause(hosts, tmp_path, reward, cause):
    (tmp_path / "rewards.py").write_text(FAILING_REWARDS)
    words = f"-m coati ppo --model gpt2 --max_new_tokens 2 --reward_fn {tmp_path}/rewards.py:{reward}"
    first, second = on_hosts(hosts, *words.split(), "--save_path", tmp_path / "run", COATI_HEARTBEAT_SECONDS="8")
    assert first.returncode != 0 and second.returncode != 0
    [message] = [line for line in first.stderr.splitlines() if "coati: error:" in line]
    assert "rank 1 on " in message and cause in message


def slurm_task(rank, **more):
    step = {"JOB_ID": 7, "STEP_NUM_TASKS": 2, "STEP_TASKS_PER_NODE": 2, "STEP_NODELIST": "localhost"}
    return {f"SLURM_{key}": str(value) for key, value in (step | {"PROCID": rank, "LOCALID": rank} | more).items()}


def test_ranks_started_by_slurm_give_the_result_of_one_process(cases):
    command, port = cases.command("sft", "ddp # Slurm", 2), {"MASTER_PORT": str(free_port())}
    side_by_side(lambda rank: run(sys.executable, "-m", "coati", *command, env=os.environ | slurm_task(rank) | port))
    cases.assert_matches_one_process("sft", "ddp # Slurm", 2)


def test_slurms_host_lists_and_counts_are_understood():
    task = slurm_task(5, LOCALID=1, STEP_NUM_TASKS=12, STEP_TASKS_PER_NODE="4(x3)", STEP_NODELIST="gpu[03-04,09],b")
    wanted = {"RANK": "5", "WORLD_SIZE": "12", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "4", "MASTER_ADDR": "gpu03"}
    assert as_torchrun(task).items() >= wanted.items()
    assert as_torchrun(task | {"RANK": "0"}) == {}, "torchrun under srun has the last word"
