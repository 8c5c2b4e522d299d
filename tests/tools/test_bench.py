import json
import sys
from collections import Counter
from statistics import fmean

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoConfig, AutoModelForCausalLM

from coati.cli import main
from coati.config import bench as choices
from coati.embedded import helpdesk
from coati.planner import jobs
from coati.tools import bench
from coati.tools.bench.agent import CALL, look_up
from coati.tools.bench.images import ADDED_TOKENS
from coati.tools.bench.task import Task
from coati.tools.bench.workload import SHAPES, WORKLOADS, Workload
from coati.trainer import RLTrainer, Trainer
from coati.trainer.base import Report
from tests.support.forks import on_ranks
from tests.support.runs import ROOT, flags, run, write_rows
from tests.support.vision import counting_encodings

SMALL = flags(experience_batch_size=4, min_input_len=5, max_input_len=9, max_new_tokens=6, iterations=2)


@pytest.fixture(autouse=True)
def quick_peak(monkeypatch):
    monkeypatch.setattr(bench, "peak_flops", lambda device, dtype: 1e12)


@pytest.fixture
def episodes(monkeypatch):
    seen, learn = [], RLTrainer.learn
    monkeypatch.setattr(RLTrainer, "learn", lambda *arguments: seen.append(arguments[1]) or learn(*arguments))
    return seen


def measured(capsys, *words):
    main(["bench", *SMALL, "--precision", "fp32", "--json", *map(str, words)])
    return json.loads(capsys.readouterr().out)


def test_it_times_whole_episodes_at_fixed_lengths_and_writes_nothing(capsys, episodes, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    result = measured(capsys, "--shape", "tiny")
    assert [[sample.length for sample in samples] for samples in episodes] == [[6] * 4] * 3
    total, *stages = result["seconds"].values()
    assert 0 < sum(stages) <= total and result["tokens_per_second"] == pytest.approx(24 / total)
    assert not list(tmp_path.iterdir())
    assert "4 prompts of 5-9 tokens" in bench.table(result)


def test_it_chooses_its_token_budget_as_training_does(capsys, monkeypatch):
    line = flags(shape="tiny", experience_batch_size=32, max_input_len=60, max_new_tokens=4, iterations=1)
    assert measured(capsys, *line)["micro_batch_tokens"] == 2048
    monkeypatch.setattr(jobs, "device_memory", lambda world: 16 * 2**20)
    assert measured(capsys, *line)["micro_batch_tokens"] < 2048


@pytest.mark.parametrize(
    "case",
    [
        "cpu-small",
        "cpu-small --lora_rank 1",
        "cpu-grpo --group_size 4 --max_input_len 40",
        "cpu-dpo --min_input_len 40 --max_input_len 40",
        "cpu-sft",
    ],
)
def test_its_arithmetic_is_what_torch_counts(capsys, tiny, monkeypatch, case):
    counts, advance = [], Trainer.advance

    def counted(trainer):
        with FlopCounterMode(display=False) as counter:
            report = advance(trainer)
        counts.append(counter.get_total_flops())
        return report

    monkeypatch.setattr(Trainer, "advance", counted)
    monkeypatch.setattr("coati.trainer.supervised.SupervisedTrainer.evaluate", lambda trainer: Report())
    model = tiny.causal("llama", hidden_size=256, intermediate_size=512)
    result = measured(capsys, "--pretrain", model, "--iterations", 1, "--min_input_len", 9, "--workload", *case.split())
    assert result["tflops"] * 1e12 * result["seconds"]["total"] == pytest.approx(fmean(counts), rel=0.1)


def test_stop_tokens_make_replies_uneven(capsys):
    assert 1 < measured(capsys, "--shape", "tiny", "--stop_tokens", *range(0, 1024, 4))["response_length"] < 6


def test_the_flags_offer_every_shape_and_workload():
    assert (set(choices.SHAPES), set(choices.WORKLOADS)) == (set(SHAPES), set(WORKLOADS))


@pytest.mark.parametrize("workload", ["cpu-grpo", "cpu-families"])
def test_grpo_answers_each_prompt_with_a_group_and_holds_no_reference(capsys, episodes, workload):
    line = flags(workload=workload, shape="tiny-llama", experience_batch_size=16, max_new_tokens=64, iterations=1)
    result, samples = measured(capsys, *line), episodes[-1]
    assert sorted(Counter(sample.prompt for sample in samples).values()) == [8, 8]
    assert len({sample.reward for sample in samples}) == 16 and samples[0].reference_log_probs is None
    assert result["iteration_tokens"] == [sum(sample.length for sample in samples)]
    assert result["response_length"] == (64 if workload == "cpu-grpo" else pytest.approx(28, abs=12))
    assert "2 prompts of 5-9 tokens" in bench.table(result)


def test_each_iteration_encodes_its_own_images_once(capsys, episodes):
    with counting_encodings() as encodings:
        result = measured(capsys, *flags(workload="cpu-images", shape="tiny-smolvlm", group_size=2))
    assert len(encodings) == len({sample.source.seen.images[0] for samples in episodes for sample in samples}) == 6
    for sample in episodes[-1]:
        assert len(sample.source.tokens) == len(sample.source.seen.turns[0].content.split()) + ADDED_TOKENS
    assert "2 prompts of an image and 5-9 tokens" in bench.table(result)


@pytest.mark.parametrize("endpoint", [False, True])
def test_the_agent_makes_three_different_turns_in_one_row(capsys, episodes, endpoint):
    measured(
        capsys, *flags(workload="cpu-agent", shape="tiny-llama", group_size=4, max_new_tokens=24, endpoint=endpoint)
    )
    for samples in episodes:
        assert len({tuple(sample.rows[0].tokens) for sample in samples}) == 4
        for sample in samples:
            [row] = sample.rows
            assert sample.turn_lengths == [24] * 3 and len(row.tokens) - row.trained[0] == 3 * 24 + 2 * 20
            assert [message["content"] for message in sample.messages if message["role"] == "tool"] == [look_up()] * 2


def test_the_agent_calls_its_tool_under_plain_transformers():
    config = bench.BenchConfig(workload="cpu-agent", shape="tiny-llama", max_input_len=9)
    task = Task.open(config, Workload.of(config, on_gpu=False), ranks=1)
    tokenizer = task.source.tokenizer
    prompt = tokenizer.apply_chat_template(task.rows[0]["prompt"], add_generation_prompt=True, return_tensors="pt")
    [tokens] = task.source.load().generate(prompt["input_ids"], do_sample=True, top_k=0, max_new_tokens=40)
    *words, call, end = tokenizer.convert_ids_to_tokens(tokens[prompt["input_ids"].shape[1] :])
    assert (len(words), call, end) == (22, CALL, "</s>") and all(map(str.isdigit, words))


@pytest.mark.parametrize(("workload", "sides"), [("cpu-sft", 1), ("cpu-dpo", 2)])
def test_a_file_gives_its_first_short_pairs_at_their_own_lengths(capsys, tiny, tmp_path, workload, sides):
    model, pairs = tiny.causal("gpt2"), helpdesk.pair_rows()[:40]
    file = write_rows(tmp_path / "pairs.jsonl", [pairs[0] | {"chosen": "word " * 300}, *pairs])
    result = measured(capsys, *flags(workload=workload, pretrain=model, dataset=file, experience_batch_size=2))
    assert list(result["seconds"]) == ["total", "update"] and "rollouts" not in bench.table(result)
    assert result["seconds"]["total"] == pytest.approx(fmean(result["iteration_seconds"]))
    assert result["max_new_tokens"] < 100 and result["min_input_len"] > 9
    assert all(count > 2 * sides * result["min_input_len"] for count in result["iteration_tokens"])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--workload cpu-sft --overlap", "--overlap does not apply to --workload cpu-sft"),
        ("--group_size 2", "--group_size does not apply to --workload cpu-small"),
        ("--workload cpu-grpo", "--group_size 8 does not divide 4 samples"),
        ("--workload cpu-agent --group_size 2", "cannot be wired to call a tool"),
        (f"--workload cpu-dpo --dataset {ROOT / 'README.md'}", "Give --pretrain too"),
    ],
)
def test_it_refuses_what_does_not_suit_the_workload(capsys, line, message):
    with pytest.raises(SystemExit):
        measured(capsys, "--shape", "tiny", *line.split())
    assert message in capsys.readouterr().err


