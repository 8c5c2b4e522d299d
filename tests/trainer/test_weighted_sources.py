"""Several weighted sources for the trainers that learn from fixed rows."""

import math
from collections import Counter

import pytest

import coati
from coati.cli.parser import parse
from coati.models import Source
from coati.trainer.supervised import WeightedBatching
from tests.support.forks import Ranks
from tests.support.runs import PAIRS, outcome, read_rows, write_rows

TRAIN = {"sft": coati.train_sft, "reward": coati.train_reward_model, "dpo": coati.train_dpo, "kto": coati.train_kto}
CONFIGS = {"sft": coati.SFTConfig, "reward": coati.RewardConfig, "dpo": coati.DPOConfig, "kto": coati.KTOConfig}
MANY, FEW = PAIRS[:10], PAIRS[10:]


@pytest.fixture
def config(tiny, tmp_path):
    def make(command, name="run", **settings):
        usual = {"pretrain": tiny.causal("llama"), "precision": "fp32", "lr": 1e-3, "save_path": tmp_path / name}
        usual |= {"dataset": [MANY, FEW], "dataset_weights": [1, 3], "batch_size": 4, "max_steps": 4}
        return CONFIGS[command](**usual | settings)

    return make


def test_every_batch_has_the_shares_and_a_source_is_used_up_before_it_comes_again():
    config = coati.SFTConfig(dataset_weights=[3, 0, 1], batch_size=4, max_steps=5)
    batching = WeightedBatching(config, 102, 2, [range(2), range(2, 2), range(2, 102)])
    batches = [batching.indices(step) for step in range(1, 51)]
    assert all(Counter(min(index, 2) for index in batch) == {0: 3, 1: 3, 2: 2} for batch in batches)
    of_large = [index for batch in batches for index in batch if index >= 2]
    assert of_large != sorted(of_large) == list(range(2, 102))
    assert sorted(batching.all_indices()) == sorted({index for batch in batches[:5] for index in batch})


@pytest.mark.parametrize("command", ["sft", "reward", "dpo"])
def test_weights_train_as_repeated_rows_would(config, command):
    weighted = TRAIN[command](config(command, dataset=[MANY[:1], MANY, FEW], dataset_weights=[1, 0, 3]))
    repeated = TRAIN[command](config(command, "repeated", dataset=MANY[:1] + FEW * 3, dataset_weights=None))
    for line, wanted in zip(weighted.metrics, repeated.metrics, strict=True):
        assert line["loss"] == pytest.approx(wanted["loss"], rel=1e-3)


def test_kto_counts_an_answer_as_often_as_it_is_drawn(config):
    [line] = coati.train_kto(config("kto", batch_size=8, max_steps=1)).metrics
    assert line["loss"] == pytest.approx(0.5, abs=1e-4)  # sigmoid(0) for each answer, before any update


@pytest.mark.parametrize("command", ["dpo", "kto"])
def test_references_cover_all_that_is_drawn_on_resuming_and_on_two_ranks(config, command):
    class Crash(coati.Callback):
        def on_step(self, step, metrics):
            assert step < 2

    train, settings = TRAIN[command], {"max_steps": 8, "save_every": 8}  # more than an epoch, but not all of MANY
    whole = train(config(command, "whole", **settings))
    assert all(math.isfinite(line["loss"]) for line in whole.metrics)
    with pytest.raises(AssertionError):
        train(config(command, **settings), [Crash()])
    with pytest.raises(coati.UserError, match="rows"):
        train(config(command, dataset=[PAIRS[:9], PAIRS[9:]], resume=True, **settings))
    assert outcome(train(config(command, resume=True, **settings)).path) == outcome(whole.path)

    halves = config(command, "ranks", batch_size=2, **settings)
    assert Ranks(2, train, halves).wait() == [0, 0]
    for line, wanted in zip(read_rows(whole.path.parent / "ranks/metrics.jsonl"), whole.metrics, strict=True):
        assert line["loss"] == pytest.approx(wanted["loss"], rel=1e-3)


@pytest.mark.parametrize(
    ("weights", "message"),
    [("1", "1 weights, but .* lists 2"), ("0 0", "are 0"), ("1 -1", "at least 0"), ("1 1", "Source 2 of")],
)
def test_a_mistake_is_refused_before_a_model_loads(tiny, tmp_path, monkeypatch, weights, message):
    monkeypatch.setattr(Source, "load", pytest.fail)
    good = write_rows(tmp_path / "a.jsonl", MANY)
    too_long = write_rows(tmp_path / "b.jsonl", [{"prompt": "long " * 9999, "completion": "Yes"}])
    flags = f"--pretrain {tiny.causal('llama')} --dataset {good} {too_long} --save_path {tmp_path}/run"
    with pytest.raises(coati.UserError, match=message):
        coati.train_sft(parse(["sft", *flags.split(), "--dataset_weights", *weights.split()])[1])
