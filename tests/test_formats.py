"""What a release stored opens in every later one."""

import json
import runpy
import shutil
from pathlib import Path

import pytest
import torch

import coati
from coati.batch import Row
from coati.cli import main
from coati.models import ActorNetwork
from tests.support.runs import ROOT, engine_of, read_rows


@pytest.fixture
def expected(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/fixtures/format-1", tmp_path / "copy"))
    return json.loads(Path("expected.json").read_text())


def test_a_reward_model_gives_the_scores_that_it_did(expected):
    scores = coati.score(coati.ScoreConfig(rm_path="reward", dataset="rows.jsonl", precision="fp32"))
    assert scores == [pytest.approx(row, abs=1e-5) for row in expected["scores"]]


@pytest.mark.parametrize("folder", ["ppo", "ppo/adapter"])
def test_a_policy_and_its_adapter_give_the_log_probs_that_they_did(expected, folder):
    got = engine_of(ActorNetwork, folder).infer([Row.reply([3, 4, 6], [token]) for token in range(13)])
    torch.testing.assert_close(torch.cat(got), torch.tensor(expected["logits"]).log_softmax(0), atol=1e-5, rtol=0)


def test_a_checkpoint_resumes_to_the_end_that_the_unbroken_run_had(expected, messages):
    main(expected["commands"]["interrupted"].split())
    *_, last = lines = read_rows(Path("interrupted/metrics.jsonl"))
    assert "Resuming after step 2" in messages.text and [line["step"] for line in lines] == [1, 2, 3, 4]
    assert {key: last[key] for key in expected["last_episode"]} == pytest.approx(expected["last_episode"], rel=1e-3)


def test_finished_runs_are_recognised_and_reported(expected, messages):
    for name in ("reward", "ppo"):
        main([*expected["commands"][name].split(), "--resume"])
    assert messages.text.count("has finished already") == 2
    main(["report", "reward", "ppo", "interrupted"])
    assert "interrupted" in Path("report.html").read_text()


@pytest.fixture
def program(expected):
    shutil.copytree(ROOT / "tests/fixtures/first-release", ".", dirs_exist_ok=True)
    return runpy.run_path("program.py")["train"], json.loads(Path("expected.json").read_text())


def assert_same_lines(result, wanted):
    for ours, theirs in zip(result.metrics, wanted, strict=True):
        assert {key: ours[key] for key in theirs} == pytest.approx(theirs, rel=1e-3, abs=2e-5)


@pytest.mark.parametrize("name", ["sft", "reward", "dpo", "grpo", "ppo"])
def test_a_program_gives_the_numbers_that_the_first_release_gave(program, name):
    train, wanted = program
    older_rules = {"data_version": 1} if name == "sft" else {}  # that release split its first prompt wrongly
    assert_same_lines(train(name, save_path="fresh", **older_rules), wanted[name])


@pytest.mark.parametrize("name", ["sft", "reward", "dpo", "grpo"])
def test_a_checkpoint_of_the_first_release_resumes_on_its_own_tokens(program, name, messages):
    train, wanted = program
    assert_same_lines(train(name), wanted[name])
    assert "Resuming after step 2" in messages.text
    assert_same_lines(train(name), wanted[name])
    assert "has finished already" in messages.text
