import json
from dataclasses import fields, replace
from itertools import combinations
from statistics import fmean

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

import coati
from coati.cli import main
from coati.config.after import RepliesConfig
from coati.tools.evaluate.estimates import mean_of, pass_at_k, share_of, t_quantile, verdict
from coati.tools.evaluate.table import table
from tests.support.models import plain_lm
from tests.support.runs import PROMPTS, count_vowels, flags, write_rows

TRIALS = 1000


@pytest.fixture
def config(tiny):
    settings = {"samples": 6, "batch_size": 4, "max_new_tokens": 5, "precision": "fp32", "reward_fn": count_vowels}
    return coati.EvalConfig(pretrain=tiny.causal("gpt2", stops=range(2, 60)), prompt_dataset=PROMPTS, **settings)


def generated(config, **changes):
    shared = {setting.name: getattr(config, setting.name) for setting in fields(RepliesConfig)}
    return coati.generate(coati.GenerateConfig(**shared | changes))


@given(st.lists(st.booleans(), min_size=1, max_size=9), st.data())
def test_pass_at_k_is_the_share_of_all_subsets_in_which_one_passes(passes, data):
    k = data.draw(st.integers(1, len(passes)))
    assert pass_at_k(len(passes), sum(passes), k) == pytest.approx(fmean(map(any, combinations(passes, k))))


@pytest.mark.parametrize(("freedom", "tabled"), [(1, 12.706), (3, 3.182), (4, 2.776), (10, 2.228), (120, 1.980)])
def test_students_quantiles_are_those_of_the_tables(freedom, tabled):
    assert t_quantile(freedom) == pytest.approx(tabled, rel=5e-4)


@pytest.mark.parametrize(
    ("prompts", "samples", "a", "b"), [(50, 4, 1, 1), (100, 8, 0.3, 3), (30, 1, 1, 6), (200, 4, 4, 1)]
)
def test_intervals_cover_the_truth_about_95_times_in_100(prompts, samples, a, b):
    """Prompts differ in how often they pass, so an interval over samples would be too short."""
    rng = np.random.default_rng(0)
    passed = rng.binomial(samples, rng.beta(a, b, (TRIALS, prompts))).tolist()
    for k in {1, samples}:
        truth = 1 - np.prod([(b + i) / (a + b + i) for i in range(k)])
        intervals = [share_of([pass_at_k(samples, count, k) for count in trial]).interval for trial in passed]
        assert 0.93 <= fmean(low <= truth <= high for low, high in intervals) <= 0.98


def test_equal_models_are_told_apart_about_5_times_in_100_and_unequal_ones_mostly():
    rng = np.random.default_rng(0)
    chances = rng.beta(1, 1, (TRIALS, 40))
    gaps = (rng.binomial(4, chances) - rng.binomial(4, chances)) / 4
    assert 0.03 <= fmean(verdict(trial) != "tie" for trial in gaps.tolist()) <= 0.07
    wins = [share_of(trial).interval for trial in ((np.sign(gaps) + 1) / 2).tolist()]
    assert 0.93 <= fmean(low <= 0.5 <= high for low, high in wins) <= 0.98
    assert fmean(verdict(trial) == "worse" for trial in (gaps[:100] - 0.2).tolist()) > 0.9


def test_few_prompts_claim_no_certainty():
    assert mean_of([1.0]).interval is share_of([1.0]).interval is None
    assert share_of([0.0] * 10).interval[1] > 0.25 and verdict([1.0] * 5) == "tie" and verdict([1.0] * 6) == "better"


