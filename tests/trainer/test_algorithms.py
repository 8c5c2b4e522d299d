"""What TRL lacks: the names of algorithms, dynamic sampling, passes over the prompts, and the options under PPO."""

import json
from dataclasses import asdict, replace
from statistics import fmean

import pytest
import torch
import yaml

import coati
from coati.cli.parser import parse
from coati.models import ActorNetwork
from coati.runs.settings import conflicts, settings_of
from tests.support.models import plain_lm, plain_log_probs
from tests.support.runs import PROMPTS, count_vowels, outcome, read_rows

STOPS = range(2, 400, 7)
EASY = {row["prompt"] for row in PROMPTS[:4]}


def tied_if_easy(prompts, completions, completion_ids, **others):
    return [0.0 if own in EASY else float(sum(ids)) for own, ids in zip(prompts, completion_ids, strict=True)]


@pytest.fixture
def start(tiny):
    return tiny.causal("gpt2", stops=STOPS)


@pytest.fixture
def train(start, tmp_path):
    def run(kind=coati.GRPOConfig, name="run", callbacks=(), **settings):
        usual = {"prompt_dataset": PROMPTS, "precision": "fp32", "lr": 1e-3, "max_new_tokens": 6, "pretrain": start}
        usual |= {"experience_batch_size": 6, "train_batch_size": 6, "reward_fn": tied_if_easy}
        usual |= {"group_size": 2} if kind is coati.GRPOConfig else {}
        config = kind(**usual | settings, save_path=tmp_path / name)
        return (coati.train_grpo if kind is coati.GRPOConfig else coati.train_ppo)(config, callbacks)

    return run


def test_a_flag_wins_over_the_algorithm_even_where_it_equals_the_default():
    usual = coati.GRPOConfig()
    assert (usual.kl_coef, usual.clip_range, usual.reference, usual.num_episodes) == (0.05, 0.2, True, 40)
    assert yaml.safe_load(yaml.safe_dump(asdict(usual)))["kl_coef"] == 0.05
    for gspo in (parse(["grpo", "--algorithm", "gspo"])[1], replace(usual, algorithm="gspo")):
        gspo = gspo.with_objective()
        assert (gspo.kl_coef, gspo.clip_range, gspo.clip_range_high, gspo.ratio) == (0, 3e-4, 4e-4, "reply")
    assert not coati.GRPOConfig(algorithm="gspo").reference
    flags = ["--algorithm", "gspo", "--kl_coef", "0.05", "--clip_range", "0.2", "--ratio", "token"]
    own = parse(["grpo", *flags])[1].with_objective()
    assert (own.kl_coef, own.clip_range, own.ratio, own.loss_weighting) == (0.05, 0.2, "token", "reply")
    assert own.reference


def test_reinforce_pp_equals_its_formula(train, start, steps, episodes, messages):
    [line] = train(algorithm="reinforce_pp", num_episodes=1).metrics
    assert "kl" not in line and "--whiten_advantages True" in messages.text
    [samples] = episodes
    means = [fmean(own.reward for own in samples[i : i + 2]) for i in (0, 0, 2, 2, 4, 4)]
    centred = torch.tensor([own.reward - mean for own, mean in zip(samples, means, strict=True) for _ in own.log_probs])

    def loss(model):
        new = torch.cat([plain_log_probs(model, own.rows[0]) for own in samples])
        return -((new - new.detach()).exp() * (centred - centred.mean()) / centred.std(correction=0)).mean()

    steps[0].assert_is(plain_lm(start), loss)


def test_ppo_takes_the_options_too(train, start, steps, episodes):
    options = {"ratio": "reply", "clip_range": 0.05, "clip_range_high": 0.1, "loss_weighting": "reply"}
    options |= {"entropy_coef": 0.2, "mask_truncated_completions": True, "soft_length_penalty": 0.5}
    rewards = {"reward_fn": [tied_if_easy, count_vowels], "reward_weights": [1, 3], "normalize_each_reward": True}
    [line] = train(coati.PPOConfig, num_episodes=1, micro_batch_tokens=20, **options, **rewards).metrics
    [samples] = episodes
    parts = torch.tensor([list(own.reward_parts.values()) for own in samples])
    standard = (parts - parts.mean(0)) / (parts.std(0) + 1e-4) @ torch.tensor([1.0, 3.0])
    penalties = torch.tensor([max(0, own.length - 3) / 3 for own in samples])
    assert [own.score for own in samples] == pytest.approx((standard - penalties).tolist(), abs=1e-5)
    ended = [own for own in samples if own.ended]
    assert 0 < len(ended) < 6 and line["clip_fraction"] > 0, "too easy a case"

    def loss(model):
        total, entropies = 0, []
        for own in ended:
            new, [row] = plain_log_probs(model, own.rows[0]), own.rows
            ratio = (new - own.log_probs).mean().exp().detach() * (new - new.detach()).exp()
            total -= torch.min(ratio * own.advantages, ratio.clamp(0.95, 1.1) * own.advantages).mean() / 6
            logits = model(torch.tensor([row.tokens])).logits[0, row.trained[0] - 1 : -1]
            entropies.append(torch.distributions.Categorical(logits=logits).entropy())
        return total - 0.2 * torch.cat(entropies).mean()

    for step in steps:
        step.assert_is(plain_lm(start), loss)


