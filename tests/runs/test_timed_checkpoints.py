"""A run saves by the clock, which changes no result, and it starts only if the disk has room."""

import errno
import os
import resource
import shutil
import signal
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

import coati
from coati.runs import room
from coati.runs import run as run_module
from tests.support.forks import Ranks, on_ranks
from tests.support.runs import ANSWERS, PAIRS, PROMPTS, count_vowels, outcome


@pytest.fixture
def sft(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(run_module, "time", run_module.time)  # `Clock` replaces it
    settings = {"dataset": ANSWERS, "batch_size": 2, "max_steps": 8, "precision": "fp32"}
    return coati.SFTConfig(pretrain=tiny.causal("gpt2"), save_path=tmp_path / "run", **settings)


class Clock(coati.Callback):
    """Each step takes so many minutes. It notes the checkpoints that are on disk whenever one has been written."""

    def __init__(self, minutes, killed_in=None):
        self.minutes, self.killed_in, self.now, self.seen = minutes, killed_in, 0, []
        run_module.time = SimpleNamespace(monotonic=lambda: self.now)

    def on_step(self, step, metrics):
        self.now += 60 * self.minutes
        if step == self.killed_in:
            os.kill(os.getpid(), signal.SIGKILL)

    def on_save(self, step, path):
        if path.parent.name == "checkpoints":
            self.seen.append(sorted(int(name[5:]) for name in os.listdir(path.parent)))


@pytest.mark.parametrize(
    ("minutes", "settings", "seen", "left"),
    [
        (4, {}, [[3], [6]], []),  # a fourth step would end 16 minutes after the last checkpoint
        (20, {}, [[step] for step in range(1, 8)], []),
        (1, {}, [], []),
        (20, {"save_minutes": 0}, [], []),
        (4, {"need_optim_ckpt": True}, [[3], [6], [8]], [8]),
        (4, {"save_every": 4}, [[3], [4], [4, 7], [4, 8]], [4, 8]),
    ],
)
def test_the_last_timed_checkpoint_is_kept_until_the_model_is_saved(sft, tmp_path, minutes, settings, seen, left):
    plain = coati.train_sft(replace(sft, save_path=tmp_path / "plain", **settings)).path
    timed = coati.train_sft(replace(sft, **settings), [clock := Clock(minutes)]).path
    assert clock.seen == seen and [int(path.name[5:]) for path in sorted(timed.glob("checkpoints/*"))] == left
    assert outcome(timed) == outcome(plain) and sorted(os.listdir(timed)) == sorted(os.listdir(plain))


def train_until_killed(config, folder):
    """Only the second rank's clock runs."""
    os.chdir(folder)
    is_first = os.environ["RANK"] == "0"
    coati.train_grpo(config, [Clock(0, killed_in=5) if is_first else Clock(6)])


def train_in(folder, config):
    os.chdir(folder)
    coati.train_grpo(config)


def test_a_default_run_on_two_ranks_survives_a_kill_and_resume_finds_its_folder(tiny, tmp_path):
    settings = {"prompt_dataset": PROMPTS, "reward_fn": count_vowels, "num_episodes": 6, "max_new_tokens": 3}
    settings |= {"experience_batch_size": 2, "group_size": 2, "precision": "fp32", "strategy": "fsdp"}
    config = coati.GRPOConfig(pretrain=tiny.causal("gpt2"), **settings)
    assert Ranks(2, train_until_killed, config, tmp_path).wait()[0] == -signal.SIGKILL
    [folder] = (tmp_path / "runs").iterdir()
    assert os.listdir(folder / "checkpoints") == ["step-000004"]
    for _ in range(2):  # the second finds a finished run, and so starts a new one
        on_ranks(2, train_in, tmp_path, replace(config, resume=True))
    resumed, unbroken = sorted((tmp_path / "runs").iterdir())
    assert resumed == folder and outcome(resumed) == outcome(unbroken)


def with_free(monkeypatch, size):
    monkeypatch.setattr(room, "BESIDE_WEIGHTS", 0)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=10**12, free=size))


def weight_bytes(folder):
    """Of the tensors in all its safetensors files, without their headers."""
    files = [file.read_bytes() for file in folder.rglob("*.safetensors")]
    return sum(len(file) - 8 - int.from_bytes(file[:8], "little") for file in files)


@pytest.mark.parametrize("case", ["sft", "half", "lora", "own base", "reward", "ppo"])
def test_the_room_that_a_run_asks_for_is_what_it_then_writes(tiny, tmp_path, monkeypatch, case):
    shared = {"pretrain": tiny.causal("llama"), "save_path": tmp_path / "run", "need_optim_ckpt": True}
    sft = coati.SFTConfig(dataset=ANSWERS, max_steps=1, **shared)
    sizes = {"num_episodes": 1, "experience_batch_size": 2, "max_new_tokens": 2}
    train, config = {
        "sft": (coati.train_sft, sft),
        "half": (coati.train_sft, replace(sft, export_dtype="bf16")),
        "lora": (coati.train_sft, replace(sft, lora_rank=2)),
        "own base": (coati.train_sft, replace(sft, lora_rank=2, pretrain=None, model="gpt2")),
        "reward": (coati.train_reward_model, coati.RewardConfig(dataset=PAIRS, max_steps=1, **shared)),
        "ppo": (coati.train_ppo, coati.PPOConfig(prompt_dataset=PROMPTS, reward_fn=count_vowels, **sizes, **shared)),
    }[case]
    written = weight_bytes(train(replace(config, save_path=tmp_path / "measured")).path)
    with_free(monkeypatch, 0.99 * written)
    with pytest.raises(coati.UserError, match=r"has no room: .* are free, and the run needs"):
        train(config)
    assert not (tmp_path / "run").exists()
    with_free(monkeypatch, written)
    assert train(config).metrics


def test_a_default_run_needs_room_for_two_checkpoints_unless_they_are_turned_off(sft, monkeypatch):
    model = weight_bytes(Path(sft.pretrain))
    with_free(monkeypatch, 6.9 * model)
    with pytest.raises(coati.UserError, match=r"of which 2 exist at once.*save_minutes 0"):
        coati.train_sft(sft)
    with_free(monkeypatch, model)
    assert coati.train_sft(replace(sft, save_minutes=0)).metrics


def train_with_a_file_limit(config):
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, resource.RLIM_INFINITY))
    with pytest.raises(coati.UserError, match="ulimit -f"):
        coati.train_sft(config)


def test_a_limit_on_files_and_a_quota_are_found_before_the_first_step(sft, tmp_path, monkeypatch):
    def over_quota(*_):
        raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))

    on_ranks(1, train_with_a_file_limit, sft)
    monkeypatch.setattr(os, "posix_fallocate", over_quota)
    with pytest.raises(coati.UserError, match=r"has no room: .*quota"):
        coati.train_sft(sft)
    assert not (tmp_path / "run").exists()


def test_room_for_the_model_is_held_while_the_run_trains_and_only_then(sft, tmp_path):
    def held():
        links = [f"/proc/self/fd/{number}" for number in os.listdir("/proc/self/fd")]
        nameless = [link for link in links if os.path.realpath(link).startswith(f"{tmp_path}/run/#")]
        return sum(512 * os.stat(link).st_blocks for link in nameless)

    class Watch(coati.Callback):
        def on_step(self, step, metrics):
            sizes.append(held())

        def on_save(self, step, path):
            sizes.append(held())

    sizes = []
    path = coati.train_sft(replace(sft, max_steps=2), [Watch()]).path
    exported = sum(file.stat().st_size for file in path.iterdir())
    assert sizes[0] == sizes[1] > exported and sizes[2] == 0
