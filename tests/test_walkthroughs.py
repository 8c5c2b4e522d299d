"""The manual's walk-throughs run as they are printed, with a tiny model in place of the one that they download."""

import json
import random
import re
import runpy
import shlex
import sys
from functools import partial
from pathlib import Path
from statistics import fmean

import pytest
import torch
from safetensors.torch import load_file
from transformers import LlamaConfig, LlamaForCausalLM

import coati
from coati.cli import main
from coati.embedded.tokenizer import built_in_tokenizer
from coati.models import Actor
from tests.support.agents import _tokenizer_for
from tests.support.runs import ROOT, outcome, read_rows
from tests.support.templates import trl_template

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def tiny_chat_model(tmp_path_factory):
    """A tiny Llama with a real chat template, and enough training to write a tool call."""
    folder, template = tmp_path_factory.mktemp("chat"), trl_template("qwen2_5")
    trace, rng = runpy.run_path(str(ROOT / "examples/agents/calculator.py"))["trace"], random.Random(0)
    rows = [trace(rng.randrange(100, 1000), rng.randrange(100, 1000), rng) for _ in range(100)]
    render = partial(built_in_tokenizer().apply_chat_template, chat_template=template, tokenize=False)
    tokenizer = _tokenizer_for([render(row["messages"], tools) for row in rows for tools in (row["tools"], None)])
    tokenizer.chat_template = template
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    ids = {"eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.pad_token_id, "bos_token_id": None}
    torch.manual_seed(0)
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), max_position_embeddings=160, **sizes, **ids))
    config = coati.SFTConfig(pretrain=Actor(model, tokenizer), dataset=rows, max_steps=100, save_path=folder)
    return coati.train_sft(config).path


@pytest.fixture
def follow(tiny_chat_model, tmp_path, monkeypatch):
    """A function that does what a page, or one section of it, tells its reader to. It returns the variables."""
    monkeypatch.chdir(tmp_path)
    Path("examples").symlink_to(ROOT / "examples")

    def run_command(program, *arguments):
        if program == "coati":
            main(arguments)
        else:
            assert program == "python"
            monkeypatch.setattr(sys, "argv", list(arguments))
            runpy.run_path(arguments[0], run_name="__main__")

    def follow(page, section=None):
        text = (ROOT / "docs" / page).read_text().replace(REAL_MODEL, str(tiny_chat_model))
        if section:
            text = text.split(f"\n## {section}\n")[1].partition("\n## ")[0]
        variables = {"__name__": "__main__"}
        for language, code in re.findall(r"(?s)```(bash|python)\n(.*?)```", text):
            if language == "bash":
                for line in code.replace("\\\n", " ").splitlines():
                    run_command(*shlex.split(line, comments=True))
            elif file_name := re.match(r"# (\w+\.py)\n", code):
                Path(file_name[1]).write_text(code)
            else:
                exec(code, variables)
        return variables

    return follow


def metric(run, key):
    return [line[key] for line in read_rows(Path("runs", run, "metrics.jsonl")) if key in line]


def has_moved(folder, start):
    trained, untrained = (load_file(Path(path, "model.safetensors")) for path in (folder, start))
    return not torch.equal(trained["lm_head.weight"], untrained["lm_head.weight"])


def test_fine_tune_and_ship_a_chat_model(follow, capsys):
    variables = follow("first-model.md")
    start = json.loads(Path("runs/shop/run.json").read_text())["start"]["metrics"]
    assert metric("shop", "eval/loss")[-1] < start["eval/loss"] - 1
    assert re.search(r"assistant\\n⟦[^⟧]+\.<\|im_end\|>⟧", capsys.readouterr().out)
    assert variables["output"][0]["generated_text"][-1]["role"] == "assistant"
    assert {weight.dtype for weight in load_file("shop-model/model.safetensors").values()} == {torch.bfloat16}


def test_grpo_with_a_checkable_reward(follow, tiny_chat_model, capsys, monkeypatch):
    follow("first-grpo.md")
    assert "tied groups" in capsys.readouterr().out
    assert metric("sums", "optimizer_steps") == [1] * 20
    assert fmean(metric("brief", "reward/brevity")) < 0 and has_moved("runs/brief", "runs/sums")
    monkeypatch.setattr(sys, "argv", ["arithmetic.py", "--pretrain", str(tiny_chat_model)])
    runpy.run_path("examples/arithmetic.py")  # the page's figures are from this script
    assert outcome(Path("runs/arithmetic")) == outcome(Path("runs/sums"))


def test_an_agent_with_tools(follow, capsys):
    follow("first-agent.md")
    assert "tool calls" in capsys.readouterr().out
    assert sum(metric("agent", "tool_calls")) > sum(metric("agent", "tool_errors"))


def test_your_own_agent(follow):
    follow("own-agent.md", "A walk-through")
    assert metric("agent", "dropped_samples") == [0] * 10 and min(metric("agent", "turns")) >= 1
    page, example = ((ROOT / name).read_text() for name in ("docs/own-agent.md", "examples/agents/openai_agent.py"))
    assert all(line in example for line in re.search(r"(?s)```text\n(.*?)```", page)[1].splitlines())


def test_the_agents_tool_is_the_one_in_its_traces():
    page, example = ((ROOT / name).read_text() for name in ("docs/first-agent.md", "examples/agents/calculator.py"))
    assert re.search(r"(?s)# tools.py\n(.*?)```", page)[1] in example


def test_a_trl_script_and_its_coati_version(follow, tiny_chat_model):
    pytest.importorskip("trl")
    variables = follow("migrating.md", "A TRL script beside its coati version")
    assert variables["trainer"].state.global_step == sum(metric("coati", "optimizer_steps")) == 3
    assert has_moved("runs/trl", tiny_chat_model) and has_moved("runs/coati", tiny_chat_model)


def test_a_notebook_gets_a_trained_copy_of_its_model(follow, tiny_chat_model):
    variables = follow("python.md", "In a notebook")
    given, result = variables["model"], variables["result"]
    answer = result.tokenizer(variables["rows"][0]["completion"], return_tensors="pt").input_ids
    assert result.model(answer, labels=answer).loss < given(answer, labels=answer).loss
    assert torch.equal(given.lm_head.weight, load_file(tiny_chat_model / "model.safetensors")["lm_head.weight"])


def test_the_hand_written_loop(follow):
    follow("python.md", "Your own loop")
    assert len(metric("own", "best_reward")) == 3
