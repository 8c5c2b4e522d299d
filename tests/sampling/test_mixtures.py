"""Several tasks in one run."""

import json
import math
from contextlib import closing
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

import coati
from coati import Task
from coati.cli.parser import parse
from coati.models import RewardNetwork, Source
from coati.runs.settings import settings_of
from coati.sampling.order import Shares
from coati.tools.generate import stream
from coati.trainer import RLTrainer
from tests.sampling.test_tasks import TwoTurns
from tests.support.forks import Ranks
from tests.support.runs import PROMPTS, count_vowels, outcome, read_rows, write_rows

FEW = [{"prompt": "Only one"}]
VOWELS = Task(name="vowels", prompt_dataset=PROMPTS, eval_dataset=PROMPTS[:3], reward_fn=count_vowels, weight=3)
GAME = Task(name="game", prompt_dataset=FEW, environment=TwoTurns, max_new_tokens=3)
TRAIN = {coati.GRPOConfig: coati.train_grpo, coati.PPOConfig: coati.train_ppo, coati.DistillConfig: coati.train_distill}


def token_sum(completion_ids, **others):
    return [float(sum(ids) % 7) for ids in completion_ids]


def token_sum_in_thousands(completion_ids, **others):
    return [1000 * reward - 5000 for reward in token_sum(completion_ids)]


@pytest.fixture
def config(tiny, tmp_path):
    def make(kind=coati.GRPOConfig, name="run", **settings):
        usual = {"pretrain": tiny.causal("llama"), "precision": "fp32", "lr": 1e-3, "max_new_tokens": 6}
        usual |= {"experience_batch_size": 8, "train_batch_size": 8, "num_episodes": 2, "save_path": tmp_path / name}
        return kind(**usual | ({"group_size": 2} if kind is coati.GRPOConfig else {}) | settings)

    return make


def train(config, callbacks=()):
    return TRAIN[type(config)](config, callbacks)


def weights_of(config):
    return torch.cat([weight.flatten() for weight in load_file(f"{config.save_path}/model.safetensors").values()])


@given(st.lists(st.sampled_from([0, 0.01, 0.1, 0.3, 1, 3, 7]), min_size=1, max_size=6).filter(any), st.integers(1, 40))
def test_every_episode_has_the_shares_as_exactly_as_it_can(weights, groups):
    shares, exact = Shares(weights, groups), [groups * weight / math.fsum(weights) for weight in weights]
    for episode in range(1, 60):
        counts = [new - old for new, old in zip(shares.after(episode), shares.after(episode - 1), strict=True)]
        assert sum(counts) == groups and all(abs(n - share) < 1 for n, share in zip(counts, exact, strict=True))
        assert shares.after(episode) == pytest.approx([episode * share for share in exact], abs=2)


@pytest.mark.parametrize("kind", TRAIN)
def test_single_replies_and_agents_mix_and_are_measured_apart(config, tiny, monkeypatch, kind):
    episodes, set_scores = [], RLTrainer.set_scores
    monkeypatch.setattr(RLTrainer, "set_scores", lambda self, new: episodes.append(new) or set_scores(self, new))
    teacher = {"teacher": tiny.causal("llama")} if kind is coati.DistillConfig else {}
    lines = train(config(kind, tasks=[VOWELS, GAME], **teacher)).metrics
    for line, trajectories in zip(lines, episodes, strict=True):
        assert [trajectory.turn_lengths for trajectory in trajectories] == [[6]] * 6 + [[3, 3]] * 2
        assert (line["task/vowels/samples"], line["task/game/samples"], line["task/game/reward"]) == (6, 2, 0.5)
        texts = [trajectory.text for trajectory in trajectories[:6]]
        assert line["task/vowels/reward"] == pytest.approx(sum(count_vowels(None, texts)) / 6)
        assert line["first_ratio_error"] < 1e-4 and line["grad_norm"] < 100
    assert (lines[-1]["eval/task/vowels/samples"], lines[-1]["eval/task/game/samples"]) == (3, 0)


