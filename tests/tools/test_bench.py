import json
import sys

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoConfig, AutoModelForCausalLM

from coati.cli import main
from coati.planner import jobs
from coati.tools import bench
from coati.tools.bench.workload import SHAPES
from coati.trainer import PPOTrainer
from tests.support.forks import on_ranks
from tests.support.runs import ROOT, flags, run

SMALL = flags(experience_batch_size=4, min_input_len=5, max_input_len=9, max_new_tokens=6, iterations=2)


@pytest.fixture(autouse=True)
def quick_peak(monkeypatch):
    monkeypatch.setattr(bench, "peak_flops", lambda device, dtype: 1e12)


def measured(capsys, *words):
    main(["bench", *SMALL, "--precision", "fp32", "--json", *map(str, words)])
    return json.loads(capsys.readouterr().out)


def test_it_times_whole_episodes_at_fixed_lengths_and_writes_nothing(capsys, monkeypatch, tmp_path):
    episodes, learn = [], PPOTrainer.learn
    monkeypatch.setattr(PPOTrainer, "learn", lambda *arguments: episodes.append(arguments[1]) or learn(*arguments))
    monkeypatch.chdir(tmp_path)
    result = measured(capsys, "--shape", "tiny")
    assert [[len(sample.reply.tokens) for sample in samples] for samples in episodes] == [[6] * 4] * 3
    total, *stages = result["seconds"].values()
    assert 0 < sum(stages) <= total and result["tokens_per_second"] == pytest.approx(24 / total)
    assert not list(tmp_path.iterdir())
    assert "4 prompts of 5-9 tokens" in bench.table(result)


def test_it_chooses_its_token_budget_as_training_does(capsys, monkeypatch):
    line = flags(shape="tiny", experience_batch_size=32, max_input_len=60, max_new_tokens=4, iterations=1)
    assert measured(capsys, *line)["micro_batch_tokens"] == 2048
    monkeypatch.setattr(jobs, "device_memory", lambda world: 16 * 2**20)
    assert measured(capsys, *line)["micro_batch_tokens"] < 2048


@pytest.mark.parametrize("lora_rank", [0, 1])
def test_its_arithmetic_is_what_torch_counts(capsys, tiny, monkeypatch, lora_rank):
    counts, advance = [], PPOTrainer.advance

    def counted(trainer):
        with FlopCounterMode(display=False) as counter:
            report = advance(trainer)
        counts.append(counter.get_total_flops())
        return report

    monkeypatch.setattr(PPOTrainer, "advance", counted)
    model = tiny.causal("llama", hidden_size=256, intermediate_size=512)
    result = measured(capsys, "--pretrain", model, "--lora_rank", lora_rank, "--iterations", 1, "--min_input_len", 9)
    assert result["tflops"] * 1e12 * result["seconds"]["total"] == pytest.approx(counts[-1], rel=0.1)


def test_stop_tokens_make_replies_uneven(capsys):
    assert 1 < measured(capsys, "--shape", "tiny", "--stop_tokens", *range(0, 1024, 4))["response_length"] < 6


def bench_on_this_rank(strategy):
    result = bench.bench(bench.BenchConfig(shape="tiny", strategy=strategy, experience_batch_size=2, iterations=1))
    assert (result["strategy"], result["ranks"]) == (strategy, 2) and result["peak_tflops"] > result["tflops"]
    assert result["samples_per_second"] == pytest.approx(4 / result["seconds"]["total"])


def test_it_runs_under_a_sharding_strategy():
    on_ranks(2, bench_on_this_rank, "fsdp")


@pytest.mark.parametrize(
    ("shape", "millions"), [("distilgpt2", 82), ("gpt2", 124), ("llama-1b", 1236), ("llama-7b", 6738)]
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
