"""Generation in other processes: --overlap, and what vLLM and Ray's rollout workers stand on."""

import json
import os
import shutil
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pickle import dumps, loads

import pytest
import torch
from peft.tuners import lora
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import coati
from coati.batch import Row
from coati.cli import main
from coati.deferred import read
from coati.distributed.workers import Subprocess, attempt
from coati.models import ActorNetwork, Source, Tuning
from coati.models.lora import merged_weights
from coati.models.weight_files import as_in_files
from coati.rollout import placement, remote
from coati.strategies.spec import OptimizerConfig
from coati.trainer import rl_setup
from tests.support.forks import on_ranks
from tests.support.models import plain_lm, plain_log_probs, weight_gap
from tests.support.runs import count_vowels, engine_of, outcome


class Thread:
    """A worker that needs no imports of its own."""

    def __init__(self, name, variables):
        self.name, self.held, self.queue = name, {}, ThreadPoolExecutor(1)
        self.close = self.queue.shutdown

    def share(self, bucket):
        return bucket

    def submit(self, work, *arguments):
        def answer(request):
            if isinstance(result := attempt(self.name, work, self.held, *loads(request)), Exception):
                raise result
            return result

        return self.queue.submit(answer, dumps(arguments))


def use_threads(setattr):
    setattr(placement, "Subprocess", Thread)
    setattr(rl_setup, "init_worker", lambda *_: None)
    setattr(remote, "BUCKET_BYTES", 20_000)


@pytest.fixture
def config(tiny, tmp_path):
    settings = {"prompt_dataset": [{"prompt": "My phone"}], "reward_fn": count_vowels, "max_new_tokens": 4, "lr": 1e-2}
    settings |= {"experience_batch_size": 4, "num_episodes": 4, "precision": "fp32", "overlap": True, "resume": True}
    return coati.PPOConfig(pretrain=tiny.causal("gpt2"), save_path=tmp_path / "run", **settings)


def test_overlapped_replies_are_exactly_one_episode_stale_and_a_resume_keeps_them(config, tmp_path, monkeypatch):
    result = coati.train_ppo(config := replace(config, save_every=1, keep_checkpoints=4))
    assert [line["rollout_gap"] > 1e-3 for line in result.metrics] == [False, True, True, True]
    assert all(line["first_ratio_error"] < 1e-4 for line in result.metrics)
    use_threads(monkeypatch.setattr)
    after_one = plain_lm(coati.train_ppo(replace(config, num_episodes=1, save_path=tmp_path / "one")).path)
    prompt = AutoTokenizer.from_pretrained(config.pretrain)("My phone").input_ids
    third = json.loads((result.path / "checkpoints/step-000002/state.json").read_text())["trainer"]["ahead"]
    assert len(third) == 4
    for reply in third:
        wanted = plain_log_probs(after_one, Row.reply(prompt, reply["tokens"])).tolist()
        assert reply["log_probs"] == pytest.approx(wanted, abs=1e-4)
    copy = shutil.copytree(result.path, tmp_path / "copy", ignore=shutil.ignore_patterns("step-00000[34]"))
    (copy / "run.json").write_text((copy / "run.json").read_text().replace('"finished"', '"running"'))
    assert outcome(coati.train_ppo(replace(config, save_path=copy)).path) == outcome(result.path)


def run_with_threads(commands):
    use_threads(setattr)
    for command in commands:
        main(command)


def test_weights_stream_from_sharding_strategies(cases):
    cells = [("ppo", "colossalai_zero2 --overlap"), ("ppo-lora", "deepspeed_zero3 --overlap")]
    on_ranks(2, run_with_threads, [[*cases.command(*cell, 2), "--num_episodes", "3"] for cell in cells])
    alone = [[*cases.command(case, "naive --overlap", 1), "--num_episodes", "3"] for case, _ in cells]
    on_ranks(1, run_with_threads, alone)
    for (case, label), command in zip(cells, alone, strict=True):
        runs = cases.path(case, f"{label} on 2"), cases.path(case, "naive --overlap on 1")
        assert weight_gap(*map(plain_lm, (*runs, command[command.index("--pretrain") + 1]))) < 1e-4


def test_under_lora_only_the_adapter_travels(config, monkeypatch):
    use_threads(monkeypatch.setattr)
    names = set()
    monkeypatch.setattr(remote.NativeGenerator, "receive", lambda self, weights: names.update(dict(weights)))
    coati.train_ppo(replace(config, lora_rank=2, num_episodes=1))
    assert names and all("lora_" in name for name in names)