@pytest.mark.parametrize(("kind", "settings"), [(coati.PPOConfig, {}), (coati.GRPOConfig, {"algorithm": "dr_grpo"})])
def test_a_tasks_scale_of_reward_changes_nothing(config, kind, settings):
    def trained(name, reward, **more):
        tasks = [Task(name="a", reward_fn=count_vowels), Task(name="b", reward_fn=reward)]
        train(run := config(kind, name, tasks=tasks, prompt_dataset=PROMPTS, **settings, **more))
        return weights_of(run)

    small = trained("small", token_sum)
    torch.testing.assert_close(trained("large", token_sum_in_thousands), small, atol=1e-5, rtol=0)
    assert (trained("raw", token_sum_in_thousands, normalize_rewards=False) - small).abs().max() > 1e-3


def test_one_listed_task_trains_as_its_flags_would(config):
    flags = {"prompt_dataset": PROMPTS, "reward_fn": count_vowels, "max_new_tokens": 4}
    listed, plain = config(name="listed", tasks=[Task(name="only", **flags)]), config(name="plain", **flags)
    train(listed), train(plain)
    assert torch.equal(weights_of(listed), weights_of(plain))


def test_a_mix_resumes_exactly_and_is_the_same_on_two_ranks(config):
    class Crash(coati.Callback):
        def on_episode(self, episode, metrics, samples):
            assert episode < 2

    settings = {"tasks": [replace(VOWELS, weight=2), GAME], "dynamic_sampling": True, "max_resamples": 1}
    settings |= {"num_episodes": 3, "save_every": 1}
    whole = train(config(name="whole", **settings))
    with pytest.raises(AssertionError):
        train(config(**settings), [Crash()])
    with pytest.raises(coati.UserError, match="tasks"):
        train(config(**settings | {"tasks": [VOWELS, GAME]}, resume=True))
    assert outcome(train(config(**settings, resume=True)).path) == outcome(whole.path)

    halves = config(name="ranks", experience_batch_size=4, train_batch_size=4, **settings)
    assert Ranks(2, train, halves).wait() == [0, 0]
    for line, wanted in zip(read_rows(whole.path.parent / "ranks/metrics.jsonl"), whole.metrics, strict=True):
        for key in ("task/vowels/reward", "task/game/samples", "grad_norm"):
            assert line[key] == pytest.approx(wanted[key], rel=1e-4)


def test_tasks_share_a_reward_model_that_both_name(config, tiny, monkeypatch):
    built, build, folder = [], RewardNetwork.__init__, tiny.classifier("llama")
    monkeypatch.setattr(RewardNetwork, "__init__", lambda *given: built.append(1) or build(*given))
    train(config(name="one", prompt_dataset=PROMPTS, rm_path=folder, num_episodes=1))
    alone = len(built)
    tasks = [Task(name="a", rm_path=folder), Task(name="b", rm_path=folder), Task(name="c", reward_fn=token_sum)]
    [line] = train(config(prompt_dataset=PROMPTS, tasks=tasks, num_episodes=1)).metrics
    assert len(built) == 2 * alone and line["task/a/reward_min"] != line["task/a/reward_max"]


def test_weighted_files_of_prompts_are_tasks_named_after_them(config, tmp_path):
    files = [write_rows(tmp_path / "many.jsonl", PROMPTS), write_rows(tmp_path / "few.jsonl", FEW)]
    [line] = train(config(prompt_dataset=files, dataset_weights=[1, 3], reward_fn=token_sum, num_episodes=1)).metrics
    assert (line["task/many/samples"], line["task/few/samples"]) == (2, 6)


def test_a_template_that_a_later_task_brings_is_used_for_all(config):
    prompts = {}

    class Keep(coati.Callback):
        def on_episode(self, *_):
            prompts[len(prompts)] = self.trainer.tasks["plain"].data.prompts[0].tokens

    plain = Task(name="plain", prompt_dataset=FEW, reward_fn=count_vowels)
    for name, tasks in {"first": [plain, GAME], "last": [GAME, plain], "alone": [plain]}.items():
        train(config(name=name, tasks=tasks, num_episodes=1), [Keep()])
    assert prompts[0] == prompts[1] != prompts[2]


