"""What the second release stored goes on under the defaults that it had, and ends with the numbers that it gave."""

import json
import runpy
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import coati
from coati.batch import Row
from coati.cli import main
from coati.models import ActorNetwork
from tests.support.runs import ROOT, engine_of, read_rows

RUNS = ["sft", "parquet", "excel", "built-in", "wide", "reward", "dpo", "kto", "grpo", "ppo", "distill"]


@pytest.fixture
def program(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/fixtures/second-release", tmp_path / "copy"))
    return SimpleNamespace(**runpy.run_path("program.py"), expected=json.loads(Path("expected.json").read_text()))


def assert_same_lines(lines, wanted):
    for ours, theirs in zip(lines, wanted, strict=True):
        assert {key: ours[key] for key in theirs} == pytest.approx(theirs, rel=1e-3, abs=2e-5)


@pytest.mark.parametrize("name", RUNS)
def test_an_interrupted_run_ends_as_the_unbroken_one_did(program, name, messages):
    encoding = {"encoding": "cp1252"} if name == "excel" else {}  # that release guessed it
    assert_same_lines(program.train(name, **encoding).metrics, program.expected["runs"][name])
    assert "Resuming after step 2" in messages.text
    assert_same_lines(program.train(name, **encoding).metrics, program.expected["runs"][name])
    assert "has finished already" in messages.text


@pytest.mark.parametrize(("name", "folder"), [("sft", "tuned"), ("reward", "reward")])
def test_a_finished_run_is_recognised(program, name, folder, messages):
    assert len(program.train(name, save_path=folder, max_steps=2).metrics) == 2
    assert "has finished already" in messages.text


def test_a_finished_run_at_a_default_rate_is_recognised(program, messages):
    settings = {"pretrain": "wide", "dataset": "rows.jsonl", "precision": "fp32", "lora_rank": 1, "max_steps": 4}
    coati.train_sft(coati.SFTConfig(**settings, save_path="sweep/sft_seed-0", resume=True))
    assert "has finished already" in messages.text


@pytest.mark.parametrize("folder", ["tuned", "tuned/adapter"])
def test_an_export_and_its_adapter_give_the_log_probs_that_they_did(program, folder):
    prompt, wanted = program.expected["prompt"], torch.tensor(program.expected["log_probs"])
    got = engine_of(ActorNetwork, folder).infer([Row.reply(prompt, [token]) for token in range(len(wanted))])
    torch.testing.assert_close(torch.cat(got), wanted, atol=1e-5, rtol=0)


def test_a_reward_model_gives_the_scores_that_it_did(program):
    scores = coati.score(coati.ScoreConfig(rm_path="reward", dataset=program.PAIRS, precision="fp32", data_version=2))
    assert scores == [pytest.approx(row, abs=1e-5) for row in program.expected["scores"]]


def test_interrupted_generation_goes_on_to_the_same_replies(program, messages):
    rows = coati.generate(program.generating())
    assert "Resuming after batch 1" in messages.text
    assert rows == [row | {"scores": pytest.approx(row["scores"], abs=1e-5)} for row in program.expected["replies"]]


def test_a_sweep_skips_its_finished_run_and_resumes_the_other(program, capfd):
    main(["sweep", "sweep.yaml", "--save_path", "sweep"])
    assert "Skipping sft_seed-0: it is finished" in capfd.readouterr().err
    assert "Resuming after step 2" in Path("sweep/logs/sft_seed-1.log").read_text()
    assert_same_lines(read_rows(Path("sweep/sft_seed-1/metrics.jsonl")), program.expected["sweep"])
