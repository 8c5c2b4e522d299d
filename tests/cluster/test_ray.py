"""Real Ray with CPU workers, in a network namespace that has nothing but loopback."""

import json
import os
import shutil
import sys
import tempfile

import pytest
from safetensors.torch import load_file

from coati.cli import main
from coati.runs.checkpoints import Checkpoints
from tests.support.runs import ROOT, flags, read_rows, run

ISOLATED = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
PLACEMENTS = {
    "split": {"actor": 2, "critic": 2, "reference": 1, "reward": 1, "rollout": 1},
    "paired": {"actor, reference": 1, "critic, reward": 1},
    "colocated": {"actor": 2},
    "alone": {"actor": 1},
    "taught": {"actor": 1, "teacher": 1},
    "too large": {"actor": 6, "critic": 3},
}
# A plug-in is imported by every worker. In this one, two stages each wait until the other has begun.
MEETING = """
import pathlib, time
from coati.strategies import Engine, TrainingEngine

def meet(owner, method, pairs):
    original = getattr(owner, method)
    def met(self, *arguments):
        if (own := type(self.module).__name__) in pairs and (method == "step" or type(self) is Engine):
            pathlib.Path(f"{method} {own}").touch()
            deadline = time.monotonic() + 120
            while not pathlib.Path(f"{method} {pairs[own]}").exists():
                assert time.monotonic() < deadline, f"{own} worked alone"
                time.sleep(0.1)
        return original(self, *arguments)
    setattr(owner, method, met)

meet(Engine, "infer", {"ActorNetwork": "RewardNetwork", "RewardNetwork": "ActorNetwork"})
meet(TrainingEngine, "step", {"ActorNetwork": "CriticNetwork", "CriticNetwork": "ActorNetwork"})
"""
# In this one, the critic's worker is killed in the second episode, once for each file named fate.
FATES = """
import os, pathlib, signal
from coati.strategies import TrainingEngine

step = TrainingEngine.step
def fated(self, *arguments):
    is_critic = type(self.module).__name__ == "CriticNetwork"
    if is_critic and self.steps == 2 and (fates := sorted(pathlib.Path().glob("fate ?"))):
        fates[0].unlink()
        os.kill(os.getpid(), signal.SIGKILL)
    return step(self, *arguments)
TrainingEngine.step = fated
"""
# And in this one, the launcher is sent SIGTERM, and the first episode lasts until that has been passed on.
SIGNAL = """
import os, signal, time
from coati.distributed.signals import arrived_signal
from coati.trainer import Trainer

record = Trainer.record
def signalled(self, report):
    os.kill(int(os.environ["LAUNCHER"]), signal.SIGTERM)
    deadline = time.monotonic() + 120
    while not arrived_signal() and time.monotonic() < deadline:
        time.sleep(0.1)
    record(self, report)
Trainer.record = signalled
"""


def distilling(cases, label):
    models = flags(pretrain=cases.tiny.causal("gpt2"), teacher=cases.tiny.causal("llama"), precision="fp32")
    sizes = flags(num_episodes=2, max_new_tokens=4, experience_batch_size=4, prompt_dataset=cases.data["ppo"])
    return ["distill", *models, *sizes, *flags(save_path=cases.path("distill", label))]


