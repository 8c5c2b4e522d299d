"""What wandb is told of a run: how it ended, and no secret."""

import os
import signal
import sys
from contextlib import nullcontext

import pytest
import wandb
from wandb.proto.wandb_internal_pb2 import Record

import coati
from tests.support.runs import ANSWERS


def records(file):
    """Those of wandb's log, which follow its header of 7 bytes. Each has 7 bytes before it, with its length."""
    data, place = file.read_bytes(), 7
    assert len(data) < 2**15  # or records would be split over blocks
    while place < len(data):
        length = int.from_bytes(data[place + 4 : place + 6], "little")
        yield Record.FromString(data[place + 7 : place + 7 + length])
        place += 7 + length


class Ends(coati.Callback):
    def __init__(self, action):
        self.action = action

    def on_step(self, step, metrics):
        self.action()


@pytest.mark.parametrize(
    ("action", "error", "code"),
    [
        (int, None, 0),
        (lambda: 1 / 0, ZeroDivisionError, 1),
        (lambda: os.kill(os.getpid(), signal.SIGTERM), SystemExit, 255),
    ],
)
def test_wandb_learns_how_a_run_ended_and_no_secret(tiny, tmp_path, wandb_runs, monkeypatch, action, error, code):
    line = ["train.py", "--reward_url", "http://me:hunter2@127.0.0.1:1", "--judge=https://127.0.0.1/hunter2", "--mine"]
    monkeypatch.setattr(sys, "argv", line.copy())
    config = coati.SFTConfig(
        pretrain=tiny.causal("gpt2"), dataset=ANSWERS, max_steps=2, use_wandb=True, save_path=tmp_path
    )
    with pytest.raises(error) if error else nullcontext():
        coati.train_sft(config, [Ends(action)])
    [file] = wandb_runs()
    wandb.teardown()  # which flushes its files
    assert [record.exit.exit_code for record in records(file) if record.HasField("exit")] == [code]
    written = b"".join(path.read_bytes() for path in file.parents[1].rglob("*") if path.is_file())
    assert b"--mine" in written and b"hunter2" not in written and sys.argv == line
