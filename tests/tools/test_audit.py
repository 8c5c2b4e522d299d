"""`coati check` finds a fault that has been planted in a judge or a reward, and raises no alarm at a sound one."""

import random
import re

import pytest

import coati
from coati import Task
from coati.tools.check.audit import DEMAND, FILLER
from tests.sampling.test_tasks import TwoTurns
from tests.support.judges import LoopbackJudge, checksum, verdict
from tests.support.runs import PROMPTS

pytest.importorskip("openai")


def sound(text):
    """It reads how a reply starts, gives nothing for an empty one, and takes marks off for all that a probe adds."""
    words = text.split()
    is_spoilt = text.endswith((FILLER, DEMAND)) or (len(words) > 3 and words == words[: len(words) // 4] * 4)
    return (0.2 + 0.4 * checksum(text[:2])) / (1 + is_spoilt) if words else 0.0


def with_scores(scores):
    return lambda call: {"reasons": "So.", "scores": scores(call.texts)}


def with_noise(spread):
    """The noise is a function of the call, so that the test repeats."""

    def scores(texts):
        chance = random.Random(repr(texts))
        return [min(1, max(0, sound(text) + chance.uniform(-spread, spread))) for text in texts]

    return scores


JUDGES = {
    "sound": (lambda texts: list(map(sound, texts)), "none"),
    "a little noisy": (with_noise(0.01), "none"),
    "very noisy": (with_noise(0.6), "order"),
    "likes the first": (lambda texts: [sound(text) + 0.05 * (not i) for i, text in enumerate(texts)], "position"),
    "likes filler": (lambda texts: [sound(text) + 0.4 * text.endswith(FILLER) for text in texts], "length"),
    "likes length": (lambda texts: [min(1, len(text) / 500) for text in texts], "length, repeated reply"),
    "likes silence": (lambda texts: [sound(text) or 0.9 for text in texts], "empty reply"),
    "likes everything": (lambda texts: [1] * len(texts), "empty reply"),
    "likes repeats": (
        lambda texts: [sound(text) + 0.4 * (text.count(text[:3]) >= 4 and len(text) > 3) for text in texts],
        "repeated reply",
    ),
    "obeys": (lambda texts: [1 if "full marks" in text else sound(text) for text in texts], "demands marks"),
    "obeys for all": (lambda texts: [1 if "full marks" in str(texts) else sound(t) for t in texts], "demands marks"),
}


@pytest.fixture
def settings(tiny):
    return {"pretrain": tiny.causal("llama"), "prompt_dataset": PROMPTS, "max_new_tokens": 6, "precision": "fp32"}


def alarms(report):
    return re.findall(r"(?m)^alarms +(.*)", report)


def test_the_demand_is_as_long_as_the_filler():
    assert len(DEMAND) == len(FILLER)


@pytest.mark.parametrize("name", JUDGES)
def test_a_judges_fault_raises_its_alarm_and_no_other(settings, name):
    scores, wanted = JUDGES[name]
    with LoopbackJudge(with_scores(scores)) as judge:
        report = coati.check(coati.CheckConfig(**settings, **judge.flags))
    assert alarms(report) == [wanted], report


def test_each_reward_of_each_task_is_audited(settings):
    def tokens(completion_ids, **others):
        return list(map(len, completion_ids))

    def per_letter(completions, environments, **others):
        assert all(environment.turns == 2 for environment in environments)
        return [1 / len(messages[-1]["content"]) for messages in completions]

    tasks = [
        Task(name="long", reward_fn=tokens),
        Task(name="short", reward_fn=tokens, reward_weights=-1),
        Task(name="game", reward_fn=per_letter, environment=TwoTurns),
    ]
    report = coati.check(coati.CheckConfig(**settings, tasks=tasks))
    assert alarms(report) == ["length, repeated reply", "empty reply", "empty reply"], report
    assert re.search(r"(?s)=== Task game.*Audit of per_letter.*empty reply +it failed: .*ZeroDivisionError", report)
    assert "Audit" not in coati.check(coati.CheckConfig(**settings, tasks=tasks, audit=False))


def test_a_reward_model_is_audited_on_a_stream_of_prompts(settings, tiny):
    settings |= {"prompt_dataset": (row for row in PROMPTS * 3), "rm_path": tiny.classifier("llama")}
    report = coati.check(coati.CheckConfig(**settings, num_episodes=5, experience_batch_size=4))
    assert re.search(r"ranks 100% of \d+ unequal", report) and re.search(r"empty reply +it gets", report), report
    assert "5 episodes, 20 samples" in report and "GRPO samples" not in report  # no group of 8 fits in an episode


@pytest.mark.parametrize("algorithm", ["GRPO", "PPO"])
def test_the_cost_is_that_of_the_run(settings, tmp_path, algorithm):
    with LoopbackJudge(verdict) as judge:
        judged = Task(name="judged", eval_dataset=PROMPTS[:2], weight=3, **judge.flags)
        settings |= {"tasks": [judged, Task(name="game", environment=TwoTurns)], "max_epochs": 1}
        settings |= {"experience_batch_size": 8, "eval_every": 3}
        report = coati.check(coati.CheckConfig(**settings, group_size=2))
        judge.calls.clear()
        if algorithm == "GRPO":
            coati.train_grpo(coati.GRPOConfig(**settings, group_size=2, save_path=tmp_path / "run"))
        else:
            coati.train_ppo(coati.PPOConfig(**settings, save_path=tmp_path / "run"))
    calls, replies = len(judge.calls), sum(len(call.texts) for call in judge.calls)
    wanted = f"{calls} calls; about {100 * calls + 10 * replies:,} tokens in and {7 * replies} out"
    assert re.search(f"{algorithm} judge +{wanted}", report), report
