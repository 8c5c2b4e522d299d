"""The advertised commands, run as users run them. Plain transformers and a rule judge what they leave."""

import json
import os
import re
import sys
from pathlib import Path
from statistics import fmean

import torch
from transformers import AutoTokenizer

import coati
from coati.embedded import helpdesk
from coati.recipes import defaults
from coati.recipes.defaults import embedded_stage
from tests.support.models import plain_lm
from tests.support.runs import ROOT, run, torchrun

HELD_OUT = [row["instruction"] for row in helpdesk.prompt_rows(held_out=True)]


def success_and_form(folder):
    tokenizer, prompts = AutoTokenizer.from_pretrained(folder, padding_side="left"), HELD_OUT * 6
    chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
    inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    torch.manual_seed(0)
    tokens = plain_lm(folder).generate(**inputs, do_sample=True, top_k=0, max_new_tokens=40)
    replies = tokenizer.batch_decode(tokens[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    return fmean(map(helpdesk.is_helpful, prompts, replies)), fmean(map(helpdesk.is_well_formed, replies))


def assert_learned(start, end):
    (before, _), (after, well_formed) = success_and_form(start), success_and_form(end)
    print(f"\nlearning | {end.name} | success {before:.3f} -> {after:.3f} | well-formed {well_formed:.3f}")
    assert after - before >= 0.3 and well_formed >= 0.9
    return after


def test_held_out_prompts_are_in_no_training_data():
    training = [*helpdesk.sft_rows(), *helpdesk.pair_rows(), *helpdesk.prompt_rows()]
    assert HELD_OUT and not set(HELD_OUT) & {row["instruction"] for row in training}


def test_the_demo_learns_and_keeps_one_template(tmp_path):
    printed = run(sys.executable, "-m", "coati", "demo", "--seed", "1", "--save_path", tmp_path).stdout
    success = assert_learned(tmp_path / "sft", tmp_path / "ppo")
    assert all(word in printed for word in ("BEFORE PPO", "AFTER PPO", HELD_OUT[0], "reward", "KL"))
    assert abs(json.loads((tmp_path / "run.json").read_text())["after"]["helpful"] - success) < 0.1
    assert len({(tmp_path / stage / "chat_template.jinja").read_text() for stage in ("sft", "reward", "ppo")}) == 1


def test_the_demo_starts_from_a_given_model(tiny, tmp_path):
    result = coati.demo(coati.DemoConfig(pretrain=tiny.causal("gpt2"), precision="fp32", save_path=tmp_path))
    assert [plain_lm(tmp_path / stage).config.model_type for stage in ("sft", "ppo")] == ["gpt2", "gpt2"]
    assert abs(result.before["kl"]) < 1e-4 < abs(result.after["kl"]) and len(result.replies) == len(HELD_OUT)


def test_the_headline_command_learns_on_four_ranks_and_caches_the_earlier_stages(tmp_path):
    done = torchrun(4, ROOT / "examples/train_prompts.py", "--strategy", "colossalai_zero2", cwd=tmp_path)
    [policy] = (tmp_path / "runs").iterdir()
    assert "colossalai_zero2" in done.stderr and "4 x " in done.stderr
    stamps = {file: file.stat().st_mtime for file in Path(os.environ["COATI_CACHE"]).rglob("*.safetensors")}
    assert_learned(embedded_stage("sft"), policy)
    coati.train_ppo(coati.PPOConfig(num_episodes=1, save_path=tmp_path / "again"))
    assert len(stamps) == 2 and stamps == {file: file.stat().st_mtime for file in stamps}


def test_ppo_learns_with_replies_that_are_an_episode_stale(tmp_path):
    result = coati.train_ppo(coati.PPOConfig(overlap=True, precision="fp32", save_path=tmp_path / "overlap"))
    assert_learned(embedded_stage("sft"), result.path)
    assert all(line["rollout_gap"] > 1e-4 for line in result.metrics[1:])


def test_the_embedded_stages_are_trained_outside_the_launchers_ranks(tmp_path, monkeypatch):
    monkeypatch.setenv("RANK", "3")
    monkeypatch.setenv("WORLD_SIZE", "4")
    defaults._run_alone(["sft", "--max_datasets_size", "2", "--save_path", str(tmp_path)])
    assert plain_lm(tmp_path).config.model_type == "llama"


def test_the_readme_example_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    [code] = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    scope = {}
    exec(code, scope)
    rewards = [line["reward"] for line in scope["result"].metrics]
    assert fmean(rewards[-3:]) > fmean(rewards[:3]) + 0.3 and capsys.readouterr().out.strip()