def test_a_failed_weight_update_stops_the_run(config, monkeypatch):
    use_threads(monkeypatch.setattr)
    commits = iter([1, 0])
    monkeypatch.setattr(remote.Generator, "commit", lambda self: 1 / next(commits))
    with pytest.raises(coati.TrainingError, match=r"new weights did not reach .* raised ZeroDivisionError"):
        coati.train_ppo(config)


def test_an_engine_that_quietly_runs_other_weights_stops_the_run(config, monkeypatch):
    use_threads(monkeypatch.setattr)
    monkeypatch.setattr(placement, "_has_own_devices", lambda *_: True)
    monkeypatch.setattr(remote.NativeGenerator, "receive", lambda *_: None)
    with pytest.raises(coati.TrainingError, match="does not run the same model"):
        coati.train_ppo(replace(config, overlap=False, lr=0.1, kl_coef=0))


def test_half_updated_weights_never_generate():
    held = {"generator": type("Stub", (), {"receive": lambda *_: None})(), "version": 4}
    remote._receive(held, {})
    with pytest.raises(coati.TrainingError, match="does not have the weights of optimizer step 4"):
        remote._complete(held, 4, [], None)


def test_a_worker_that_dies_is_reported():
    worker = Subprocess("The engine", {})
    assert worker.submit(len).result(60) == 0
    os.kill(worker.process.pid, signal.SIGTERM)
    assert worker.submit(len).result(60) == 0, "it outlives a signal, so that the trainer can reach a checkpoint"
    os.kill(worker.process.pid, signal.SIGKILL)
    with pytest.raises(coati.TrainingError, match="The engine died with status -9"):
        worker.submit(len).result(60)
    worker.close()


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_merged_weights_are_what_peft_merges(tiny, family):
    actor = engine_of(ActorNetwork, tiny.causal(family), Tuning(lora_rank=2), optimizer=OptimizerConfig(1, 1))
    for weight in actor.trainable.values():
        torch.nn.init.normal_(weight)
    got = {name: read(weight) for name, weight in merged_weights(actor.module.transformer).items()}
    torch.testing.assert_close(got, dict(actor.module.model.merge_and_unload().state_dict()))


def test_adapters_are_merged_a_block_at_a_time_on_the_engines_device(tiny, monkeypatch):
    model = ActorNetwork(Source.open(tiny.causal("llama"), "--pretrain"), Tuning(lora_rank=2)).transformer
    updates, make = [], lora.Linear.get_delta_weight
    monkeypatch.setattr(lora.Linear, "get_delta_weight", lambda *given: updates.append(make(*given)) or updates[-1])
    merged = {len(updates) for _ in as_in_files(model, merged_weights(model, "meta"), "meta", torch.bfloat16)}
    assert merged == {0, 7, 14}, "each block has seven adapted layers"
    assert all(update.is_meta for update in updates)


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_vllm_is_given_what_the_models_files_would_hold(family, tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = AutoConfig.for_model(family, vocab_size=20, num_hidden_layers=1, **sizes)
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path)
    got = dict(as_in_files(model, merged_weights(model), "cpu", torch.float32))
    torch.testing.assert_close(got, load_file(tmp_path / "model.safetensors"), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("own_gpus", "size", "wanted"),
    [
        ([], 1, [[["2"]], [["3"]], [["0"]], [["1"]]]),
        ([], 2, [[["2", "3"]], [], [["0", "1"]], []]),
        (["4", "5", "6", "7"], 2, [[["4", "5"], ["6", "7"]], [], [["4", "5"], ["6", "7"]], []]),
    ],
)
def test_which_rank_starts_an_engine_on_which_gpus(own_gpus, size, wanted):
    places = [("a", "2"), ("a", "3"), ("b", "0"), ("b", "1")]
    assert [placement.engine_devices(places, rank, own_gpus, size) for rank in range(4)] == wanted


@pytest.mark.parametrize(("extra", "words"), [("vllm", "--rollout vllm"), ("ray", "--placement a.yaml")])
def test_without_its_extra_one_message_gives_the_install_command(extra, words, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, extra, None)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.yaml").write_text("- {models: actor, cpu_workers: 1}")
    with pytest.raises(SystemExit, match="2"):
        main(["grpo", *words.split()])
    [line] = capsys.readouterr().err.splitlines()
    assert line.endswith(f'pip install ".[{extra}]"') and not (tmp_path / "runs").exists()
