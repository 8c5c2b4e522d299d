"""The graphs are traced as on a GPU, and then run as they are: building them would take minutes."""

import json

import pytest
import torch

import coati
from coati import assembly
from coati.strategies import compiling
from tests.support.runs import PROMPTS, count_vowels, outcome


@pytest.fixture
def graphs(monkeypatch):
    traced = []
    monkeypatch.setattr(compiling, "BACKEND", lambda graph, inputs: traced.append(graph) or graph.forward)
    yield traced
    torch._dynamo.reset()


@pytest.fixture
def ppo(tiny, tmp_path):
    def train(name, callbacks=(), **settings):
        settings = {"prompt_dataset": PROMPTS, "reward_fn": count_vowels, "num_episodes": 5, **settings}
        settings |= {"experience_batch_size": 5, "train_batch_size": 3, "max_new_tokens": 6, "precision": "fp32"}
        config = coati.PPOConfig(pretrain=tiny.causal("llama"), save_path=tmp_path / name, **settings)
        return coati.train_ppo(config, callbacks).path

    return train


def was_compiled(folder):
    return json.loads((folder / "run.json").read_text())["settings"]["compile"]


def test_compiled_blocks_give_the_same_run_and_are_not_traced_again_as_lengths_change(ppo, graphs):
    counts = []

    class Counter(coati.Callback):
        def on_episode(self, *_):
            counts.append(len(graphs))

    plain = ppo("plain")
    assert not graphs and not was_compiled(plain)
    compiled = ppo("compiled", [Counter()], compile=True)
    assert was_compiled(compiled) and counts == [counts[0]] * 5 and counts[0] > 0
    for got, wanted in zip(outcome(compiled)["metrics.jsonl"], outcome(plain)["metrics.jsonl"], strict=True):
        assert got == pytest.approx(wanted, rel=1e-4, abs=1e-5)


def test_blocks_that_compile_wrongly_are_reported_and_not_used(ppo, graphs, monkeypatch, messages):
    monkeypatch.setattr(compiling, "BACKEND", lambda graph, _: lambda *a: [-x for x in graph.forward(*a)])
    folder = ppo("compiled", compile=True, num_episodes=1)
    assert "failed their check" in messages.text and not was_compiled(folder)
    assert outcome(folder) == outcome(ppo("plain", num_episodes=1))


@pytest.mark.parametrize(("threshold", "pays"), [(0, True), (assembly.WORTH_COMPILING_SECONDS, False)])
def test_on_a_gpu_only_a_long_run_compiles(ppo, monkeypatch, threshold, pays):
    asked, start = [], assembly.Assembly.__init__

    def as_on_a_gpu(self, *arguments):
        start(self, *arguments)
        self.compiled = None

    monkeypatch.setattr(assembly.Assembly, "__init__", as_on_a_gpu)
    monkeypatch.setattr(assembly, "WORTH_COMPILING_SECONDS", threshold)
    monkeypatch.setattr(coati.strategies.Strategy, "compile", lambda self: asked.append(self) or True)
    assert was_compiled(ppo("run", num_episodes=4)) is pays and len(asked) == pays
