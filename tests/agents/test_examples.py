"""examples/agents: their data, their rules, and the commands of docs/agents.md."""

import json
import re
import runpy
import shlex

import pytest

from coati.cli import main
from tests.support.runs import ROOT, read_rows

CALCULATOR, GUESSING = (runpy.run_path(str(ROOT / f"examples/agents/{name}.py")) for name in ("calculator", "guessing"))


def written(example, folder):
    example["write_data"](folder)
    return [read_rows(folder / f"{name}.jsonl") for name in ("traces", "train", "test")]


def test_the_calculator_holds_out_its_products_and_most_traces_guess(tmp_path):
    def factors(messages):
        return tuple(sorted(map(int, re.findall(r"\d+", messages[0]["content"]))))

    traces, train, test = written(CALCULATOR, tmp_path)
    seen = {factors(row["messages"]) for row in traces} | {factors(row["prompt"]) for row in train}
    for row in test:
        a, b = factors(row["prompt"])
        assert (a, b) not in seen and row["answer"] == str(a * b)
    assert 0.2 < sum(len(row["messages"]) == 4 for row in traces) / len(traces) < 0.5


def test_the_game_holds_out_its_ranges(tmp_path):
    traces, train, test = written(GUESSING, tmp_path)
    seen = {row["messages"][0]["content"] for row in traces} | {row["prompt"][0]["content"] for row in train}
    assert test and not seen & {row["prompt"][0]["content"] for row in test}


@pytest.mark.parametrize(
    "replies, steps",
    [
        ("365", [("+", 0, False), ("-", 0, False), ("", 1, True)]),
        ("932", [("-", -0.5, False), ("+", 0, False), ("+", -0.5, True)]),
        ("x5", [("?", -0.5, False), ("", 1, True)]),
    ],
)
def test_the_games_rules(replies, steps):
    game = GUESSING["Guessing"]()
    game.reset(low=1, high=7, secret=5)
    assert [game.step(reply) for reply in replies] == steps


@pytest.mark.extra
def test_the_manuals_commands_learn_the_game(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    GUESSING["write_data"](tmp_path / "data")
    section = (ROOT / "docs/agents.md").read_text().partition("### A guessing game")[2].replace("\\\n", "")
    for command in re.findall(r"^coati (.*)", section, re.MULTILINE):
        main(shlex.split(command))
    before = json.loads((tmp_path / "runs/game/run.json").read_text())["start"]["metrics"]
    after = read_rows(tmp_path / "runs/game/metrics.jsonl")[-1]
    assert after["eval/reward/won"] >= before["eval/reward/won"] + 0.3
