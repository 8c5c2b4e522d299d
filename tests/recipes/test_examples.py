"""The examples for real data, with tiny models and rows in their place."""

import gzip
import json
import runpy
import sys

import datasets
import pytest

from coati.cli import main
from coati.embedded import helpdesk
from tests.support.judges import LoopbackJudge
from tests.support.runs import PAIRS, ROOT, flags, read_rows, write_rows


@pytest.fixture
def example(tiny, tmp_path, monkeypatch, capsys):
    def printed(script, *words):
        path = ROOT / "examples" / script
        start = [] if path.name == "compare.py" else ["--pretrain", str(tiny.causal("gpt2"))]
        monkeypatch.setattr(sys, "argv", [script, *start, *map(str, words)])
        monkeypatch.syspath_prepend(path.parent)
        monkeypatch.chdir(tmp_path)
        runpy.run_path(str(path), run_name="__main__")
        return capsys.readouterr().out

    return printed


def test_sentiment_from_text_files_and_from_a_data_set(example, tmp_path):
    kinds = {1: helpdesk.KIND_CLOSINGS, 0: helpdesk.CURT_CLOSINGS}
    for label, sentences in kinds.items():
        (tmp_path / str(label)).write_text(" \n".join(sentences))
    rows = [{"text": text, "label": label} for label, sentences in kinds.items() for text in sentences]
    datasets.Dataset.from_list(rows).save_to_disk(tmp_path / "set")

    def after(*words):
        return json.loads(example("sentiment/run.py", "--held_out", 1, "--num_episodes", 1, *words))["after"]

    assert after("--positive", 1, "--negative", 0) == (ppo := after("--dataset", "set")) and ppo["kl"] > 0
    assert all(after("--dataset", "set", "--resume", "--algorithm", name)["kl"] > 0 for name in ("grpo", "dpo"))
    methods = "kto", "distill", "best_of_n"
    lines = example("sentiment/compare.py", *methods, "--dataset", "set", "--held_out", 1, "--num_episodes", 1)
    results = {name: result for line in lines.splitlines() for name, result in json.loads(line).items()}
    assert results.pop("best_of_n")["2"]["kl"] == pytest.approx(0.193, abs=1e-3)
    assert [result["kl"] > 0 for result in results.values()] == [True] * 2


def test_hh_rlhf_gives_wilsons_interval(example, tmp_path):
    held_out = [{"chosen": "Hello", "rejected": "Now go away"}] * 8 + [{"chosen": "Hello again", "rejected": "No"}] * 2
    (tmp_path / "a.gz").write_bytes(gzip.compress(write_rows(tmp_path / "a", PAIRS + held_out).read_bytes()))
    assert "shorter text: 80.0% of 10 pairs (49.0% to 94.3%)" in example("hh_rlhf.py", "a.gz", "--held_out", 10)


def test_arithmetic_starts_from_the_model_as_it_was(example, tmp_path):
    before, after = example("arithmetic.py", "--held_out", 4, "--num_episodes", 1).splitlines()
    assert float(before.split()[-1]) == 0 and after.startswith("after: ")


def test_the_gsm8k_recipe(tiny, tmp_path):
    for split, count in (("train", 5), ("test", 2)):
        rows = [{"question": f"What is {n} + 1?", "answer": f"{n} + 1 = {n + 1}\n#### {n + 1}"} for n in range(count)]
        (folder := tmp_path / "gsm8k/main").mkdir(parents=True, exist_ok=True)
        write_rows(folder / f"{split}.jsonl", rows)
    data = flags(prompt_dataset=folder.parent, eval_dataset=folder.parent, pretrain=tiny.causal("llama"))
    small = flags(max_input_len=20, max_new_tokens=8, num_episodes=1, strategy="naive", save_path=tmp_path / "run")
    main(["grpo", "--config", str(ROOT / "examples/gsm8k.yaml"), *data, *small])
    assert len(read_rows(tmp_path / "run/eval_samples.jsonl")) == 2
    assert 0 < read_rows(tmp_path / "run/metrics.jsonl")[0]["reward"] < 1


def test_the_mix_of_an_agent_and_a_judged_task(example, tiny, tmp_path):
    pytest.importorskip("openai")
    model = tiny.causal("llama", max_position_embeddings=2048)
    with LoopbackJudge() as judge:
        words = flags(pretrain=model, num_episodes=1, max_new_tokens=4, **judge.flags)
        lines = example("agents/mix.py", *words).splitlines()
        asked = [call.question["context"][-1]["content"] for call in judge.calls]
        assert (
            "=== Task advice" in (report := example("agents/mix.py", *words, "--check"))
            and "Audit of the judge" in report
        )
    [line] = read_rows(tmp_path / "runs/mix/metrics.jsonl")
    assert [text.partition(":")[0] for text in lines] == ["calculator", "advice"]
    assert (line["task/calculator/samples"], line["task/advice/samples"], line["judge/calls"]) == (24, 8, 1)
    assert len(asked) == 4 + 1 + 4 and all(text.endswith("What should I do?") for text in asked)
    assert "task/calculator/tool_calls" in line
