import math
import random
import re
from collections.abc import Sequence
from dataclasses import asdict

import pytest
from hypothesis import given
from hypothesis import strategies as st

import coati
from coati.runs.findings import findings
from tests.support.runs import PROMPTS

SETTINGS = asdict(coati.PPOConfig(num_episodes=40))
NEWER = ("reward_length_correlation", "explained_variance")
# Each metric's first and last value, shaped after PPO on the embedded task.
HEALTHY = {
    "reward": (-2, 8),
    "kl": (0, 5),
    "entropy": (0.27, 0.1),
    "response_length": (20, 23),
    "eos_rate": (1, 0.9),
    "policy_loss": (0.01, 0.01),
    "value_loss": (17, 1),
    "reward_length_correlation": (0.4, 0.1),
    "explained_variance": (0, 0.8),
}


def episodes(without=(), seed=0, **changes):
    rng, ends = random.Random(seed), {key: ends for key, ends in (HEALTHY | changes).items() if key not in without}
    return [
        {"step": n} | {key: (a + (b - a) * min(1, n / 30)) * rng.uniform(0.95, 1.05) for key, (a, b) in ends.items()}
        for n in range(1, 41)
    ]


def raised(lines, **settings):
    """As in training, after every step."""
    return {f.key: f.message for n in range(len(lines) + 1) for f in findings(lines[:n], SETTINGS | settings)}


@pytest.mark.parametrize(
    ("key", "flag", "lines", "settings"),
    [
        ("runaway_kl", "--kl_coef", episodes(kl=(0, 60)), {}),
        ("runaway_kl", "--kl_coef", episodes(kl=(0, 60)), {"kl_coef": 0}),
        ("runaway_kl", "--kl_horizon", episodes(kl=(0, 15)), {"kl_target": 3}),
        ("runaway_kl", "--kl_coef", [{"reward": 1, "kl": 101, "value_loss": None, "policy_loss": None}], {}),
        ("entropy_collapse", "--kl_coef", episodes(entropy=(3, 0.1)), {}),
        ("replies_do_not_end", "--missing_eos_penalty", episodes()[:9] + episodes(eos_rate=(0.1, 0.1))[9:], {}),
        ("replies_are_cut_off", "--max_new_tokens", episodes(eos_rate=(0.38, 0.16)), {}),
        ("replies_are_cut_off", "--max_new_tokens", episodes(eos_rate=(0.1, 0)), {}),
        ("replies_are_cut_off", "--max_turns", episodes(eos_rate=(0.3, 0.3), turns=(2, 3)), {}),
        ("groups_are_tied", "--group_size", episodes(tied_groups=(0.3, 0.8)), {}),
        ("policy_barely_moves", "a higher --lr", episodes(kl=(0, 0.02)), {}),
        ("policy_barely_moves", "a higher --lr", episodes(kl=(-0.01, -0.01))[:6], {"num_episodes": 6}),
        ("reward_tracks_length", "--max_new_tokens", episodes(reward_length_correlation=(0.97, 0.97)), {}),
        (
            "reward_tracks_length",
            "--kl_coef",
            episodes(reward_length_correlation=(-0.8, -0.8), response_length=(20, 5)),
            {},
        ),
        ("critic_diverges", "--critic_lr", episodes(NEWER)[:9] + episodes(NEWER, value_loss=(1, 900))[9:], {}),
        ("critic_diverges", "--critic_lr", episodes(value_loss=(1, 3), explained_variance=(0, -4)), {}),
        ("critic_diverges", "--critic_lr", episodes(value_loss=(math.nan, math.nan)), {}),
    ],
)
def test_each_fault_raises_its_finding_alone_and_names_flags_that_exist(key, flag, lines, settings):
    [(found, message)] = raised(lines, **settings).items()
    assert found == key and flag in message and "nan" not in message
    assert set(re.findall(r"--(\w+)", message)) <= SETTINGS.keys() | asdict(coati.GRPOConfig()).keys()


@pytest.mark.parametrize("ends", [(0.9, 0.1), (0.4, 0)])
def test_replies_that_slowly_stop_ending_are_found(ends):
    assert "replies_do_not_end" in raised(episodes(eos_rate=ends))


@pytest.mark.parametrize(
    ("lines", "settings"),
    [
        *((episodes(seed=seed), {}) for seed in range(3)),
        (episodes(NEWER), {}),
        (episodes(("value_loss", "explained_variance", "kl")), {}),  # no critic and no reference
        (episodes(kl=(0, 12)), {"kl_target": 8}),
        (episodes(kl=(0, 150), response_length=(900, 900)), {"max_kl": 1000}),
        (episodes(eos_rate=(0.6, 0.6), tied_groups=(0.4, 0.4)), {}),
        (episodes(kl=(0, 0)), {"lr": 0}),
        (episodes(kl=(0, 0.02)), {"num_episodes": 1000}),  # it has only begun
        (episodes(response_length=(20, 90)), {}),  # both grow, but within an episode length earns little
        (episodes(NEWER, reward=(0, 0))[:5] + episodes(reward=(0, 80), value_loss=(0, 400))[5:], {}),
        ([{"step": n, "loss": 1 / n, "accuracy": 0.5, "margin": n} for n in range(1, 30)], {}),
    ],
)
def test_a_healthy_run_raises_none(lines, settings):
    assert raised(lines, **settings) == {}