def bench_on_this_rank(strategy):
    result = bench.bench(bench.BenchConfig(shape="tiny", strategy=strategy, experience_batch_size=2, iterations=1))
    assert (result["strategy"], result["ranks"]) == (strategy, 2) and result["peak_tflops"] > result["tflops"]
    assert result["samples_per_second"] == pytest.approx(4 / result["seconds"]["total"])


def test_it_runs_under_a_sharding_strategy():
    on_ranks(2, bench_on_this_rank, "fsdp")


@pytest.mark.parametrize(
    ("shape", "millions"),
    [("distilgpt2", 82), ("gpt2", 124), ("smollm2-135m", 135), ("llama-1b", 1236), ("llama-7b", 6738)],
)
def test_the_shapes_have_the_published_sizes(shape, millions):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**SHAPES[shape]))
    assert round(model.num_parameters() / 1e6) == millions


def test_emulated_bf16_gives_torchs_own_products_and_gradients():
    program = """
import torch
from emulated_bf16 import emulate_bf16

def results(dtype):
    torch.manual_seed(0)
    x, w, b = (torch.randn(*shape).to(dtype).requires_grad_() for shape in ((2, 9, 64), (7, 64), (7,)))
    outputs = [torch.nn.functional.linear(x, w, b), x @ w.T, x @ x.mT, torch.baddbmm(x, x @ x.mT, x, alpha=0.5)]
    return [(y, *torch.autograd.grad(y.sum(), x)) for y in outputs]

wanted = results(torch.float32), results(torch.bfloat16)
emulate_bf16()
torch.testing.assert_close(results(torch.float32), wanted[0], rtol=0, atol=0)
torch.testing.assert_close(results(torch.bfloat16), wanted[1])
"""
    run(sys.executable, "-c", program, cwd=ROOT / "benchmarks")