@pytest.fixture(scope="module")
def on_ray(cases, tmp_path_factory):
    if not (shutil.which("unshare") and shutil.which("ip")) or run(*ISOLATED, "true", check=False).returncode:
        pytest.skip("Ray contacts cloud metadata addresses, and no network namespace can be made to keep it from them")
    folder = tmp_path_factory.mktemp("ray")
    for name, groups in PLACEMENTS.items():
        (folder / name).write_text("".join(f"- {{models: [{m}], cpu_workers: {n}}}\n" for m, n in groups.items()))
    files = {"meeting.py": MEETING, "fates.py": FATES, "signalling.py": SIGNAL, "ray_bootstrap_config.yaml": "{}"}
    for name, text in files.items():
        (folder / name).write_text(text)
    (folder / "fate 1").touch(), (folder / "fate 2").touch()
    killed = [*cases.command("ppo", "naive # killed", 1), *flags(placement="paired", plugin="fates.py", save_every=1)]
    commands = {
        "too large": ["ppo", "--placement", "too large"],
        "split": [*cases.command("ppo", "fsdp --need_optim_ckpt", 2), *flags(placement="split", plugin="meeting.py")],
        "colocated": [*cases.command("grpo", "ddp # colocated", 2), "--placement", "colocated"],
        "taught": [*distilling(cases, "on Ray"), "--placement", "taught"],
        "reported": killed,
        "survived": [*killed, "--resume", "--max_restarts", "1"],
        "signalled": [*cases.command("grpo", "naive # signal", 1), *flags(placement="alone", plugin="signalling.py")],
        "bench": ["bench", *flags(shape="tiny", placement="paired", iterations=1, experience_batch_size=2, json=True)],
    }
    (folder / "commands.json").write_text(json.dumps(commands))
    with tempfile.TemporaryDirectory() as short:  # socket paths have a limit
        variables = {"HOME": str(folder), "RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        variables |= {"RAY_TMPDIR": short, "RAY_ADDRESS": "local", "PYTHONPATH": str(ROOT)}
        script = sys.executable, ROOT / "tests/support/on_ray.py", "commands.json", "endings.json"
        done = run(*ISOLATED, *script, cwd=folder, env=os.environ | variables)
    return json.loads((folder / "endings.json").read_text()) | {"folder": folder, "log": done.stderr}


def test_a_split_placement_gives_the_result_of_one_process_with_stages_side_by_side(on_ray, cases):
    assert on_ray["split"] is None
    cases.assert_matches_one_process("ppo", "fsdp --need_optim_ckpt", 2)
    assert all(
        line["rollout_gap"] < 1e-5
        for line in read_rows(cases.path("ppo", "fsdp --need_optim_ckpt on 2") / "metrics.jsonl")
    )
    assert len([*on_ray["folder"].glob("infer *"), *on_ray["folder"].glob("step *")]) == 4


def test_each_rank_of_the_actor_and_of_the_remote_critic_writes_a_file_of_the_checkpoint(on_ray, cases):
    path = Checkpoints(cases.path("ppo", "fsdp --need_optim_ckpt on 2")).newest().path
    roles = [{name.split("/")[0] for name in load_file(file)} for file in sorted(path.glob("*.safetensors"))]
    assert roles == [{"actor"}, {"actor"}, {"critic"}, {"critic"}]


def test_a_colocated_placement_gives_it_too(on_ray, cases):
    cases.assert_matches_one_process("grpo", "ddp # colocated", 2)


def test_a_teacher_on_workers_of_its_own_teaches_the_same(on_ray, cases):
    assert on_ray["taught"] is None
    main(distilling(cases, "here"))
    got, wanted = (read_rows(cases.path("distill", label) / "metrics.jsonl") for label in ("on Ray", "here"))
    for key in ("teacher_kl", "grad_norm"):
        assert [line[key] for line in got] == pytest.approx([line[key] for line in wanted], rel=1e-4)


def test_a_killed_worker_is_reported_or_survived(on_ray, cases):
    assert "Worker 0 of critic+reward died" in on_ray["reported"] and "resume goes on" in on_ray["reported"]
    assert on_ray["survived"] is None and "Restart 1 of 1" in on_ray["log"]
    cases.assert_matches_one_process("ppo", "naive # killed", 1)


def test_a_signal_to_the_launcher_leaves_a_checkpoint(on_ray, cases):
    assert on_ray["signalled"] == "SystemExit: 143"
    assert (cases.path("grpo", "naive # signal on 1") / "checkpoints/step-000001").exists()


def test_a_placement_that_the_cluster_cannot_meet_says_why(on_ray):
    assert "critic needs 1 x (0 GPUs and 3 CPUs)" in on_ray["too large"] and "8 CPUs" in on_ray["too large"]


def test_bench_runs_on_a_placement(on_ray):
    result = json.loads(on_ray["bench"])
    assert result["placement"] == "paired" and result["response_length"] == 32
