import json
import math
from concurrent.futures import Future
from dataclasses import replace
from datetime import date, timedelta
from itertools import compress
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoTokenizer

import coati
from coati.assembly import resolve
from coati.cli import main
from coati.cli.parser import parse
from coati.config.data import DataOptions
from coati.data import DataSource
from coati.data import read_rows as recognised
from coati.data.shapes import as_answer, as_pairs
from coati.models import Actor
from coati.rollout import placement
from coati.rollout.remote import NativeGenerator
from coati.strategies import StrategyOptions
from coati.tools.generate import stream
from tests.support.forks import on_ranks, run_commands
from tests.support.models import plain_lm
from tests.support.runs import PROMPTS, ROOT, count_vowels, flags, read_rows, write_rows

VOWELS = f"{ROOT}/tests/support/runs.py:count_vowels"


@pytest.fixture
def config(tiny):
    settings = {"samples": 3, "batch_size": 3, "max_new_tokens": 5, "precision": "fp32", "reward_fn": count_vowels}
    return coati.GenerateConfig(pretrain=tiny.causal("gpt2", stops=range(2, 60)), prompt_dataset=PROMPTS, **settings)


def read_as(shape, rows, **options):
    source = DataSource.open(rows, "--dataset")
    return list(recognised(source, source.split(), shape, DataOptions(**options)))


def test_greedy_replies_are_those_of_transformers(config, tiny):
    folder = tiny.causal("gpt2")
    rows = coati.generate(replace(config, pretrain=folder, temperature=0, samples=1, reward_fn=None))
    model, tokenizer = plain_lm(folder), AutoTokenizer.from_pretrained(folder)
    for row, asked in zip(rows, PROMPTS, strict=True):
        tokens = tokenizer(asked["prompt"])["input_ids"]
        for _ in range(5):
            tokens.append(model(torch.tensor([tokens])).logits[0, -1].argmax().item())
        whole = tokenizer.decode(tokens, skip_special_tokens=True)
        assert row == {"prompt": asked["prompt"], "completions": [whole[len(row["prompt"]) :]], "ended": [False]}


def test_each_reply_has_its_own_score_and_the_seed_decides(config):
    rows = coati.generate(config)
    assert all(row["scores"] == count_vowels(None, row["completions"]) for row in rows)
    assert all(len(set(row["completions"])) > 1 for row in rows)
    assert rows == coati.generate(config) != coati.generate(replace(config, seed=1))


def test_two_ranks_give_the_rows_and_the_evaluation_of_one(config, tiny, tmp_path, capfd):
    shared = flags(pretrain=config.pretrain, prompt_dataset=write_rows(tmp_path / "p.jsonl", PROMPTS), reward_fn=VOWELS)
    shared += flags(samples=3, batch_size=3, max_new_tokens=5, precision="fp32")
    commands = [["generate", *shared], ["eval", *shared, "--json", "--baseline", str(tiny.causal("llama"))]]
    run_commands(commands)
    *alone, measured = capfd.readouterr().out.splitlines()
    on_ranks(2, _write_both, commands, tmp_path)
    assert list(map(json.loads, alone)) == read_rows(tmp_path / "out.jsonl") == coati.generate(config)
    together, measured = json.loads((tmp_path / "eval.json").read_text()), json.loads(measured)
    for key in ("reward", "pass@2", "win_rate", "kl"):
        assert together[key] == pytest.approx(measured[key], abs=1e-4)


def _write_both(commands, folder):
    main([*commands[0], "--output", str(folder / "out.jsonl")])
    result = coati.evaluate(parse(commands[1])[1])
    if torch.distributed.get_rank() == 1:
        (folder / "eval.json").write_text(json.dumps(result))


def test_a_file_cut_off_anywhere_is_completed_to_the_same_bytes(config, tmp_path):
    calls = []

    def counted(prompts, completions, **columns):
        calls.append(len(completions))
        return count_vowels(prompts, completions)

    config = replace(config, output=tmp_path / "new/out.jsonl", resume=True, reward_fn=counted)
    wanted, file = coati.generate(config), tmp_path / "new/out.jsonl"
    whole = file.read_bytes()
    first = len(b"".join(whole.splitlines(keepends=True)[:3]))
    for size, redone in ((5, [9, 9, 3]), (first, [9, 3]), (first + 9, [9, 3]), (len(whole) - 1, [3]), (len(whole), [])):
        file.write_bytes(whole[:size])
        calls.clear()
        assert coati.generate(config) == wanted and file.read_bytes() == whole and calls == redone


def test_a_template_that_prints_the_date_keeps_the_first_day(config, tmp_path, monkeypatch):
    tokenizer = AutoTokenizer.from_pretrained(config.pretrain)
    tokenizer.chat_template = "{{ strftime_now('%d') }}{% for m in messages %}{{ m.content }}{% endfor %}"
    config = replace(config, pretrain=Actor(config.pretrain, tokenizer), output=tmp_path / "out.jsonl", resume=True)
    wanted = coati.generate(replace(config, output=None, resume=False))
    next(stream(config))
    monkeypatch.setattr(resolve, "date", SimpleNamespace(today=lambda: date.today() + timedelta(days=1)))
    assert coati.generate(config) == wanted != coati.generate(replace(config, output=None, resume=False))


