"""What samples.jsonl holds, and what callbacks and dashboards get of it."""

import json
import math
import re
import statistics
from collections import Counter
from dataclasses import replace
from html import unescape

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugin_util import markdown_to_safe_html

import coati
from coati.runs.samples import chosen_samples, strict_json
from tests.support.runs import PROMPTS, count_vowels, outcome, read_rows

MARKDOWN = "a\n```\n\n# b\r![c](http://127.0.0.1/c.png)\n\n<img src='d'>\r\n\n[e]: /e\n| f |\n|---|\n**g** <!-- &amp;"


class Unprintable:
    def __str__(self):
        raise RuntimeError


def noted(completions, log_extra, **_):
    log_extra("reasons", [MARKDOWN] * len(completions))
    log_extra("task", [{(1, 2): math.nan}] * len(completions))
    return [len(completion) for completion in completions]


@pytest.fixture
def config(tiny, tmp_path):
    odd = {"nan": [math.nan], "thing": object(), "huge": "x" * 10**6}
    rows = [row | {"number": number} | odd for number, row in enumerate(PROMPTS)]
    tasks = [
        coati.Task(name="odd", prompt_dataset=rows, eval_dataset=rows[:2], reward_fn=[count_vowels, noted]),
        coati.Task(name="plain", prompt_dataset=PROMPTS, eval_dataset=PROMPTS[:1], reward_fn=count_vowels),
    ]
    settings = {"num_episodes": 2, "experience_batch_size": 16, "group_size": 4, "max_new_tokens": 6}
    model = tiny.causal("gpt2", stops=range(2, 100))
    return coati.GRPOConfig(pretrain=model, tasks=tasks, log_samples="all", save_path=tmp_path / "run", **settings)


def test_all_samples_are_logged_as_callbacks_get_them_and_sft_reads_them(config, tmp_path):
    given = []

    class Reader(coati.Callback):
        def on_episode(self, episode, metrics, samples):
            given.extend({"step": episode, **sample} for sample in samples)

    file = coati.train_grpo(replace(config, normalize_rewards=False), [Reader()]).path / "samples.jsonl"
    lines = [json.loads(line, parse_constant=pytest.fail) for line in file.read_text().splitlines()]
    assert lines == given and [line["group"] for line in lines] == [n // 4 for n in range(16)] * 2
    assert Counter(line["task"] for line in lines) == {"odd": 16, "plain": 16}
    for group in (lines[start : start + 4] for start in range(0, 32, 4)):
        rewards = [line["reward"] for line in group]
        wanted = [(reward - statistics.mean(rewards)) / (statistics.stdev(rewards) or 1) for reward in rewards]
        assert [line["advantage"] for line in group] == pytest.approx(wanted, abs=1e-3)
    for line in (line for line in lines if line["task"] == "odd"):
        columns, [vowels] = line["columns"], count_vowels(None, [line["completion"]])
        assert line["reward_parts"] == {"count_vowels": vowels, "noted": len(line["completion"])}
        assert line["prompt"] == PROMPTS[columns["number"]]["prompt"] and line["extra/task"] == {"[1, 2]": None}
        assert (columns["nan"], columns["thing"], len(columns["huge"])) == ([None], "<object object>", 10_000)
    assert [line["advantage"] for line in read_rows(file.with_name("eval_samples.jsonl"))] == [None] * 3
    sft = coati.SFTConfig(pretrain=config.pretrain, dataset=file, batch_size=1, save_path=tmp_path / "sft")
    whole = sum(line.get("ended", True) and bool(line["completion"].strip()) for line in lines)
    assert len(coati.train_sft(replace(sft, max_epochs=1, skip_bad_rows=True)).metrics) == whole > 0


def test_a_step_that_was_saved_before_it_was_logged_is_logged_alike(config, tmp_path):
    class Fails(coati.Callback):
        def on_step(self, step, metrics):
            raise RuntimeError("once")

    config = replace(config, log_samples=8)
    broken = replace(config, save_path=tmp_path / "broken", resume=True)
    with pytest.raises(RuntimeError, match="once"):
        coati.train_grpo(broken, [Fails()])
    assert "unlogged" in json.loads(next(tmp_path.glob("broken/checkpoints/*/state.json")).read_text())
    wanted = outcome(coati.train_grpo(config).path)
    assert outcome(coati.train_grpo(broken).path) == wanted
    sizes = Counter((line["step"], line["task"], line["group"]) for line in wanted["samples.jsonl"])
    assert list(sizes.values()) == [4] * 4 and len({key[:2] for key in sizes}) == 4


def test_dashboards_get_the_samples_as_text(config, wandb_runs):
    path = coati.train_grpo(replace(config, log_with="wandb,tensorboard", num_episodes=1)).path
    lines, [run] = read_rows(path / "samples.jsonl"), wandb_runs()
    [table] = (json.loads(file.read_text()) for file in run.parent.glob("files/media/table/samples*"))
    rows = [dict(zip(table["columns"], row, strict=True)) for row in table["data"]]
    assert [(row["reply"], row["reward"]) for row in rows] == [(line["completion"], line["reward"]) for line in lines]
    assert sum(MARKDOWN in row["notes"] for row in rows) == 8
    board = EventAccumulator(str(path / "tensorboard")).Reload()
    assert set(board.Tags()["tensors"]) == {"samples/text_summary", "eval_samples/text_summary"}
    html = markdown_to_safe_html(board.Tensors("samples/text_summary")[0].tensor_proto.string_val[0])
    assert set(re.findall(r"<(\w+)", html)) == {"pre", "code", "hr"}
    assert unescape(html).count("\n".join(MARKDOWN.splitlines())) == 8


@given(st.lists(st.integers(0, 3), min_size=1, max_size=8), st.integers(1, 5), st.integers(0, 30))
def test_a_limit_covers_the_tasks_and_keeps_groups_whole(tasks, size, limit):
    samples = [{"task": task, "group": group, "n": n} for group, task in enumerate(tasks) for n in range(size)]
    chosen, count = chosen_samples(samples, limit), len(set(tasks))
    assert len(chosen) == min(limit, len(samples)) and chosen == [sample for sample in samples if sample in chosen]
    assert len({sample["task"] for sample in chosen}) == min(limit, count)
    whole = list(Counter(sample["group"] for sample in chosen).values()).count(size)
    most = max(n for n in range(len(tasks) + 1) if n == 0 or n * size + max(0, count - n) <= limit)
    assert whole == most or limit < count


def test_more_tasks_than_lines_take_turns():
    samples = [{"task": task, "group": task} for task in range(3)]
    assert [chosen_samples(samples, 1, step)[0]["task"] for step in range(4)] == [0, 1, 2, 0]


def test_any_value_becomes_small_strict_json():
    circle = []
    circle += [circle, circle]
    values = [circle, Unprintable(), 10**5000, b"ab", {"b", "a"}, np.float32("inf"), torch.ones(2), np.ones((99, 99))]
    wanted = [["…", "…"], "<Unprintable>", "<int>", "<2 bytes>", ["a", "b"], None, [1, 1]]
    assert strict_json(values, 1000) == [*wanted, "<ndarray of shape (99, 99)>"]
    cut = strict_json({"rows": [[1] * 1000] * 1000}, 100)
    assert len(json.dumps(cut)) < 300 and cut["rows"][0][-1] == cut["rows"][-1] == "…"


@pytest.mark.parametrize("value", [-1, "some", 1.5])
def test_a_bad_number_of_samples_is_refused(value):
    with pytest.raises(coati.UserError, match="log_samples"):
        coati.GRPOConfig(log_samples=value)