def test_one_odd_episode_raises_none():
    lines = episodes()
    lines[20] |= {"kl": 90, "entropy": 0, "eos_rate": 0, "value_loss": 1e6, "reward_length_correlation": 1}
    assert raised(lines) == {}


@given(st.lists(st.dictionaries(st.sampled_from(list(HEALTHY)), st.none() | st.floats()), max_size=12))
def test_any_numbers_are_read_and_null_equals_nan(changes):
    lines = [line | change for line, change in zip(episodes(NEWER), changes, strict=False)]
    as_written = [{k: v if v is not None and math.isfinite(v) else None for k, v in line.items()} for line in lines]
    assert raised(lines) == raised(as_written)


def test_a_long_run_is_not_read_whole():
    class Endless(Sequence):
        def __len__(self):
            return 10**9

        def __getitem__(self, index):
            places = range(len(self))[index]
            assert isinstance(places, int) or len(places) < 100
            return line if isinstance(places, int) else [line] * len(places)

    line = episodes(NEWER, kl=(70, 70))[0]
    assert [finding.key for finding in findings(Endless(), {})] == ["runaway_kl"]


def checked(mean, low=0, high=1, older=False, **changes):
    """GRPO with a reward that has a floor and a ceiling. `mean` is the first and the last."""
    lines = episodes(("value_loss", "explained_variance", "reward_length_correlation"), **changes)
    for line in lines:
        line["reward"] = mean[0] + (mean[1] - mean[0]) * min(1, line["step"] / 30)
        line |= {} if older else {"reward_min": high if line["reward"] == high else low, "reward_max": high}
    return lines


@pytest.mark.parametrize("older", [False, True])
def test_a_reward_that_is_always_zero_is_not_blamed_on_the_prompts_or_the_rate(older):
    [(key, message)] = raised(checked((0, 0), 0, 0, older, kl=(0, 0), tied_groups=(1, 1))).items()
    assert key == "reward_never_varies" and "Try the reward on a reply that you know to be right" in message


@pytest.mark.parametrize("scale", [{}, {"older": True}, {"low": -1, "high": 2.5}])
def test_a_solved_task_is_no_fault(scale):
    best = scale.get("high", 1)
    lines = checked((0.3, best), entropy=(1, 0.01), tied_groups=(0.1, 0.52), **scale)
    assert raised(lines).keys() == {"task_is_solved"} and not findings(lines, SETTINGS)[0].is_fault


@pytest.mark.parametrize(
    ("lines", "settings", "key", "advice"),
    [
        (checked((0.3, 0.3), entropy=(1, 0.01)), {}, "entropy_collapse", "--kl_coef"),
        (checked((0.3, 1), entropy=(1, 0.01)), {"rm_path": "judge"}, "entropy_collapse", "--kl_coef"),
        (checked((0.02, 0.03), tied_groups=(0.9, 0.9), kl=(0, 0)), {}, "groups_are_tied", "too hard. Try easier"),
        (checked((0.8, 0.8), tied_groups=(0.7, 0.7)), {}, "groups_are_tied", "Try harder ones"),
        (checked((0.8, 0.8), tied_groups=(1, 1)), {"top_k": 1}, "groups_are_tied", "--top_k 1 makes"),
        (checked((0, 0), 0, 0)[:2], {"num_episodes": 2}, "reward_never_varies", "know to be right"),
        (checked((1, 1), 1, 1, tied_groups=(1, 1), kl=(0, 0)), {}, "reward_never_varies", "use harder ones"),
        (checked((0.5, 0.5), kl=(0, 0)), {"kl_coef": 0}, "policy_barely_moves", "Try a higher --lr."),
    ],
)
def test_the_advice_fits_where_the_reward_stands(lines, settings, key, advice):
    [(found, message)] = raised(lines, **settings).items()
    assert found == key and advice in message


def test_a_student_with_a_teacher_needs_no_reward_to_learn():
    assert raised(checked((0, 0), 0, 0, teacher_kl=(9, 1), entropy=(1, 0.01))) == {}


def test_a_real_run_whose_reward_is_always_zero_says_that_alone(tiny, tmp_path, messages):
    settings = {"prompt_dataset": PROMPTS, "num_episodes": 5, "experience_batch_size": 4, "group_size": 2}
    settings |= {"reward_fn": lambda completions: [0] * len(completions), "max_new_tokens": 2}
    coati.train_grpo(coati.GRPOConfig(pretrain=tiny.causal("gpt2"), save_path=tmp_path, **settings))
    assert "Every reply earns a reward of 0" in messages.text
    assert "groups are tied" not in messages.text and "barely moved" not in messages.text