@pytest.mark.parametrize(("kl_coef", "skips"), [(0, True), (0.1, False)])
def test_tied_groups_get_no_pass_unless_there_is_a_kl_term(train, episodes, monkeypatch, kl_coef, skips):
    trained, forward = [], ActorNetwork.forward

    def spy(self, batch):
        trained.extend(batch.rows if torch.is_grad_enabled() else ())
        return forward(self, batch)

    monkeypatch.setattr(ActorNetwork, "forward", spy)
    train(num_episodes=1, experience_batch_size=14, train_batch_size=14, kl_coef=kl_coef)
    assert set(trained) == {own.rows[0] for own in episodes[0] if not (skips and own.prompt in EASY)}


def test_dynamic_sampling_takes_the_next_prompts_in_place_of_tied_groups(train, episodes):
    heard = []

    class Listener(coati.Callback):
        def on_episode(self, episode, metrics, samples):
            heard.append(samples)

    train(name="plain", callbacks=[Listener()], num_episodes=1, experience_batch_size=60, lr=0)
    stream, _ = heard.pop(), episodes.pop()
    result = train(callbacks=[Listener()], dynamic_sampling=True, max_resamples=9, num_episodes=2)
    rows = [row for samples in heard for row in samples]
    assert [row["prompt"] for row in rows] == [row["prompt"] for row in stream[: len(rows)]]
    for line, sampled, kept in zip(result.metrics, heard, episodes, strict=True):
        assert sorted(own.prompt for own in kept) == sorted(
            row["prompt"] for row in sampled if row["prompt"] not in EASY
        )
        assert (len(kept), line["tied_groups"], line["replaced_groups"]) == (6, 0, len(sampled) / 2 - 3)
        assert line["reward"] == pytest.approx(fmean(row["reward"] for row in sampled))
    assert len(rows) > 12, "too easy a case"


def test_groups_that_are_tied_at_the_limit_stay(train):
    [line] = train(
        dynamic_sampling=True, max_resamples=2, num_episodes=1, prompt_dataset=PROMPTS[:4], kl_coef=0
    ).metrics
    assert (line["replaced_groups"], line["tied_groups"], line["grad_norm"]) == (6, 1, 0)


@pytest.mark.parametrize("overlap", [False, pytest.param(True, marks=pytest.mark.extra)])
def test_dynamic_sampling_resumes_exactly_and_only_with_the_same_options(train, overlap):
    class Crash(coati.Callback):
        def on_episode(self, episode, metrics, samples):
            assert episode < 2

    settings = {"algorithm": "dapo", "num_episodes": 3, "entropy_coef": 0.01, "overlap": overlap, "save_every": 1}
    wanted = outcome(train(name="whole", **settings).path)
    with pytest.raises((AssertionError, coati.TrainingError, coati.UserError)):
        train(callbacks=[Crash()], **settings)
    with pytest.raises(coati.UserError, match=r"clip_range_high is 0\.3, but was 0\.28"):
        train(**settings, resume=True, clip_range_high=0.3)
    assert outcome(train(**settings, resume=True).path) == wanted


def test_a_checkpoint_from_before_the_options_had_their_defaults():
    now = settings_of(coati.GRPOConfig(clip_range=0.3, advantage="leave_one_out").with_objective())
    newer = ("ratio", "clip_range_high", "advantage_scale", "entropy_coef", "dynamic_sampling")
    before = {name: value for name, value in now.items() if name not in newer}
    assert not conflicts(now, before, 1, 1)
    assert conflicts(now | {"entropy_coef": 0.1}, before, 1, 1) == ["--entropy_coef is 0.1, but was 0.0"]


def test_a_run_can_be_given_in_passes_over_the_prompts(train):
    result = train(max_epochs=2, lr_scheduler="linear")  # 14 prompts, at 3 an episode
    prompts = [row["prompt"] for row in read_rows(result.path / "samples.jsonl")][::2]
    assert len(result.metrics) == 5 and result.metrics[-1]["lr"] == pytest.approx(1e-3 / 5)
    assert sorted(prompts[:14]) == sorted(row["prompt"] for row in PROMPTS * 2)
    assert len(train(max_epochs=2, num_episodes=2, overwrite=True).metrics) == 2


def test_replaced_prompts_count_toward_the_passes(train):
    settings = {"max_epochs": 2, "dynamic_sampling": True, "resume": True, "eval_dataset": PROMPTS[:1]}
    result = train(**settings)
    taken = [3 + line["replaced_groups"] for line in result.metrics]
    assert sum(taken[:-1]) < 14 <= sum(taken) and len(taken) < 5 and "eval/reward" in result.metrics[-1]
    assert json.dumps(train(**settings).metrics) == json.dumps(result.metrics)
