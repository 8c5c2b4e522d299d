"""The starting model's evaluation and --lr auto."""

import json
import random
import shutil
from dataclasses import replace

import pytest

import coati
from coati.cli.parser import parse
from coati.trainer import SFTTrainer
from tests.support.runs import ANSWERS, PROMPTS, count_vowels, outcome


@pytest.fixture
def config(tiny, tmp_path):
    settings = {"num_episodes": 2, "experience_batch_size": 16, "group_size": 4, "max_new_tokens": 4, "lr": 0.01}
    settings |= {"prompt_dataset": PROMPTS, "eval_dataset": PROMPTS[:3], "reward_fn": count_vowels}
    return coati.GRPOConfig(pretrain=tiny.causal("gpt2"), save_path=tmp_path / "run", **settings)


def test_evaluating_the_start_changes_no_log_and_no_weight(config, tmp_path):
    def noisy(prompts, completions, trainer_state, **columns):
        return [random.random() + trainer_state.global_step / trainer_state.max_steps for _ in completions]

    results = []
    for asked in (True, False):
        random.seed(0)
        results.append(
            coati.train_grpo(replace(config, reward_fn=noisy, eval_start=asked, save_path=tmp_path / f"{asked}"))
        )
    assert outcome(results[0].path) == outcome(results[1].path) and results[0].start and not results[1].start


def test_the_start_is_the_untrained_model_also_after_a_resume(config, tmp_path):
    def untrained(**changes):
        [line] = coati.train_grpo(replace(config, lr=0, num_episodes=1, save_path=tmp_path / "0", **changes)).metrics
        return {key: value for key, value in line.items() if key.startswith("eval/")}

    resumable = replace(config, need_optim_ckpt=True, resume=True)
    assert coati.train_grpo(replace(resumable, num_episodes=1)).start == (wanted := untrained())
    assert coati.train_grpo(resumable).start == coati.train_grpo(resumable).start == wanted
    assert len(json.loads((tmp_path / "run/run.json").read_text())["start"]["samples"]) == 3
    other = {"eval_dataset": PROMPTS[3:]}
    assert coati.train_grpo(replace(resumable, num_episodes=3, **other)).start == untrained(**other) != wanted


@pytest.mark.parametrize("width", [576, 768, 2000, 4096, 8192])
def test_auto_is_the_published_rule_for_sft_with_lora(width):
    assert SFTTrainer.default_rates.rate(width, True) == pytest.approx(5e-4 * (2000 / width) ** 0.78, rel=0.05)


def test_auto_is_every_trainers_default():
    assert {parse([name])[1].lr for name in ("sft", "reward", "dpo", "kto", "ppo", "grpo", "distill")} == {"auto"}


def test_a_run_notes_its_automatic_rate_and_keeps_it(tiny, tmp_path, monkeypatch):
    settings = {"dataset": ANSWERS[:1], "lr_scheduler": "constant", "need_optim_ckpt": True, "resume": True}
    model = tiny.causal("llama", hidden_size=320, num_hidden_layers=1)
    config = coati.SFTConfig(pretrain=model, lora_rank=2, max_steps=1, save_path=tmp_path, **settings)
    coati.train_sft(config)
    monkeypatch.setattr("coati.assembly.resolve.AUTO_WIDTH", 1)
    assert [line["lr"] for line in coati.train_sft(replace(config, max_steps=2)).metrics] == [2.1e-3] * 2
    shutil.rmtree(tmp_path / "checkpoints")
    assert [line["lr"] for line in coati.train_sft(replace(config, max_steps=2)).metrics] == [2.1e-3] * 2, "finished"


def test_auto_is_the_one_word_that_a_rate_takes(tmp_path):
    (tmp_path / "flags.yaml").write_text("lr: auto")
    for words in (
        ["ppo", "--lr", "auto"],
        ["plan", "sft", "--lr", "auto"],
        ["dpo", "--config", f"{tmp_path}/flags.yaml"],
    ):
        assert parse(words)[1].lr == "auto"
    with pytest.raises(coati.UserError, match="a finite number or auto"):
        coati.SFTConfig(lr="fast")
