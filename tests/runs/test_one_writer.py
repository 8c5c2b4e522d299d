"""Two commands never write one output, and one that is killed leaves nothing half-made behind."""

import os
import signal
import tempfile
import time
from dataclasses import replace
from importlib import import_module

import pytest

import coati
from coati.cli import main
from coati.distributed.janitor import scratch
from tests.support.forks import Ranks
from tests.support.runs import ANSWERS, PROMPTS, read_rows, write_rows


def listing(folder):
    """Unlike `rglob`, `os.walk` goes on when the janitor removes a folder under it."""
    paths = (os.path.join(parent, name) for parent, folders, files in os.walk(folder) for name in folders + files)
    return sorted(os.path.relpath(path, folder) for path in paths)


def eventually(look, wanted):
    """The janitor is another process, which starts its work when the command has died."""
    for _ in range(6000):
        if look() == wanted:
            break
        time.sleep(0.01)
    assert look() == wanted


def killed_after(function, line, folder):
    """Run `coati LINE`, and kill it as soon as `function` returns."""
    module, name = import_module(function.rpartition(".")[0]), function.rpartition(".")[2]
    original = getattr(module, name)
    setattr(module, name, lambda *args, **named: (original(*args, **named), os.kill(os.getpid(), signal.SIGKILL)))
    os.chdir(folder)
    os.environ["COATI_CACHE"], tempfile.tempdir = str(folder.with_name("cache")), str(folder)
    main(line.split())


@pytest.mark.parametrize(
    ("function", "line", "left"),
    [
        ("coati.tools.export.card", "export MODEL --output new/model", []),
        ("coati.tools.generate._rows", "generate --pretrain MODEL --prompt_dataset ROWS --output new/rows.jsonl", []),
        ("coati.trainer.base.saved_sizes", "sft --pretrain MODEL --dataset ROWS", []),
        ("coati.tools.bench.build_trainer", "bench --pretrain MODEL --max_input_len 8 --max_new_tokens 4", []),
        (
            "coati.runs.checkpoints.write_tensors",
            "sft --pretrain MODEL --dataset ROWS --need_optim_ckpt",
            ["checkpoints"],
        ),
        ("coati.runs.run.export_model", "sft --pretrain MODEL --dataset ROWS", ["metrics.jsonl"]),
    ],
)
def test_a_kill_leaves_no_litter(tiny, tmp_path, function, line, left):
    (desk := tmp_path / "desk").mkdir()
    rows = write_rows(tmp_path / "rows.jsonl", ANSWERS[:2])
    line = line.replace("MODEL", str(tiny.causal("gpt2"))).replace("ROWS", str(rows)) + " --save_path run" * bool(left)
    assert Ranks(1, killed_after, function, line, desk).wait() == [-signal.SIGKILL]
    begun = {"run", *(f"run/{name}" for name in (".lock", "run.json", "metrics.jsonl", *left))} if left else set()
    eventually(lambda: {name for name in listing(desk) if not name.startswith("torchinductor")}, begun)


def fork_and_die(path, gate):
    with scratch(path):
        path.touch()
        if os.fork() == 0:  # as a pool of workers in a reward function would
            os.closerange(0, 3)
            gate.read_text()
            os._exit(0)
        os.kill(os.getpid(), signal.SIGKILL)


def test_a_child_that_lives_on_does_not_hold_the_janitor_up(tmp_path):
    os.mkfifo(gate := tmp_path / "gate")
    Ranks(1, fork_and_die, tmp_path / "half a $(file)", gate)
    with gate.open("w"):  # the child ends with this block
        eventually(lambda: listing(tmp_path), ["gate"])


def test_a_second_command_cannot_generate_into_the_same_file(tiny, tmp_path):
    def intrude(completions):
        for settings in ({}, {"resume": True}, {"overwrite": True}):
            with pytest.raises(coati.UserError, match="being written by another command"):
                coati.generate(replace(config, **settings))
        return [1] * len(completions)

    settings = {"prompt_dataset": PROMPTS[:2], "batch_size": 1, "samples": 1, "max_new_tokens": 2}
    config = coati.GenerateConfig(pretrain=tiny.causal("gpt2"), output=tmp_path / "rows.jsonl", **settings)
    assert coati.generate(replace(config, reward_fn=intrude)) == read_rows(tmp_path / "rows.jsonl")
    assert len(coati.generate(replace(config, overwrite=True))) == 2


def test_a_second_export_is_refused_and_what_a_power_cut_left_is_cleared(tiny, tmp_path, monkeypatch):
    def intrude(*_):
        with pytest.raises(coati.UserError, match="being written by another export"):
            coati.export(config)
        return "A card."

    config = coati.ExportConfig(source=tiny.causal("gpt2"), output=tmp_path)
    (tmp_path / ".coati-export/model").mkdir(parents=True)
    (tmp_path / ".coati-export/model/half.safetensors").touch()
    monkeypatch.setattr(import_module("coati.tools.export"), "card", intrude)
    names = listing(coati.export(config))
    assert {"README.md", "model.safetensors"} <= set(names) and not any("half" in n or n[0] == "." for n in names)
