"""A command's stdout holds its result and nothing else."""

import json
import subprocess
import sys

import pytest

from coati.cli import main
from tests.support.runs import PROMPTS, run, write_rows

CHATTY = """
import atexit, os, sys
print("importing")
def reward(completions):
    print("scoring")
    print("past the redirection", file=sys.__stdout__)
    os.system("echo from a child")
    return [1.0] * len(completions)
def until_exit(completions):
    atexit.register(print, "leaving")
    return reward(completions)
"""


@pytest.fixture
def flags(tiny, tmp_path):
    (tmp_path / "chatty.py").write_text(CHATTY)
    prompts = write_rows(tmp_path / "prompts.jsonl", PROMPTS[:2])
    model = [f"--pretrain={tiny.causal('gpt2')}", "--max_new_tokens=2", "--samples=1"]
    return [*model, f"--prompt_dataset={prompts}", f"--reward_fn={tmp_path}/chatty.py:"]


def test_what_a_reward_prints_goes_to_stderr_and_the_caller_gets_stdout_back(flags, capfd):
    main(["eval", "--json", *flags[:-1], flags[-1] + "reward"])
    out, err = capfd.readouterr()
    assert json.loads(out)["reward"] == 1 and all(text in err for text in ("importing", "scoring", "past", "child"))
    subprocess.run(["echo", "mine again"])
    assert capfd.readouterr().out == "mine again\n"


def test_in_a_process_of_its_own_that_lasts_until_it_exits(flags):
    done = run(sys.executable, "-m", "coati", "generate", "--batch_size=1", *flags[:-1], flags[-1] + "until_exit")
    assert [json.loads(line)["scores"] for line in done.stdout.splitlines()] == [[1], [1]]
    assert all(text in done.stderr for text in ("importing", "scoring", "past", "child", "leaving"))
