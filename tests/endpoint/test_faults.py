"""An agent that fails costs its own sample, and leaves no process behind."""

import asyncio
import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path
from urllib.error import HTTPError

import pytest

from coati.errors import TrainingError, UserError
from tests.endpoint.test_training import played
from tests.support import tool_file
from tests.support.outside_agents import post
from tests.support.runs import ROOT, flags, read_rows, write_rows
from tests.support.waiting import is_running, wait_for

ASKED = [{"role": "user", "content": "Task 1."}]

# It runs the row's `code` between a call and its reward, and starts a child that would outlive it.
PROGRAM = """
import json, os, subprocess, sys, time
from tests.support.outside_agents import post
row = json.load(sys.stdin)
child = subprocess.Popen(["sleep", "600"])
with open(row["pids"], "a") as file:
    file.write(f"{os.getpid()} {child.pid} ")
post(os.environ["OPENAI_BASE_URL"], os.environ["OPENAI_API_KEY"], messages=[{"role": "user", "content": "Go."}])
exec(row["code"])
print(0.5)
"""


@pytest.fixture
def program(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    (tmp_path / "my agent.py").write_text(PROGRAM)
    return shlex.join([sys.executable, str(tmp_path / "my agent.py")])


def play(callers, folder, agent, rows, **settings):
    """The first sample of each row, in the rows' order. The second shares its fate."""
    sizes = {"experience_batch_size": 2 * len(rows), "train_batch_size": 2 * len(rows), "prompt_order": "file"}
    samples = played(callers["qwen2_5"], agent, rows, save_path=folder / "run", **sizes | settings)
    assert [bool(sample.fault) for sample in samples[::2]] == [bool(sample.fault) for sample in samples[1::2]]
    [line] = read_rows(folder / "run" / "metrics.jsonl")
    assert line["dropped_samples"] == sum(bool(sample.fault) for sample in samples)
    return samples[::2]


def all_have_ended(file):
    pids = list(map(int, Path(file).read_text().split()))
    assert pids
    return not any(map(is_running, pids))


@pytest.mark.parametrize("is_async", [False, True])
def test_a_function_that_fails(callers, tmp_path, is_async):
    def solve(base_url, api_key, how):
        if how != "silent":
            post(base_url, api_key, messages=ASKED)
        if how == "raises":
            raise ValueError(f"no luck with {api_key}")
        if how == "exits":
            sys.exit(3)
        return {"text": "good", "none": None}.get(how, 1.0)

    def plain(base_url, api_key, how):
        time.sleep(8 * (how == "hangs"))
        return solve(base_url, api_key, how)

    async def solve_async(base_url, api_key, how):
        await asyncio.sleep(600 * (how == "hangs"))
        return await asyncio.to_thread(solve, base_url, api_key, how)

    faults = {
        "raises": f"raised ValueError (no luck with KEY) at {__file__}",
        "exits": "raised SystemExit",
        "hangs": "did not end within --agent_timeout 4",
        "silent": "got no reply from the model",
        "text": "must return a number or None",
        "none": "gave no reward, and there is no other",
    }
    rows = [{"how": how} for how in ("well", *faults)]
    sound, *failed = play(callers, tmp_path, solve_async if is_async else plain, rows, agent_timeout=4)
    assert sound.reward == 1 and sound.fault is None
    for sample, wanted in zip(failed, faults.values(), strict=True):
        assert wanted in sample.fault and not sample.is_finite


def test_a_command_that_fails(callers, tmp_path, program, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-real")
    monkeypatch.setenv("COATI_JUDGE_KEY", "sk-real")
    faults = {
        "1 / 0": "ended with status 1, after: 'ZeroDivisionError",
        "os.kill(os.getpid(), 9)": "ended with status -9",
        "time.sleep(600)": "did not end within --agent_timeout 10",
        "while True: print('x' * 10**5)": "printed more than 16 MiB",
    }
    codes = ["assert 'sk-real' not in str(os.environ)", *faults]
    rows = [{"code": code, "pids": str(tmp_path / "pids")} for code in codes]
    sound, *failed = play(callers, tmp_path, None, rows, agent_command=program, agent_timeout=10)
    assert sound.reward == 0.5 and sound.fault is None
    for sample, wanted in zip(failed, faults.values(), strict=True):
        assert wanted in sample.fault
    wait_for(lambda: all_have_ended(tmp_path / "pids"))


@pytest.mark.parametrize("number", [signal.SIGKILL, pytest.param(signal.SIGTERM, marks=pytest.mark.extra)])
def test_agents_end_when_coati_is_stopped(callers, tmp_path, program, number):
    pids = tmp_path / "pids"
    rows = write_rows(tmp_path / "rows.jsonl", [{"code": "time.sleep(600)", "pids": str(pids)}])
    settings = flags(
        pretrain=callers["qwen2_5"], prompt_dataset=rows, agent_command=program, save_path=tmp_path / "run"
    )
    command = [sys.executable, "-m", "coati", "grpo", *settings, *flags(experience_batch_size=2, group_size=2)]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        try:
            wait_for(lambda: pids.exists() and len(pids.read_text().split()) == 4)
            os.kill(process.pid, number)
            wait_for(lambda: all_have_ended(pids))
            assert process.wait(120)
        finally:
            process.kill()


def test_a_key_dies_with_its_trajectory(callers, tmp_path):
    keys, statuses = [], []

    def solve(base_url, api_key, is_last):
        post(base_url, api_key, messages=ASKED)
        if not is_last:
            keys.append(api_key)
            return 1.0

        def is_refused():
            try:
                post(base_url, keys[0], messages=ASKED, n=0)  # while the key lives, this gets a 400
            except HTTPError as error:
                statuses.append(error.code)
            return statuses[-1] == 401

        wait_for(lambda: keys and is_refused())
        return 2.0

    samples = play(callers, tmp_path, solve, [{"is_last": False}, {"is_last": True}])
    assert [(sample.reward, len(sample.turn_lengths)) for sample in samples] == [(1, 1), (2, 1)] and 401 in statuses


def test_an_agent_that_meets_a_limit_is_cut_off_and_trained(callers, tmp_path):
    def solve(base_url, api_key, how):
        post(base_url, api_key, messages=ASKED, max_tokens=30)
        try:
            while True:
                post(base_url, api_key, messages=[{"role": "user", "content": "1 " * (1 if how == "loops" else 300)}])
        except HTTPError:
            if how != "recovers":
                raise
        post(base_url, api_key, messages=ASKED)
        return 1.0

    rows = [{"how": how} for how in ("loops", "overflows", "recovers")]
    settings = {"max_turns": 3, "reward_fn": tool_file.last_digit, "max_new_tokens": 150, "temperature": 0.1}
    samples = play(callers, tmp_path, solve, rows, **settings)
    outcomes = [(one.cut_off, len(one.turn_lengths), one.reward_parts["agent"]) for one in samples]
    assert outcomes == [("max_turns", 3, 0), ("max_seq_len", 1, 0), (None, 2, 1)]


def test_a_run_stops_if_its_agents_keep_failing(callers, tmp_path):
    with pytest.raises(TrainingError, match=r"16 samples in a row were dropped.*got no reply"):
        played(callers["qwen2_5"], lambda base_url, api_key: 1.0, save_path=tmp_path, num_episodes=5)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"agent": lambda base_url, api_key, question: 0}, "missing a required argument: 'question'.*start"),
        ({"agent": None, "agent_command": "no-such-program x"}, "no program that can be run"),
        ({"agent": None, "agent_command": "python 'x"}, "Check its quotes"),
        ({"agent": print, "tools": tool_file.add}, "does not go with tools"),
    ],
)
def test_an_agent_that_cannot_start_is_refused_at_once(callers, tmp_path, settings, message):
    with pytest.raises(UserError, match=message):
        played(callers["qwen2_5"], save_path=tmp_path, **settings)
