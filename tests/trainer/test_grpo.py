import copy
import json
from dataclasses import replace
from statistics import fmean, stdev

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

import coati
from coati.batch import Row
from coati.objectives.advantages import group_advantages
from coati.rollout import NativeRollout
from coati.rollout.paged import PagedDecoder
from tests.support.models import plain_lm, plain_log_probs, weight_gap
from tests.support.runs import PROMPTS, count_vowels, read_rows

STOPS = range(2, 400, 7)


@pytest.fixture
def grpo(tiny, tmp_path):
    def train(callbacks=(), **settings):
        usual = {"prompt_dataset": PROMPTS, "precision": "fp32", "lr": 1e-3, "num_episodes": 2, "max_new_tokens": 6}
        usual |= {"experience_batch_size": 6, "train_batch_size": 6, "group_size": 3, "reward_fn": count_vowels}
        config = coati.GRPOConfig(pretrain=tiny.causal("gpt2", stops=STOPS), save_path=tmp_path, **usual | settings)
        return coati.train_grpo(config, callbacks)

    return train


def advantages(group, kind):
    if kind == "leave_one_out":
        return [own - fmean(group[:i] + group[i + 1 :]) for i, own in enumerate(group)]
    return [(own - fmean(group)) / (stdev(group) + 1e-4) for own in group]


@given(st.lists(st.integers(-50, 50).map(lambda n: n / 7), min_size=2, max_size=9), st.booleans())
def test_advantages_follow_their_formulas(scores, leave_one_out):
    got = group_advantages(
        [torch.tensor(scores, dtype=torch.float64)], leave_one_out, "none" if leave_one_out else "group"
    )
    assert got[0].tolist() == pytest.approx(advantages(scores, "leave_one_out" if leave_one_out else "group"), abs=1e-9)


@pytest.mark.parametrize(("kind", "error"), [("group", 0), ("leave_one_out", 0), ("group", 0.4)])
def test_grpo_equals_its_formula_in_a_plain_loop(grpo, tiny, rollouts, monkeypatch, kind, error):
    """With an `error`, the sampler is off by that much for each token of a reply, and importance weights mend it."""
    generate = NativeRollout.generate

    def inexact(*arguments):
        replies = generate(*arguments)
        return [replace(r, log_probs=[p - error * (i - 1) for i, p in enumerate(r.log_probs)]) for r in replies]

    monkeypatch.setattr(NativeRollout, "generate", inexact)
    monkeypatch.setattr(NativeRollout, "has_exact_log_probs", not error)
    result = grpo(advantage=kind, kl_coef=0.4, temperature=0.8, num_update_steps=2, micro_batch_tokens=30)
    start = tiny.causal("gpt2", stops=STOPS)
    policy, tokenizer = plain_lm(start), AutoTokenizer.from_pretrained(start)
    reference, optimizer = copy.deepcopy(policy).requires_grad_(False), torch.optim.Adam(policy.parameters(), eps=1e-6)
    for (prompts, replies), line in zip(rollouts, result.metrics, strict=True):
        assert prompts[:3] == [prompts[0]] * 3 and prompts[3:] == [prompts[3]] * 3 and prompts[0] != prompts[3]
        texts = [tokenizer.decode([t for t in reply if t not in STOPS], skip_special_tokens=True) for reply in replies]
        rewards, rows = count_vowels(prompts, texts), list(map(Row.reply, prompts, replies))
        each = advantages(rewards[:3], kind) + advantages(rewards[3:], kind)
        advantage = torch.tensor([value for value, reply in zip(each, replies, strict=True) for _ in reply])
        gaps = torch.tensor([error * (i - 1.0) for reply in replies for i in range(len(reply))])
        advantage *= gaps.exp().clamp(max=2)
        assert line.get("rollout_gap", 0) == pytest.approx(gaps.abs().mean().item(), abs=1e-4)
        with torch.no_grad():
            old, base = (torch.cat([plain_log_probs(model, row, 0.8) for row in rows]) for model in (policy, reference))
        steps = []
        for _ in range(2):
            new = torch.cat([plain_log_probs(policy, row, 0.8) for row in rows])
            ratio = (new - old).exp()
            surrogate = -torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean()
            kl = ((base - new).exp() - (base - new) - 1).mean()
            optimizer.zero_grad()
            (surrogate + 0.4 * kl).backward()
            norm = torch.nn.utils.clip_grad_norm_(policy.parameters(), 1.0)
            optimizer.step()
            steps.append({"policy_loss": surrogate.item(), "kl_loss": kl.item(), "grad_norm": norm.item()})
        wanted = {key: fmean(step[key] for step in steps) for key in steps[0]}
        assert {key: line[key] for key in wanted} == pytest.approx(wanted, rel=1e-3, abs=1e-5)
        assert line["clip_fraction"] > 0, "too easy a case"
    assert weight_gap(plain_lm(result.path), policy, reference) < 1e-3
    assert not (result.path / "critic").exists()


