"""Most tests swap Python for a small script that plays the trainer. One goes through the real thing."""

import hashlib
import json
import os
import runpy
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import yaml
from filelock import FileLock
from hypothesis import given
from hypothesis import strategies as st

import coati
from coati.cli import main
from coati.cli.parser import parse
from coati.embedded import helpdesk
from coati.strategies import registry
from coati.tools.sweep.local import least_used
from coati.tools.sweep.suite import read_suite
from tests.support.runs import PROMPTS, ROOT, read_rows, run, write_rows
from tests.tools.folders import Page

PYTHON = sys.executable
AWKWARD = "-a b'c\"; touch oops $(touch oops) `touch oops` $HOME {{run}} *\n#SBATCH é"
TRAINER = """
import json, os, pathlib, sys, time
flags = dict(word[2:].split("=", 1) for word in sys.argv if word.startswith("--") and "=" in word)
def note(event):
    with open("calls.jsonl", "a") as file:
        environment = {name: os.environ[name] for name in os.environ if name.startswith(("WANDB", "CUDA", "COATI"))}
        call = {"event": event, "words": sys.argv[1:], "pid": os.getpid(), **flags, **environment}
        file.write(json.dumps(call) + "\\n")
if "report" in sys.argv:
    sys.exit(note("report"))
note("start")
while open("calls.jsonl").read().count('"event": "start"') < int(os.environ.get("WAIT_FOR_STARTS", 0)):
    time.sleep(0.01)
path, fails = pathlib.Path(flags["save_path"]), flags["seed"] == os.environ.get("FAILING_SEED")
path.mkdir(exist_ok=True)
status = "running" if fails else "stopped" if flags["seed"] == "2" else "finished"
record = {"format_version": 1, "command": "ppo", "status": status, "settings": flags}
(path / "run.json").write_text(json.dumps(record))
(path / "metrics.jsonl").write_text(json.dumps({"step": 1, "eval/reward": int(flags["seed"])}) + "\\n")
note("end")
sys.exit("coati: error: out of luck" if fails else 0)
"""