def test_a_yaml_file_gives_the_tasks_that_python_does(tmp_path):
    (file := tmp_path / "mix.yaml").write_text(
        "tasks:\n  - {name: maths, prompt_dataset: m.jsonl, reward_fn: math_answer, weight: 3}\n"
        '  - {name: sql, prompt_dataset: [a.csv, b.csv], tools: "sql.py:run", max-new-tokens: 256}\n'
    )
    maths = Task(name="maths", prompt_dataset="m.jsonl", reward_fn="math_answer", weight=3)
    sql = Task(name="sql", prompt_dataset=["a.csv", "b.csv"], tools="sql.py:run", max_new_tokens=256)
    for flag in ("--config", "--tasks"):
        assert parse(["grpo", flag, str(file)])[1] == coati.GRPOConfig(tasks=[maths, sql])


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ("{name: b, reward_fn: exact_match, wieght: 2}", "Task b: .*wieght.*weight"),
        ("{name: b, reward_fn: exact_match, lr: 2}", "Task b: .*lr"),
        ("{name: b, reward_fn: exact_match, weight: -1}", "Task b: .*at least 0"),
        ("{name: a, reward_fn: exact_match}", "2 tasks are named a"),
        ("{name: b}", "Task b: GRPO needs a reward"),
        ("{reward_fn: exact_match}", "no name"),
        ("{name: b, reward_fn: exact_match, prompt_dataset: lost.jsonl}", "Task b: .*lost.jsonl"),
        ("{name: b, reward_fn: exact_match, max_new_tokens: 999999}", "Task b: .*context"),
    ],
)
def test_a_mistake_is_refused_with_the_tasks_name_before_a_model_loads(tiny, tmp_path, monkeypatch, second, message):
    monkeypatch.setattr(Source, "load", pytest.fail)
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": "Hi", "answer": "Ho"}])
    (file := tmp_path / "mix.yaml").write_text(f"tasks: [{{name: a, reward_fn: exact_match}}, {second}]")
    flags = f"--pretrain {tiny.causal('llama')} --prompt_dataset {rows} --save_path {tmp_path}/run --config {file}"
    with pytest.raises(coati.UserError, match=message):
        train(parse(["grpo", *flags.split()])[1])


def test_a_tasks_secret_is_not_stored(config):
    stored = json.dumps(settings_of(config(tasks=[Task(name="a", reward_url="http://u:hunter2@localhost/hunter2")])))
    assert "localhost" in stored and "hunter2" not in stored


def test_generate_resumes_inside_a_later_task(tiny, tmp_path):
    tasks = [Task(name="first", prompt_dataset=PROMPTS[:3]), Task(name="second", prompt_dataset=PROMPTS[3:])]
    config = coati.GenerateConfig(pretrain=tiny.causal("llama"), tasks=tasks, max_new_tokens=4, batch_size=2)
    resumed = replace(config, output=tmp_path / "rows.jsonl", resume=True)
    with closing(stream(resumed)) as batches:
        assert [row["task"] for row in next(batches) + next(batches)] == ["first"] * 3 + ["second"]
    assert coati.generate(resumed) == coati.generate(config)


def test_eval_measures_each_task_on_its_held_out_prompts_and_keeps_the_samples(tiny, tmp_path):
    settings = {"pretrain": tiny.causal("llama"), "precision": "fp32", "max_new_tokens": 6, "samples": 2}
    file = tmp_path / "samples.jsonl"
    result = coati.evaluate(
        coati.EvalConfig(**settings, tasks=[VOWELS, GAME], output=file, baseline=settings["pretrain"])
    )
    rows = read_rows(file)
    assert [row["task"] for row in rows] == ["vowels"] * 3 + ["game"]
    assert rows == coati.generate(
        coati.GenerateConfig(**settings, tasks=[replace(VOWELS, prompt_dataset=PROMPTS[:3]), GAME])
    )
    vowels = [reward for row in rows[:3] for reward in count_vowels(None, row["completions"])]
    assert result["task/vowels/reward"] == pytest.approx(sum(vowels) / 6)
    assert (result["task/vowels/samples"], result["task/game/reward"]) == (6, 0.5)
    assert result["tasks"]["game"]["verdict"] == "tie"
    with pytest.raises(coati.UserError, match="overwrite"):
        coati.evaluate(coati.EvalConfig(**settings, tasks=[GAME], output=file))
