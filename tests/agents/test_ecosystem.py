"""The examples for OpenEnv and `verifiers`, with the real packages. `make ecosystem` installs those, and runs this."""

import asyncio
import runpy
import socket
import subprocess
import sys
import time
from contextlib import contextmanager

import pytest

from coati.cli import main
from tests.support.runs import ROOT, flags, free_port, outcome, read_rows, run

pytestmark = pytest.mark.extra

EXAMPLES = ROOT / "examples/agents"
GUESSING = runpy.run_path(str(EXAMPLES / "guessing.py"))
SMALL = flags(max_new_tokens=3, num_episodes=2, experience_batch_size=16, lr=3e-4, precision="fp32")


@pytest.fixture(scope="module")
def game(tmp_path_factory):
    """A folder with the game's data, and a `player` that has begun to learn its rules."""
    root = tmp_path_factory.mktemp("game")
    GUESSING["write_data"](root)
    settings = flags(dataset=root / "traces.jsonl", max_datasets_size=1600, lr=1e-3, save_path=root / "player")
    main(["sft", "--model", "llama", "--precision", "fp32", *settings])
    return root


@contextmanager
def openenv_server():
    port = free_port()
    with subprocess.Popen([sys.executable, EXAMPLES / "openenv_server.py", str(port)]) as server:
        try:
            while not is_listening(port):
                assert server.poll() is None
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.kill()


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def test_training_through_openenv_equals_training_on_the_game_itself(request, tmp_path, monkeypatch):
    monkeypatch.setenv("GRADIO_ANALYTICS_ENABLED", "False")
    pytest.importorskip("openenv")
    game = request.getfixturevalue("game")
    usual = ["ppo", *SMALL, *flags(pretrain=game / "player", prompt_dataset=game / "train.jsonl")]
    main([*usual, *flags(environment=f"{EXAMPLES}/guessing.py:Guessing", save_path=tmp_path / "local")])
    with openenv_server() as url:
        monkeypatch.setenv("OPENENV_URL", url)
        main([*usual, *flags(environment=f"{EXAMPLES}/openenv_client.py:Remote", save_path=tmp_path / "remote")])
    assert outcome(tmp_path / "remote") == outcome(tmp_path / "local")
    assert len({row["reward"] for row in read_rows(tmp_path / "remote/samples.jsonl")}) > 1


def test_training_on_a_verifiers_environment_gives_each_trajectory_the_games_reward(request, tmp_path):
    pytest.importorskip("verifiers")
    game, agent = request.getfixturevalue("game"), EXAMPLES / "verifiers_agent.py"
    run(sys.executable, agent, tmp_path / "tasks.jsonl")
    settings = flags(pretrain=game / "player", prompt_dataset=tmp_path / "tasks.jsonl", agent=f"{agent}:solve")
    main(["grpo", *SMALL, *settings, *flags(group_size=4, log_samples="all", save_path=tmp_path / "run")])
    rows, samples = read_rows(game / "train.jsonl"), read_rows(tmp_path / "run/samples.jsonl")
    for sample in samples:
        row, replay = rows[sample["columns"]["task_index"]], GUESSING["Guessing"]()
        replay.reset(row["low"], row["high"], row["secret"])
        steps = [replay.step(turn["content"].strip()) for turn in sample["messages"] if turn["role"] == "assistant"]
        assert sample["reward"] == sum(reward for _, reward, _ in steps) and steps[-1][2]
    assert len(samples) == 32 and len({sample["reward"] for sample in samples}) > 1
    assert all(line["grad_norm"] > 0 for line in read_rows(tmp_path / "run/metrics.jsonl"))


def test_an_episode_that_fails_in_verifiers_raises_and_gives_no_reward(monkeypatch):
    pytest.importorskip("verifiers")
    monkeypatch.syspath_prepend(EXAMPLES)
    solve = runpy.run_path(str(EXAMPLES / "verifiers_agent.py"))["solve"]
    with socket.socket() as deaf, pytest.raises(RuntimeError, match=r"(?i)connect"):
        deaf.bind(("127.0.0.1", 0))
        asyncio.run(solve(f"http://127.0.0.1:{deaf.getsockname()[1]}/v1", "key", task_index=0))