def test_an_earlier_file_is_never_lost_or_mixed_with_other_rows(config, tiny, tmp_path):
    config = replace(config, output=tmp_path / "out.jsonl")
    next(stream(config))
    first = (tmp_path / "out.jsonl").read_bytes()
    assert first.count(b"\n") == 3
    prompts = write_rows(tmp_path / "prompts.jsonl", PROMPTS)
    for changes, message in (
        ({}, "exists. Add resume"),
        ({"resume": True, "temperature": 0.5}, "temperature is 0.5, but was 1.0"),
        ({"resume": True, "batch_size": 2}, "batch_size is 2, but was 3"),
        ({"resume": True, "prompt_dataset": PROMPTS[1:]}, "prompts are not the same"),
        ({"resume": True, "pretrain": tiny.causal("llama")}, "pretrain is"),
        ({"resume": True, "output": prompts}, "missing or damaged"),
        ({"overwrite": True, "output": prompts, "prompt_dataset": prompts}, "is also the prompt_dataset"),
        ({"overwrite": True, "reward_fn": lambda completions, **_: 1 / 0}, "ZeroDivisionError"),
        ({"output": tmp_path}, "no file that can be written"),
    ):
        with pytest.raises(coati.UserError, match=message):
            coati.generate(replace(config, **changes))
    assert (tmp_path / "out.jsonl").read_bytes() == first and read_rows(prompts) == PROMPTS
    assert coati.generate(replace(config, overwrite=True, seed=1)) == read_rows(tmp_path / "out.jsonl")


def test_the_rows_feed_sft_and_dpo_and_never_the_reference_answer(config, tmp_path):
    asked = [{"system": "Be kind.", "question": row["prompt"], "answer": "REFERENCE"} for row in PROMPTS]
    rows = coati.generate(replace(config, prompt_dataset=asked, stop="a", output=tmp_path / "out.jsonl"))
    assert {ended for row in rows for ended in row["ended"]} == {True, False}
    whole = [list(compress(zip(row["scores"], row["completions"], strict=True), row["ended"])) for row in rows]
    bests = [(row, *max(found, key=lambda reply: reply[0])) for row, found in zip(rows, whole, strict=True) if found]
    least = max(score for _, score, _ in bests)
    kept = [["Be kind.", row["prompt"][1]["content"], text] for row, score, text in bests if score >= least]
    assert 0 < len(kept) < len(bests)
    read = read_as(as_answer, tmp_path / "out.jsonl", min_score=least)
    assert [[turn.content for turn in conversation.turns] for conversation in read] == kept
    shared = flags(pretrain=config.pretrain, dataset=tmp_path / "out.jsonl", max_steps=1)
    for command in ("sft", "dpo"):
        main([command, *shared, "--save_path", str(tmp_path / command)])
        assert math.isfinite(read_rows(tmp_path / command / "metrics.jsonl")[0]["loss"])


def test_replies_without_a_reward_are_left_out_and_counted(config, messages):
    def some(prompts, completions, **columns):
        return [None if prompt == PROMPTS[0]["prompt"] or i % 3 == 1 else 1.0 for i, prompt in enumerate(prompts)]

    every, rows = coati.generate(config), coati.generate(replace(config, reward_fn=some))
    assert [row["completions"] for row in rows] == [row["completions"][::2] for row in every[1:]]
    assert "Left out 9 replies" in messages.text


class Twice:
    def reset(self, **row):
        self.turns = 0
        return "Say it."

    def step(self, reply):
        self.turns += 1
        return "Again.", len(reply) / 10, self.turns == 2


def test_an_environments_episodes_are_read_back_whole(config):
    settings = {"environment": Twice, "reward_fn": None, "prompt_dataset": None, "max_datasets_size": 4}
    rows = coati.generate(replace(config, **settings, max_new_tokens=40))
    assert len(rows) == 4
    for row, read in zip(rows, read_as(as_answer, rows), strict=True):
        best = row["completions"][row["scores"].index(max(row["scores"]))]
        assert read.messages == [{"role": "user", "content": "Say it."}, *best]
    pairs = read_as(as_pairs, rows)
    assert all(pair.chosen.turns[0].content == "Say it." for pair in pairs)
    assert any([turn.content for turn in pair.chosen.turns][2:3] == ["Again."] for pair in pairs)


def add(a: int) -> int:
    """Add one.

    Args:
        a: A number.
    """
    return a + 1


def test_rows_with_tools_carry_their_schemas(config, tiny):
    roomy = tiny.causal("llama", max_position_embeddings=1000)
    [row] = coati.generate(replace(config, pretrain=roomy, tools=add, max_datasets_size=1, reward_fn=None))
    assert [tool["function"]["name"] for tool in read_as(as_answer, [row])[0].tools] == ["add"]


def test_a_rollout_in_another_process_needs_no_weights_sent(config, monkeypatch):
    """vLLM's place is taken by the native decoder, in a worker that lives in this process."""

    class Worker:
        def __init__(self, *_):
            self.state = {}

        def submit(self, work, *arguments):
            future = Future()
            future.set_result(work(self.state, *arguments))
            return future

        def close(self):
            self.state["console"].close()

    wanted, made = coati.generate(config), []

    def generator(spec, options):
        made.append(options)
        return NativeGenerator(spec, StrategyOptions("fp32"))

    monkeypatch.setattr(placement, "require_extra", lambda *_: None)
    monkeypatch.setattr(placement, "Subprocess", Worker)
    monkeypatch.setattr(placement, "VllmGenerator", generator)
    assert coati.generate(replace(config, rollout="vllm")) == wanted
    assert [options.memory_share for options in made] == [0.85]