@pytest.fixture
def place(tmp_path, monkeypatch):
    """An empty working directory, with its bin/ on the PATH."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}")
    (tmp_path / "bin").mkdir()
    program("srun", '#!/bin/sh\nshift 2; exec "$@"')  # or a script would reach any real Slurm
    monkeypatch.setattr(sys, "executable", program("trainer", f"#!{PYTHON} -IS\n{TRAINER}"))
    return tmp_path


@pytest.fixture
def gpus(place, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    cards = "0, GPU-aa1, 30000, 90\n1, GPU-bb1, 500, 40\n2, GPU-cc1, 500, 0\n3, GPU-dd1, 9000, [N/A]"
    program("nvidia-smi", f"#!/bin/sh\necho '{cards}'")


def program(name, text):
    (file := Path("bin", name).absolute()).write_text(text)
    file.chmod(0o755)
    return str(file)


def sweep(*flags, **sections):
    Path("suite.yaml").write_text(yaml.safe_dump({"command": "ppo", **sections}, sort_keys=False))
    main(["sweep", "suite.yaml", *map(str, flags)])


def refused(capsys, status, *flags, **sections):
    with pytest.raises(SystemExit, match=str(status)):
        sweep(*flags, **sections)
    return capsys.readouterr().err


def calls(event="start"):
    file = Path("calls.jsonl")
    return [call for call in read_rows(file) if event in (None, call["event"])] if file.exists() else []


def test_variants_grid_and_seeds_multiply_and_end_in_one_report(place, capsys):
    variants = {"full": {"lr": "null"}, "lora": {"lora-rank": 2, "processes": 2}}
    settings = {"lr": "1e-4", "log_with": ["wandb", "tensorboard"], "subset": AWKWARD}
    sweep("--workers", 8, settings=settings, variants=variants, grid={"kl_coef": [0.1, 0.2]}, seeds=[3, 4])
    made = {}
    for call in calls():
        words = call["words"]
        config = parse(words[words.index("coati") + 1 :])[1]
        assert (config.subset, config.log_with, config.resume) == (AWKWARD, "wandb,tensorboard", True)
        made[config.save_path] = (config.lr, config.lora_rank, config.kl_coef, config.seed, call.get("nproc_per_node"))
    assert made == {
        f"runs/suite/{name}_kl_coef-{coef}_seed-{seed}": (rate, rank, coef, seed, ranks)
        for name, rate, rank, ranks in (("full", "auto", 0, None), ("lora", 1e-4, 2, "2"))
        for coef in (0.1, 0.2)
        for seed in (3, 4)
    }
    assert capsys.readouterr().out == "runs/suite/report.html\n"
    assert Page(place / "runs/suite/report.html").table("results")[1] == ["eval/reward", *["3.5 (3 to 4)"] * 4]


def test_a_failure_stops_no_other_run_and_only_it_is_taken_up_again(place, capsys, monkeypatch):
    monkeypatch.setenv("FAILING_SEED", "1")
    said = refused(capsys, 1, seeds=[0, 1, 2])
    assert "ppo_seed-1 did not finish; see runs/suite/logs/ppo_seed-1.log. coati: error: out of luck" in said
    assert [row[-1] for row in Page(place / "runs/suite/report.html").table("runs")[1:]] == [
        "finished",
        "crashed",
        "stopped",
    ]
    monkeypatch.delenv("FAILING_SEED")
    sweep(seeds=[0, 1, 2, 3])
    sweep(seeds=[0, 1, 2, 3])
    assert [call["seed"] for call in calls()] == ["0", "1", "2", "1", "3"]


def test_a_finished_run_does_not_pass_for_one_with_other_settings(place, capsys):
    sweep(settings={"lr": 1})
    assert "finished with other settings (--lr=1, --lr=2)" in refused(capsys, 2, settings={"lr": 2})
    assert len(calls()) == 1


def test_bounds_judge_the_mean_over_seeds(place, capsys):
    sweep(seeds=[0, 3], at_least={"eval/reward": 1.5000000000000002}, at_most={"eval/reward": 1.5})
    said = refused(capsys, 1, seeds=[0, 3], at_least={"eval/reward": 2, "kl": 0}, at_most={"eval/reward": 1})
    for words in ("at least 2, but is 1.5", "at most 1, but is 1.5", "kl must be at least 0, but was not logged"):
        assert words in said


def test_workers_run_together_each_on_the_least_used_gpus(gpus, monkeypatch):
    monkeypatch.setenv("WAIT_FOR_STARTS", "2")
    sweep("--workers", 2, settings={"processes": 2}, seeds=[0, 1, 2, 3])
    cards = {call["seed"]: call["CUDA_VISIBLE_DEVICES"] for call in calls()}
    assert (cards["0"], cards["1"]) == ("2,1", "3,0")
    busy = []
    for call in calls(None):
        own = call["CUDA_VISIBLE_DEVICES"].split(",")
        busy = busy + own if call["event"] == "start" else [card for card in busy if card not in own]
        assert len(busy) == len(set(busy)) and call["CUDA_DEVICE_ORDER"] == "PCI_BUS_ID"


@pytest.mark.parametrize(
    ("visible", "order"), [("0,3", ["3", "0"]), ("GPU-a,GPU-cc1", ["GPU-cc1", "GPU-a"]), ("MIG-1", ["MIG-1"]), ("", [])]
)
def test_only_visible_gpus_are_used(gpus, monkeypatch, visible, order):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert least_used() == order


def test_too_few_gpus_or_a_broken_driver_never_mean_the_cpu(gpus, capsys):
    assert "shows 4 GPUs" in refused(capsys, 2, settings={"processes": 8})
    program("nvidia-smi", "#!/bin/sh\necho Driver mismatch; exit 9")
    assert "Driver mismatch" in refused(capsys, 2) and not calls()


def test_ending_the_sweep_ends_its_runs(place, monkeypatch):
    monkeypatch.setenv("WAIT_FOR_STARTS", "9")
    Path("suite.yaml").write_text("command: ppo\nseeds: [0, 1]")
    code = f"import sys, coati.cli; sys.executable = {sys.executable!r}; coati.cli.main(['sweep', 'suite.yaml'])"
    with subprocess.Popen([PYTHON, "-c", code]) as process:
        while not calls() and process.poll() is None:
            time.sleep(0.02)
        process.send_signal(signal.SIGTERM)
    [call] = calls()
    assert process.returncode == 130 and not psutil.pid_exists(call["pid"])


def test_slurm_gets_an_array_of_the_unfinished_runs_with_values_quoted(place, capsys):
    folder, sections = place / "my 'runs' 5%", {"settings": {"subset": AWKWARD}}
    sweep("--save_path", folder, seeds=[0], **sections)
    program("sbatch", '#!/bin/sh\nprintf "%s\\n" "$@" > submitted; echo "77;cluster"')
    program("squeue", '#!/bin/sh\necho "$2 PENDING"')
    program("srun", '#!/bin/sh\necho "$1 $2 $SRUN_CPUS_PER_TASK" >> steps; shift 2; exec "$@"')
    sweep("--save_path", folder, "--slurm", "--workers", 1, seeds=[0, 1, 2], **sections)
    *_, output, script = Path("submitted").read_text().splitlines()
    assert "Slurm job 77" in capsys.readouterr().out and "5%%/logs/" in output
    assert "\n#SBATCH --array=0-1%1\n" in Path(script).read_text() and len(calls()) == 1
    for task, status in enumerate((1, 0)):
        environment = {**os.environ, "SLURM_ARRAY_TASK_ID": str(task), "FAILING_SEED": "1", "SLURM_CPUS_PER_TASK": "8"}
        assert run("bash", script, env=environment, cwd="bin", check=False).returncode == status
    assert [(call["seed"], call["subset"]) for call in calls()] == [(seed, AWKWARD) for seed in "012"]
    assert Path("steps").read_text() == "--nodes=1 --ntasks=1 8\n" * 2 and "--signal=TERM@" in Path(script).read_text()
    assert [call["output"] for call in calls("report")] == [str(folder / "report.html")] * 2
    assert "out of luck" in (folder / "logs/ppo_seed-1.log").read_text() and not list(place.rglob("oops"))
    assert "scancel 77" in refused(capsys, 2, "--save_path", folder, "--slurm", seeds=[0, 1, 2], **sections)


def test_more_runs_than_an_array_holds_go_in_several_that_keep_to_the_workers(place, capsys):
    program("sbatch", '#!/bin/sh\necho "$2" >> submitted; wc -l < submitted')
    program("squeue", '#!/bin/sh\n[ "$2" != --jobs=1,2 ] || echo PENDING')
    sweep("--slurm", "--workers", 4, seeds=list(range(1003)))
    first, second = (Path("runs/suite", name) for name in ("sweep.sbatch", "sweep-2.sbatch"))
    assert "--array=0-1000%4\n" in first.read_text() and "--array=0-1%4\n" in second.read_text()
    assert Path("submitted").read_text().splitlines()[1] == "--dependency=afterany:1"
    for script, task in ((first, "1000"), (second, "0"), (second, "1")):
        run("bash", script, env={**os.environ, "SLURM_ARRAY_TASK_ID": task})
    assert [call["seed"] for call in calls()] == ["1000", "1001", "1002"]
    assert "scancel 1 2" in refused(capsys, 2, "--slurm", seeds=list(range(1003)))


def test_a_dry_run_spells_out_escape_codes_and_its_line_still_passes_them(place, capsys):
    sweep("--dry_run", settings={"subset": (subset := "a\x1b[2J'\x9b\r")})
    line = capsys.readouterr().out.strip()
    run("sh", "-c", line.replace("runs/suite/", ""))
    assert line.isprintable() and calls()[0]["subset"] == subset


def test_a_plugins_strategy_is_known(place, capsys, monkeypatch):
    monkeypatch.setattr(registry, "STRATEGIES", dict(registry.STRATEGIES))
    Path("own.py").write_text("from coati.strategies import *\n@register_strategy\nclass Own(Strategy): name = 'own'")
    sweep("--dry_run", settings={"plugin": "own.py", "strategy": "own"})
    assert "--strategy=own" in capsys.readouterr().out


def test_a_slurm_job_asks_for_cores_and_memory_and_gives_its_ranks_time_to_save(place, capsys):
    from torch.distributed.launcher import LaunchConfig

    sweep("--slurm", "--dry_run", seeds=[0], settings={"processes": 4})
    script = capsys.readouterr().out
    assert "\n#SBATCH --cpus-per-task=32\n#SBATCH --mem-per-cpu=8G\n" in script
    os.environ.update([word.split("=") for word in script.split() if word.startswith("TORCH_ELASTIC")])
    assert "--signal=TERM@300" in script
    if not hasattr(LaunchConfig, "shutdown_timeout"):
        pytest.skip("this torchrun always kills its ranks after 30 seconds")
    assert LaunchConfig(1, 1, 4).shutdown_timeout == 300


def test_a_dry_run_fills_in_a_template_and_writes_nothing(place, capsys):
    Path("mine").write_text("#!/bin/bash\n#SBATCH -a {{array}} -G {{ gpus }}\necho ${#PATH}\n{{run}}\n")
    sweep("--slurm_template", "mine", "--dry_run", seeds=[0, 1], settings={"processes": 4})
    assert capsys.readouterr().out.startswith("#!/bin/bash\n#SBATCH -a 0-1 -G 4\necho ${#PATH}\ncd ")
    Path("mine").write_text("{{array}} {{command}}")
    assert "must hold {{array}} and {{run}}" in refused(capsys, 2, "--slurm_template", "mine")
    assert not Path("runs").exists()


def test_what_sbatch_refuses_is_passed_on(place, capsys):
    program("sbatch", "#!/bin/sh\necho No partition given >&2; exit 1")
    program("squeue", "#!/bin/sh")
    assert "No partition given" in refused(capsys, 2, "--slurm")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "must have the sections"),
        ("seeds: [0]", "command: ppo"),
        ("command: chat", "chat"),
        ("command: ppo\nseed: [0]", "Did you mean `seeds`"),
        ("command: ppo\nseeds: [", "cannot be read at line 2"),
        ("command: ppo\nseeds: 3", "must look like `seeds: [0, 1, 2]`"),
        ("command: ppo\nseeds: [a]", "whole number"),
        ("command: ppo\nseeds: [1, 1]", "ppo_seed-1 comes 2 times"),
        ("command: ppo\ngrid: {lr: 1}", "a list of values"),
        ("command: ppo\ngrid: {lr: [1, -1]}", "run lr--1_seed-0: --lr is -1.0"),
        ("command: ppo\ngrid: {lr: [1]}\ngrid: {top_k: [1]}", "line 3 gives `grid` a second time"),
        ("command: ppo\ngrid: {lr: [1]}\nvariants: {a: {lr: 2}}", "in both"),
        ("command: ppo\nsettings: {kl_cof: 1}", "Did you mean --kl_coef"),
        ("command: ppo\nsettings: {strategy: fsdpp}", "--strategy 'fsdpp' is unknown"),
        ("command: ppo\ngrid: {model: [gpt2, gpt9]}", "run model-gpt9_seed-0: --model 'gpt9' is unknown"),
        ("command: ppo\nsettings: {rm_model: gpt9}", "--rm_model 'gpt9' is unknown"),
        ("command: ppo\nsettings: {log_with: paper}", "--log_with 'paper' is unknown"),
        ("command: ppo\nsettings: {reward_fn: final_numbr}", "must be exact_match, final_number"),
        ("command: ppo\nsettings: {reward_url: 127.0.0.1}", "--reward_url must have the form"),
        ("command: ppo\nsettings: {top_k: 1, top-k: 2}", "`top_k` a second time"),
        ("command: ppo\nsettings: {lr: [1, 2]}", "put it under `grid`"),
        ("command: ppo\nsettings: {lr: {a: 1}}", "a plain value"),
        ("command: ppo\nsettings: {seed: 1}", "under `seeds`"),
        ("command: ppo\nsettings: {processes: 0}", "from 1 up"),
        ("command: ppo\nvariants: {a: [1]}", "must map flags"),
        ("command: ppo\nat_most: {kl: nan}", "must map metrics to numbers"),
    ],
)
@pytest.mark.parametrize("flags", [[], ["--dry_run"]])
def test_a_mistake_in_the_file_starts_no_run(place, capsys, text, message, flags):
    Path("suite.yaml").write_text(text)
    with pytest.raises(SystemExit, match="2"):
        main(["sweep", "suite.yaml", *flags])
    said = capsys.readouterr().err
    assert "suite.yaml" in said and message in said and not Path("runs").exists()


@pytest.mark.parametrize(
    "line",
    [
        "grpo --reward_fn final_number --reward_weights 1,2,3",
        "ppo --model gpt2 --reward_weights 0",
        "ppo --pretrain LM",
        "ppo --model gpt2 --reward_fn own.py:reward --rm_quantize 8bit",
        "ppo --model gpt2 --reward_fn none.py:reward",
        "ppo --model gpt2 --temperature 0",
        "ppo --model gpt2 --max_seq_len 64 --max_input_len 64",
        "ppo --model gpt2 --tools own.py:absent",
        "ppo --model gpt2 --tools own.py",
        "ppo --model gpt2 --tools own.py:tool --template none",
        "ppo --model gpt2 --placement own.py",
        "grpo --model gpt2 --group_size 7",
        "distill --model gpt2",
        "dpo --model gpt2 --loss_fn ipo --label_smoothing 0.1",
        "sft --model gpt2 --quantize 4bit",
        "sft --model gpt2 --quantize 4bit --lora_rank 2 --strategy fsdp",
        "sft --model gpt2 --strategy colossalai_gemini --precision fp32",
        "sft --model gpt2 --dataset rows.jsonl --columns a=b",
    ],
)
def test_a_dry_run_refuses_what_the_run_does_in_the_same_words(place, tiny, capsys, line):
    Path("own.py").write_text('reward = lambda completions: []\ndef tool() -> str:\n    """Do it."""')
    write_rows(place / "rows.jsonl", [{"text": "a"}])
    command, *words = line.replace("LM", str(tiny.causal("gpt2"))).split()
    words += ["--model", "gpt2"] * ("final_number" in line)
    with pytest.raises(SystemExit, match="2"):
        main([command, *words])
    said = capsys.readouterr().err.partition("coati: error: ")[2]
    settings = dict(zip(words[::2], words[1::2], strict=True))
    assert said and refused(capsys, 2, "--dry_run", command=command, settings=settings).endswith(said)


def test_a_dry_run_looks_into_a_rewards_file_without_running_it(place, capsys):
    Path("own.py").write_text("open('ran', 'w')\nif True:\n    from os import getpid as reward")
    sweep("--dry_run", settings={"reward_fn": "own.py:reward"})
    assert "has no 'rewrd'" in refused(capsys, 2, "--dry_run", settings={"reward_fn": "own.py:rewrd"})
    Path("own.py").write_text("def reward(:")
    assert "SyntaxError" in refused(capsys, 2, "--dry_run", settings={"reward_fn": "own.py:reward"})
    assert not Path("ran").exists()


URLS = ["http://me:hunter2@127.0.0.1:1/a", "http://127.0.0.1:1/hunter2?key=hunter2", "http://127.0.0.1:2/get_reward"]


@pytest.mark.parametrize("flags", [[], ["--slurm"]])
def test_a_urls_secrets_reach_the_runs_and_no_file_name_or_message(place, capsys, monkeypatch, flags):
    program("sbatch", '#!/bin/sh\nfor n in 0 1 2; do SLURM_ARRAY_TASK_ID=$n bash "$3"; done; echo 7')
    program("squeue", "#!/bin/sh")
    sweep("--dry_run", *flags, grid={"reward_url": URLS})
    sweep(*flags, grid={"reward_url": URLS})
    assert "other settings" in refused(capsys, 2, grid={"reward_url": URLS}, settings={"lr": 1})
    for call, url in zip(calls(), URLS, strict=True):
        variables = {name: call.pop(name) for name in list(call) if name.startswith("COATI_REWARD")}
        with monkeypatch.context() as patch:
            patch.setattr(os, "environ", variables)
            assert parse(call["words"][2:])[1].reward_url == url and "hunter2" not in str(call)
    sweep("--dry_run", *flags, grid={"reward_url": URLS}, seeds=[1])
    shown = "".join(capsys.readouterr())
    assert "hunter2" not in shown and "env:COATI_REWARD_URL_2" in shown and f"--reward_url={URLS[2]}" in shown
    for path in Path("runs").rglob("*"):
        assert "hunter2" not in str(path) + (path.read_text() if path.is_file() else "")
    with pytest.raises(coati.UserError, match="variable COATI_REWARD_URL_1"):
        parse(calls()[0]["words"][2:])


def test_the_url_of_an_mcp_server_is_a_secret_too_even_inside_a_command(place, capsys, monkeypatch):
    servers = [URLS[0], f"proxy {URLS[1]}", "python server.py"]
    sweep(grid={"mcp_server": servers}, settings={"reward_url": URLS[2]})
    for call, server in zip(calls(), servers, strict=True):
        variables = {name: call.pop(name) for name in list(call) if name.startswith("COATI_REWARD")}
        with monkeypatch.context() as patch:
            patch.setattr(os, "environ", variables)
            assert parse(call["words"][2:])[1].mcp_server == server and "hunter2" not in str(call)
    for path in Path("runs").rglob("*"):
        assert "hunter2" not in str(path) + (path.read_text() if path.is_file() else "")


def test_a_sweep_that_stored_a_secret_goes_on_and_forgets_it(place):
    name = "reward_url-http-me-hunter2-127.0.0.1-1-a-DIGEST_seed-0"  # as the second release named it
    name = name.replace("DIGEST", hashlib.sha256(f"reward_url-{URLS[0]}".encode()).hexdigest()[:6])
    flags = ["ppo", f"--reward_url={URLS[0]}", "--seed=0", "processes=1"]
    (run := Path("runs/suite", name)).mkdir(parents=True)
    (run / "run.json").write_text(json.dumps({"format_version": 1, "command": "ppo", "status": "finished"}))
    record = run.with_name("sweep.json")
    record.write_text(json.dumps({"format_version": 1, "runs": {name: {"flags": flags, "commit": None}}}))
    sweep(grid={"reward_url": URLS[:1]}, seeds=[0, 1])
    assert [call["seed"] for call in calls()] == ["1"] and ":hunter2@" not in record.read_text()


def test_a_stored_sweep_goes_on_and_a_later_format_is_left_alone(place, capsys):
    record = shutil.copytree(ROOT / "tests/fixtures/format-1/sweep", "runs/suite") / Path("sweep.json")
    assert "finished with other settings" in refused(capsys, 2, command="sft", settings={"max_steps": 3})
    sweep(command="sft", settings={"max_steps": 2}, seeds=[0, 1])
    assert [call["seed"] for call in calls()] == ["1"]
    record.write_text(later := json.dumps(json.loads(record.read_text()) | {"format_version": 2}))
    assert "has format 2" in refused(capsys, 2) and record.read_text() == later


def test_a_folder_in_other_use_is_refused(place, capsys):
    assert "neither empty nor a sweep" in refused(capsys, 2, "--save_path", "bin")
    Path("busy").mkdir()
    with FileLock("busy/sweep.lock"):
        assert "in use by another sweep" in refused(capsys, 2, "--save_path", "busy")


@given(st.lists(st.text("aA./ \n%é-", max_size=60), min_size=1, max_size=4, unique_by=str.lower))
def test_any_values_get_folders_of_their_own_inside_the_sweeps(tmp_path_factory, values):
    file = tmp_path_factory.getbasetemp() / "names.yaml"
    file.write_text(yaml.safe_dump({"command": "sft", "variants": {value: {} for value in values}}))
    names = [trial.name for trial in read_suite(file).trials]
    assert len(set(names)) == len(values)
    assert all(Path(name).name == name and name[0] not in ".-" and name.isascii() for name in names)


@pytest.mark.parametrize(("suite", "runs"), [("tiny", 6), ("level1", 3), ("level2", 9)])
def test_the_shipped_suites_have_sound_flags(place, capsys, suite, runs):
    main(["sweep", str(ROOT / f"examples/sweeps/{suite}.yaml"), "--dry_run"])
    assert capsys.readouterr().out.count(" -m coati ppo ") == runs


def test_the_tiny_suite_trains_on_what_prepare_leaves(place, monkeypatch):
    Path("good").write_text("\n".join(helpdesk.KIND_CLOSINGS))
    Path("bad").write_text("\n".join(helpdesk.CURT_CLOSINGS))
    flags = "--positive good --negative bad --held_out 1 --tiny --steps 1"
    monkeypatch.setattr(sys, "argv", ["prepare.py", *flags.split()])
    monkeypatch.setattr(sys, "path", sys.path.copy())
    runpy.run_path(str(ROOT / "examples/sweeps/prepare.py"), run_name="__main__")
    suite = read_suite(ROOT / "examples/sweeps/tiny.yaml")
    main([*suite.trials[0].arguments, "--num_episodes=1", "--experience_batch_size=2", "--save_path=out"])
    assert read_rows(Path("out/metrics.jsonl"))[-1].keys() >= (suite.at_least | suite.at_most).keys() | {"eval/kl"}


@pytest.mark.parametrize(
    ("permission", "label", "output"),
    [("write", "sweep:level1", "name=level1\n"), ("read", "sweep:tiny", None), ("admin", "sweep:$(touch oops)", None)],
)
def test_the_workflow_takes_only_known_suites_from_maintainers(place, permission, label, output):
    jobs = yaml.safe_load((ROOT / ".github/workflows/sweep.yml").read_text())["jobs"]
    assert not any("${{" in step.get("run", "") for job in jobs.values() for step in job["steps"])
    program("gh", f"#!/bin/sh\necho {permission}")
    script = "\n".join(step["run"] for step in jobs["request"]["steps"])
    done = run("bash", "-ec", script, env={**os.environ, "LABEL": label, "GITHUB_OUTPUT": "out"}, check=False)
    assert (Path("out").read_text() if done.returncode == 0 else None) == output and not Path("oops").exists()


@pytest.mark.skipif(shutil.which("actionlint") is None, reason="needs actionlint")
def test_the_workflow_passes_actionlint():
    assert run("actionlint", ROOT / ".github/workflows/sweep.yml").stdout == ""


def test_a_real_run_is_grouped_and_tagged_in_wandb(place, tiny, monkeypatch, wandb_runs):
    monkeypatch.setattr(sys, "executable", PYTHON)
    monkeypatch.setenv("WANDB_TAGS", "mine")
    for words in ("init", "-c user.name=test -c user.email=test@example.org commit --no-gpg-sign --allow-empty -m a"):
        run("git", *words.split())
    commit = run("git", "rev-parse", "HEAD").stdout[:12]
    settings = {"pretrain": str(tiny.causal("gpt2")), "max_steps": 2, "log_with": "wandb"}
    settings["dataset"] = str(write_rows(place / "rows.jsonl", [{"text": row["prompt"]} for row in PROMPTS]))
    sweep(command="sft", settings=settings, variants={"the-variant": {}}, seeds=[5])
    assert Page(place / "runs/suite/report.html").table("runs")[1] == [
        "the-variant_seed-5",
        "sft",
        "5",
        "2",
        "finished",
    ]
    assert json.loads((place / "runs/suite/sweep.json").read_text())["runs"]["the-variant_seed-5"]["commit"] == commit
    from wandb.proto.wandb_internal_pb2 import RunRecord

    [file] = wandb_runs()
    for fact in ({"run_group": "suite"}, {"job_type": "the-variant"}, {"tags": ["mine", "suite", commit]}):
        assert RunRecord(**fact).SerializeToString() in file.read_bytes()