def test_groups_with_equal_rewards_leave_the_policy_as_it_was(grpo, tiny):
    result = grpo(reward_fn=lambda prompts, completions: [0.1] * len(prompts), kl_coef=0)
    assert [(line["tied_groups"], line["grad_norm"]) for line in result.metrics] == [(1, 0), (1, 0)]
    start = plain_lm(tiny.causal("gpt2", stops=STOPS))
    torch.testing.assert_close(plain_lm(result.path).state_dict(), start.state_dict(), atol=0, rtol=0)


def test_a_groups_prompt_is_read_once_and_its_replies_differ(grpo, rollouts, monkeypatch):
    read, prefill = [], PagedDecoder._prefill
    monkeypatch.setattr(
        PagedDecoder, "_prefill", lambda self, groups, *a, **k: read.extend(groups) or prefill(self, groups, *a, **k)
    )
    grpo(num_episodes=1)
    assert len(read) == 2 and len(set(map(tuple, rollouts[0][1]))) == 6


def test_a_group_size_that_does_not_divide_the_episode_is_refused(grpo):
    with pytest.raises(coati.UserError, match="group_size 4 does not divide an episode's 6 samples"):
        grpo(group_size=4)


def test_the_policy_that_is_best_on_held_out_prompts_is_kept(grpo, tmp_path):
    scores = iter([0.0, 1.0, 3.0, 2.0])  # the first is the starting model's

    def reward(prompts, completions):
        return [next(scores)] if len(prompts) == 1 else count_vowels(prompts, completions)

    result = grpo(reward_fn=reward, eval_dataset=PROMPTS[:1], eval_every=1, num_episodes=3)
    assert [line["eval/reward"] for line in result.metrics] == [1, 3, 2]
    assert {"eval/kl", "eval/response_length"} <= result.metrics[0].keys()
    assert [row["step"] for row in read_rows(tmp_path / "eval_samples.jsonl")] == [1, 2, 3]
    assert json.loads((tmp_path / "run.json").read_text())["best_episode"] == 2
    best = (tmp_path / "best/model.safetensors").read_bytes()
    assert best == (grpo(overwrite=True).path / "model.safetensors").read_bytes()


def test_callbacks_hear_of_each_step_episode_and_save(grpo, tmp_path):
    heard = []

    class Listener(coati.Callback):
        def on_step(self, step, metrics):
            heard.append(("step", step))

        def on_episode(self, episode, metrics, samples):
            assert metrics["reward"] == pytest.approx(fmean(sample["reward"] for sample in samples))
            heard.append(("episode", episode))

        def on_save(self, step, path):
            heard.append((path.name, any(path.glob("*.safetensors"))))

    grpo([Listener()], train_batch_size=3, save_every=2)
    first, second = [("step", 1), ("step", 2), ("episode", 1)], [("step", 3), ("step", 4), ("episode", 2)]
    assert heard == [*first, *second, ("step-000002", True), (tmp_path.name, True)]