def test_the_measures_are_those_of_the_rows_that_generate_gives(config):
    def length(completion_ids, **columns):
        return list(map(len, completion_ids))

    def of_rows(function):
        return generated(config, reward_fn=function)

    result = coati.evaluate(replace(config, reward_fn=[count_vowels, length], reward_weights=[1, 0]))
    rows, lengths = of_rows(count_vowels), [row["scores"] for row in of_rows(length)]
    means = [fmean(row["scores"]) for row in rows]
    margin = 2.447 * np.std(means, ddof=1) / len(rows) ** 0.5
    assert result["reward"] == result["reward/count_vowels"] == pytest.approx(fmean(means))
    assert result["intervals"]["reward"] == pytest.approx([fmean(means) - margin, fmean(means) + margin], rel=1e-3)
    assert result["response_length"] == result["reward/length"] == pytest.approx(np.mean(lengths))
    assert 0 < result["eos_rate"] == pytest.approx(np.mean([row["ended"] for row in rows]))
    assert [key for key in result if key.startswith("pass@")] == ["pass@1", "pass@2", "pass@4", "pass@6"]
    for k in (1, 2, 4, 6):
        subsets = [max(subset) >= 1 for row in rows for subset in combinations(row["scores"], k)]
        assert 0 < result[f"pass@{k}"] == pytest.approx(fmean(subsets))
    assert coati.evaluate(replace(config, pass_threshold=0))["pass@1"] == 1


def test_greedy_replies_repeat_their_bigrams_and_have_no_kl(config, tiny):
    model = tiny.causal("gpt2")
    result = coati.evaluate(replace(config, pretrain=model, baseline=model, temperature=0, max_new_tokens=2))
    assert result["distinct_bigrams"] == pytest.approx(1 / 6) and "kl" not in result


def test_a_model_against_itself_is_a_tie(config, tmp_path, capsys):
    asked = write_rows(tmp_path / "prompts.jsonl", [row | {"answer": "1"} for row in PROMPTS])
    words = flags(pretrain=config.pretrain, baseline=config.pretrain, prompt_dataset=asked, reward_fn="exact_match")
    main(["eval", *words, "--max_new_tokens", "4", "--json", "--precision", "fp32"])
    assert json.loads(capsys.readouterr().out)["verdict"] == "tie"
    result = coati.evaluate(replace(config, baseline=config.pretrain))
    assert (result["win_rate"], result["reward_difference"]) == (0.5, 0) and abs(result["kl"]) < 1e-4
    assert "A tie" in table(result) and "within noise" in table(result)


def test_the_win_rate_is_paired_by_prompt(config, tiny):
    other = tiny.causal("llama")
    result = coati.evaluate(replace(config, baseline=other))
    ours, theirs = ([fmean(row["scores"]) for row in generated(config, pretrain=m)] for m in (config.pretrain, other))
    gaps = np.subtract(ours, theirs)
    assert result["win_rate"] == pytest.approx((np.sign(gaps).mean() + 1) / 2)
    assert (result["reward_difference"], result["baseline"]["reward"]) == pytest.approx((gaps.mean(), fmean(theirs)))


def test_the_kl_of_one_token_is_near_the_exact_one(config, tiny):
    model, other = tiny.causal("gpt2"), tiny.causal("llama")
    settings = {"prompt_dataset": PROMPTS[:1] * 20, "samples": 40, "max_new_tokens": 1, "temperature": 0.8}
    result = coati.evaluate(replace(config, pretrain=model, baseline=other, reward_fn=None, batch_size=20, **settings))
    tokens = torch.tensor([AutoTokenizer.from_pretrained(model)(PROMPTS[0]["prompt"])["input_ids"]])
    ours, theirs = ((plain_lm(folder)(tokens).logits[0, -1] / 0.8).log_softmax(0) for folder in (model, other))
    low, high = result["intervals"]["kl"]
    assert 0.8 * high < low < (ours.exp() * (ours - theirs)).sum() < high
    assert "reward" not in result and "verdict" not in result and "KL" in table(result)


@pytest.mark.parametrize(
    ("reward", "weights", "threshold", "passes"),
    [(1, (0.7, 0.2, 0.1), 1, 1), (np.float32(0.7), (1,), 0.7, 1), (1, (0.3, -0.1, -0.2), 0, 1), (0.99999, (1,), 1, 0)],
)
def test_rounding_does_not_decide_whether_a_reply_passes(config, reward, weights, threshold, passes):
    functions = [lambda completions: [reward] * len(completions)] * len(weights)
    settings = {"reward_fn": functions, "reward_weights": weights, "pass_threshold": threshold, "max_datasets_size": 1}
    assert coati.evaluate(replace(config, samples=1, **settings))["pass@1"] == passes
