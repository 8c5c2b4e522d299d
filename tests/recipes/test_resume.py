"""A run that is killed and resumed equals the unbroken one, bit for bit."""

import random
import shutil
import signal

import pytest

from coati.cli import main
from coati.distributed import janitor
from tests.support.cases import RL
from tests.support.forks import Ranks, on_ranks, run_commands, run_until_killed
from tests.support.runs import flags, outcome, read_rows

ANYWHERE, IN_A_SAVE = "/coati/", "/coati/runs/checkpoints.py"
SHARDED = ["fsdp", "colossalai_zero2", "colossalai_zero2_cpu", *(f"deepspeed_zero{stage}" for stage in (1, 2, 3))]


def saving(cases, case, label, ranks, folder):
    """Four steps: in the supervised cases, two epochs."""
    steps = flags(num_episodes=4, num_update_steps=1, micro_batch_tokens=2048) * case.startswith(RL)
    return [*cases.command(case, label, ranks), *steps, "--save_every", "1", "--resume", "--save_path", str(folder)]


def run_until_the_power_fails(*arguments):
    janitor._WAIT = "exit"  # so that the resumed run meets whatever was half written
    run_until_killed(*arguments)


def kill(ranks, command, where, lines):
    assert Ranks(ranks, run_until_the_power_fails, command, where, lines).wait()[0] == -signal.SIGKILL


def checkpoints(folder):
    return sorted(path.name for path in (folder / "checkpoints").iterdir())


@pytest.mark.parametrize(
    ("case", "label", "ranks"),
    [
        *((case, "naive", 1) for case in ("reward-lora", "dpo", "grpo")),
        ("ppo-lora", "naive --eval_every 1 --offload", 1),
        ("sft", "naive --precision fp16", 1),
        *(("ppo", label, 2) for label in ("ddp", "accelerate", *SHARDED, "colossalai_gemini --precision bf16")),
        *(("reward", f"{name} --precision bf16", 2) for name in ("colossalai_zero2", "deepspeed_zero3 --offload")),
    ],
)
def test_killed_at_random_and_again_during_a_save(cases, tmp_path, case, label, ranks):
    unbroken, broken = (saving(cases, case, label, ranks, tmp_path / name) for name in ("unbroken", "broken"))
    on_ranks(ranks, run_until_killed, unbroken, ANYWHERE, None, tmp_path / "count")
    rng = random.Random(case + label)
    kill(ranks, broken, ANYWHERE, int(rng.uniform(0.35, 0.6) * int((tmp_path / "count").read_text())))
    before = checkpoints(tmp_path / "broken")
    kill(ranks, broken, IN_A_SAVE, rng.randrange(20, 200))
    assert any(name.endswith(".partial") for name in checkpoints(tmp_path / "broken"))
    assert {"step-000001", "step-000002"} & set(before), "there was nothing to resume from"
    on_ranks(ranks, run_commands, [broken])
    assert outcome(tmp_path / "broken") == outcome(tmp_path / "unbroken")
    assert checkpoints(tmp_path / "broken") == ["step-000003", "step-000004"]


def test_killed_anywhere_in_the_writing_of_its_files(cases, tmp_path):
    where = "/coati/runs/"
    unbroken = saving(cases, "sft", "naive", 1, tmp_path / "unbroken")
    on_ranks(1, run_until_killed, unbroken, where, None, tmp_path / "count")
    lines = int((tmp_path / "count").read_text())
    for line in [*random.Random(0).sample(range(1, lines), 8), *range(lines - 64, lines, 16)]:
        kill(1, command := saving(cases, "sft", "naive", 1, tmp_path / str(line)), where, line)
        main(command)
        assert outcome(tmp_path / str(line)) == outcome(tmp_path / "unbroken")


@pytest.mark.parametrize("case", ["sft", "reward", "dpo-lora"])
def test_resumed_exactly_at_the_end_of_an_epoch(cases, tmp_path, case, messages):
    main([*saving(cases, case, "naive", 1, tmp_path / "unbroken"), "--keep_checkpoints", "4"])
    broken = back_to_step_two(tmp_path / "unbroken", tmp_path / "broken")
    assert read_rows(broken / "metrics.jsonl")[1]["epoch"] == 1
    main(saving(cases, case, "naive", 1, broken))
    assert "Resuming after step 2" in messages.text and outcome(broken) == outcome(tmp_path / "unbroken")


def test_a_checkpoint_resumes_on_another_number_of_ranks_and_another_strategy(cases, tmp_path):
    def first(label):
        return [*saving(cases, "ppo", label, 2, tmp_path / label), "--keep_checkpoints", "4"]

    on_ranks(2, run_commands, [first("ddp"), first("fsdp")])
    moves = [("ddp", "ddp", 3), ("fsdp", "fsdp", 3), ("fsdp", "deepspeed_zero2", 3), ("ddp", "naive", 1)]
    folders = [back_to_step_two(tmp_path / old, tmp_path / f"{old} to {new}") for old, new, _ in moves]
    # The batch flags may stay as they were, or be changed to give the same global batch.
    flags_for = [2, 3, 2, 1]
    commands = [saving(cases, "ppo", move[1], n, f) for move, n, f in zip(moves, flags_for, folders, strict=True)]
    on_ranks(3, run_commands, commands[:3])
    main(commands[3])
    for (old, *_), folder in zip(moves, folders, strict=True):
        got, wanted = outcome(folder), outcome(tmp_path / old)
        assert [row["completion"] for row in got["samples.jsonl"]] == [r["completion"] for r in wanted["samples.jsonl"]]
        for ours, theirs in zip(got["metrics.jsonl"], wanted["metrics.jsonl"], strict=True):
            assert ours == pytest.approx(theirs, rel=1e-3, abs=2e-5)


def test_a_finished_run_is_left_alone_or_taken_further(cases, tmp_path, messages):
    main(saving(cases, "grpo", "naive", 1, tmp_path / "unbroken"))
    command = saving(cases, "grpo", "naive", 1, tmp_path / "run")
    short = [*command, "--num_episodes", "2"]
    main(short)
    files = {file: file.stat().st_mtime_ns for file in (tmp_path / "run").rglob("*.*") if file.name != ".lock"}
    main(short)
    assert "has finished already" in messages.text and files == {file: file.stat().st_mtime_ns for file in files}
    main(command)
    assert outcome(tmp_path / "run")["model.safetensors"] == outcome(tmp_path / "unbroken")["model.safetensors"]


def back_to_step_two(run, copy):
    shutil.copytree(run, copy, ignore=shutil.ignore_patterns("step-00000[34]", "model.safetensors"))
    (copy / "run.json").write_text((run / "run.json").read_text().replace('"finished"', '"running"'))
    return copy
