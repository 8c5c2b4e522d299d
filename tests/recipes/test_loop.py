import json
import math
import sys
from dataclasses import replace

import pytest
import torch

import coati
from coati.cli.parser import parse
from tests.support.forks import on_ranks
from tests.support.models import plain_lm, weight_gap
from tests.support.own_loop import train_by_hand
from tests.support.runs import PROMPTS, ROOT, count_vowels, flags, free_port, outcome, read_rows, run, write_rows

STOPS = range(2, 400, 7)
STRATEGIES = ["ddp", "fsdp", "colossalai_zero2", "colossalai_zero2_cpu", *(f"deepspeed_zero{n}" for n in (1, 2, 3))]
TEXTS = [row["prompt"] for row in PROMPTS]


@pytest.fixture
def command(tiny, tmp_path):
    def words(name, ranks=1, **settings):
        usual = {"pretrain": tiny.causal("gpt2", stops=STOPS), "prompt_dataset": write_rows(tmp_path / "p", PROMPTS)}
        usual |= {"experience_batch_size": 8 // ranks, "train_batch_size": 4 // ranks, "num_episodes": 2, "lr": 1e-3}
        return ["ppo", *flags(**usual | {"precision": "fp32"} | settings, max_new_tokens=6, save_path=tmp_path / name)]

    return words


@pytest.fixture
def config(command):
    return replace(parse(command("run"))[1], prompt_dataset=None)


@pytest.fixture
def fitted(command):
    return coati.PPOLoop(replace(parse(command("fitted"))[1], reward_fn=count_vowels)).fit().path


def test_a_hand_written_loop_is_fit_and_train_ppo_bit_for_bit(command, fitted, tmp_path):
    train_by_hand([command("by hand")])
    trained = coati.train_ppo(replace(parse(command("trained"))[1], reward_fn=count_vowels)).path
    by_hand = outcome(tmp_path / "by hand")
    assert [line.pop("rank") for line in by_hand["metrics.jsonl"]] == [0, 0]
    assert by_hand == outcome(fitted) == outcome(trained)


def test_it_gives_that_result_under_every_strategy_and_under_accelerate(command, fitted, tiny, tmp_path):
    gemini = command("gemini", 2, strategy="colossalai_gemini", precision="bf16")
    on_ranks(2, train_by_hand, [*(command(name, 2, strategy=name) for name in STRATEGIES), gemini])
    (tmp_path / "commands.json").write_text(json.dumps([command("accelerate", 2, strategy="accelerate")]))
    launcher = [sys.executable, "-m", "accelerate.commands.launch", "--main_process_port", free_port()]
    script = ROOT / "tests/support/own_loop.py", tmp_path / "commands.json"
    run(*launcher, "--config_file", ROOT / "examples/accelerate/ddp.yaml", *script)
    start, wanted = plain_lm(tiny.causal("gpt2", stops=STOPS)), outcome(fitted)["metrics.jsonl"]
    for name in [*STRATEGIES, "accelerate"]:
        assert weight_gap(plain_lm(tmp_path / name), plain_lm(fitted), start) < 1e-3
        for ours, theirs in zip(outcome(tmp_path / name)["metrics.jsonl"], wanted, strict=True):
            assert ours == pytest.approx({**theirs, "rank": 0.5}, rel=1e-4, abs=2e-5)
    assert read_rows(tmp_path / "gemini/metrics.jsonl")[0]["entropy"] == pytest.approx(wanted[0]["entropy"], rel=0.02)


def test_texts_tokens_and_replies_from_elsewhere_give_one_update(config, tmp_path):
    def stats_of(name, as_texts=False, responses=None):
        with coati.PPOLoop(replace(config, save_path=tmp_path / name)) as loop:
            queries = TEXTS if as_texts else [loop.tokenizer(text, return_tensors="pt").input_ids[0] for text in TEXTS]
            responses = responses or loop.generate(queries)
            stats = loop.step(queries, responses, torch.arange(7.0))
        return responses, {key: value for key, value in stats.items() if "time/" not in key and key != "entropy"}

    (texts, from_texts), (tokens, from_tokens) = stats_of("texts", as_texts=True), stats_of("tokens")
    assert all(isinstance(text, str) for text in texts) and 0 < from_texts["eos_rate"] < 1
    assert from_texts == from_tokens == pytest.approx(stats_of("elsewhere", responses=tokens)[1], rel=1e-3, abs=1e-5)


def test_reply_lengths_are_drawn_from_a_range_and_calls_differ(config, tiny):
    with coati.PPOLoop(replace(config, pretrain=tiny.causal("gpt2"))) as loop:
        first, second = (loop.generate([[5, 6]] * 40, length=(3, 5)) for _ in range(2))
        assert {len(reply) for reply in first} == {3, 4, 5}
        assert [reply.tolist() for reply in first] != [reply.tolist() for reply in second]
        stats = loop.step([[5, 6]] * 80, first + second, [math.nan] + [1] * 79)
    assert stats["response_length"] == sum(map(len, first + second)) / 80 and stats["non_finite_samples"] == 1
    assert stats["first_ratio_error"] < 1e-4


def test_bad_inputs_are_named_and_the_loop_goes_on(config):
    with coati.PPOLoop(replace(config, max_input_len=20)) as loop:
        for arguments, message in [
            (("Hello", ["a"], [1]), "queries must be a list"),
            ((["Hello"], ["a"], torch.tensor(1.0)), "rewards must be a list"),
            ((["Hello"], ["a", "b"], [1]), "1 queries, 2 responses and 1 rewards"),
            (([torch.ones(1, 3, dtype=torch.long)], ["a"], [1]), r"queries\[0\] .* of shape \[1, 3\]"),
            (([[5] * 21], ["a"], [1]), r"queries\[0\] has 21 tokens, but max_input_len is 20"),
            ((["Hello"], [torch.ones(3)], [1]), r"responses\[0\] .* torch.float32"),
            ((["Hello"], [[5, -100]], [1]), r"responses\[0\] holds the id -100"),
            ((["Hello"], [""], [1]), r"responses\[0\] is empty"),
            ((["Hello"], [[5] * 130], [1]), r"responses\[0\] and its query do not fit"),
            ((["Hello"], ["a"], ["1"]), r"rewards\[0\] must be one number, but it is a str"),
            ((["Hello"], ["a"], [torch.ones(2)]), r"rewards\[0\] must be one number"),
            (([], [], []), "no samples"),
        ]:
            with pytest.raises(coati.UserError, match=message):
                loop.step(*arguments)
        for call, message in [
            (lambda: loop.generate(["Hello"], length=(5, 3)), "a pair such as"),
            (lambda: loop.generate(["Hello"], length=7), "max_new_tokens is 6"),
            (lambda: loop.log_stats({}), "no step to record"),
            (loop.prompts, "no prompt_dataset"),
            (loop.fit, "needs a prompt_dataset and a reward"),
        ]:
            with pytest.raises(coati.UserError, match=message):
                call()
        loop.step(["Hello"], [" Sorry"], [1])
    assert [line["step"] for line in loop.finish().metrics] == [1]


def test_a_loop_outlasts_num_episodes_only_at_a_constant_rate(config):
    def three_steps(config):
        with coati.PPOLoop(config) as loop:
            for _ in range(3):
                loop.step(TEXTS, loop.generate(TEXTS), range(7))
        return loop.finish()

    assert [line["lr"] for line in three_steps(config).metrics] == [1e-3] * 3
    with pytest.raises(coati.UserError, match="rate has reached 0 after num_episodes=2"):
        three_steps(replace(config, lr_scheduler="linear"))
    plain_lm(config.save_path)


def test_a_loop_resumes(config, tmp_path):
    def train(config, fails_at=None):
        with coati.PPOLoop(replace(config, num_episodes=3, save_every=1, resume=True)) as loop:
            while not loop.done:
                responses = loop.generate(TEXTS, length=(2, 6))
                assert loop.episode != fails_at
                loop.step(TEXTS, responses, count_vowels(TEXTS, responses))
        return outcome(loop.finish().path)

    with pytest.raises(AssertionError):
        train(config, fails_at=2)
    assert train(config, fails_at=1) == train(replace(config, save_path=tmp_path / "unbroken"))
