"""What TRL lacks: the names of algorithms, dynamic sampling, passes over the prompts, and the options under PPO."""

import json
import pickle
from dataclasses import asdict, replace
from statistics import fmean

import pytest
import torch
import yaml
from hypothesis import given
from hypothesis import strategies as st

import coati
from coati.cli.parser import parse
from coati.config.objectives import ALGORITHMS
from coati.models import Actor, ActorNetwork
from coati.strategies import create_strategy
from coati.trainer import GRPOTrainer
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
    usual = coati.GRPOConfig().with_defaults()
    assert (usual.kl_coef, usual.clip_range, usual.reference, usual.num_episodes) == (0.05, 0.2, True, 40)
    gspo = parse(["grpo", "--algorithm", "gspo"])[1].with_defaults()
    assert (gspo.kl_coef, gspo.clip_range, gspo.clip_range_high, gspo.ratio) == (0, 3e-4, 4e-4, "reply")
    assert not gspo.reference
    flags = ["--algorithm", "gspo", "--kl_coef", "0.05", "--clip_range", "0.2", "--ratio", "token"]
    chosen = parse(["grpo", *flags])[1].with_defaults()
    assert (chosen.kl_coef, chosen.clip_range, chosen.ratio, chosen.loss_weighting) == (0.05, 0.2, "token", "reply")
    assert chosen.reference


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_an_algorithm_sets_all_of_its_choices(algorithm):
    assert ALGORITHMS[algorithm].items() <= asdict(coati.GRPOConfig(algorithm=algorithm).with_defaults()).items()


CHOICES = st.fixed_dictionaries(
    {},
    optional={
        "algorithm": st.sampled_from(list(ALGORITHMS)),
        "kl_coef": st.sampled_from([0, 0.05, 0.1]),
        "clip_range": st.sampled_from([0.2, 3e-4]),
        "max_epochs": st.just(2),
        "num_episodes": st.sampled_from([3, 40]),
        "advantage": st.sampled_from(["group", "leave_one_out"]),
        "chat_template_kwargs": st.just({"enable_thinking": False}),
    },
)


@given(CHOICES, CHOICES)
def test_a_config_is_the_same_however_it_is_reached(first, second):
    direct = coati.GRPOConfig(**first | second)
    replaced = replace(coati.GRPOConfig(**first), **second)
    from_yaml = coati.GRPOConfig(**yaml.safe_load(yaml.safe_dump(asdict(replaced))))
    for config in (replaced, from_yaml, pickle.loads(pickle.dumps(replaced))):
        assert config == direct and config.with_defaults() == direct.with_defaults()


@pytest.mark.parametrize("kind", [coati.GRPOConfig, coati.PPOConfig])
def test_without_a_kl_term_no_reference_is_loaded_unless_it_is_asked_for(train, monkeypatch, kind):
    built, build = [], ActorNetwork.__init__
    monkeypatch.setattr(ActorNetwork, "__init__", lambda *arguments: built.append(1) or build(*arguments))
    [line] = train(kind, kl_coef=0, num_episodes=1).metrics
    without = len(built)
    [asked] = train(kind, name="asked", kl_coef=0, num_episodes=1, reference=True).metrics
    assert len(built) > 2 * without and not {"kl", "kl_coef"} & line.keys()
    assert asked["kl"] == pytest.approx(0, abs=1e-4) and asked["grad_norm"] == line["grad_norm"]


def test_a_length_penalty_does_not_untie_a_group(train, episodes):
    easy = {"prompt_dataset": PROMPTS[:4], "soft_length_penalty": 1.0, "num_episodes": 1}
    [line] = train(**easy).metrics
    assert any(
        first.score != second.score for first, second in zip(episodes[0][::2], episodes[0][1::2], strict=True)
    ), "too easy a case"
    [dynamic] = train(name="dynamic", dynamic_sampling=True, max_resamples=1, **easy).metrics
    assert (line["tied_groups"], dynamic["tied_groups"], dynamic["replaced_groups"]) == (1, 1, 3)


def test_a_trajectory_of_weight_zero_gets_no_pass_and_a_custom_loss_logs_no_clipping(
    start, steps, episodes, monkeypatch, tmp_path
):
    class FirstOfEachGroup(GRPOTrainer):
        def token_weights(self, minibatch):
            return [0.5 * (trajectory.index % 2 == 0) for trajectory in minibatch]

        def policy_losses(self, log_probs, batch):
            return -log_probs

    trained, forward = [], ActorNetwork.forward

    def spy(self, batch):
        trained.extend(batch.rows if torch.is_grad_enabled() else ())
        return forward(self, batch)

    monkeypatch.setattr(ActorNetwork, "forward", spy)
    sizes = {"experience_batch_size": 6, "train_batch_size": 6, "group_size": 2, "max_new_tokens": 6}
    config = coati.GRPOConfig(**sizes, num_episodes=1, kl_coef=0, precision="fp32", save_path=tmp_path / "run")
    [line] = FirstOfEachGroup(create_strategy(), Actor(start), tied_if_easy, config).fit(PROMPTS).metrics
    rows = [trajectory.rows[0] for trajectory in episodes[0][::2]]
    assert set(trained) == set(rows) and "clip_fraction" not in line
    steps[0].assert_is(plain_lm(start), lambda model: -0.5 * sum(plain_log_probs(model, row).sum() for row in rows))


@pytest.mark.parametrize(("overlap", "versions"), [(False, [0, 1, 2]), (True, [0, 0, 1])])
def test_a_trajectory_knows_the_version_of_the_policy_that_wrote_it(train, episodes, overlap, versions):
    class Crash(coati.Callback):
        def on_episode(self, episode, metrics, samples):
            assert episode < 2

    settings = {"num_episodes": 3, "overlap": overlap, "save_every": 1}
    with pytest.raises(AssertionError):
        train(callbacks=[Crash()], **settings)
    train(**settings, resume=True)
    assert [{trajectory.policy_version for trajectory in episode} for episode in episodes] == [{v} for v in versions]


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
