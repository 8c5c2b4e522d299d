import json

import pytest
import torch
from transformers import AutoTokenizer

import coati
from coati.cli import main
from coati.models import Actor
from coati.strategies import create_strategy
from coati.trainer import DistillTrainer
from tests.support.models import plain_lm, plain_log_probs
from tests.support.runs import PROMPTS, count_vowels, flags, outcome

STOPS = range(2, 400, 7)
SMALL = {"precision": "fp32", "max_new_tokens": 6, "experience_batch_size": 6, "train_batch_size": 6, "lr": 1e-3}


@pytest.fixture
def models(tiny):
    return {"pretrain": tiny.causal("gpt2", stops=STOPS), "teacher": tiny.causal("llama")}


@pytest.fixture
def distill(models, tmp_path):
    def train(name="run", **settings):
        usual = {**SMALL, **models, "prompt_dataset": PROMPTS, "num_episodes": 2, "save_path": tmp_path / name}
        return coati.train_distill(coati.DistillConfig(**usual | settings))

    return train


@pytest.mark.parametrize("reward", [{}, {"reward_fn": count_vowels, "group_size": 3}, {"reward_fn": count_vowels}])
def test_distillation_equals_its_formula(distill, models, steps, episodes, reward):
    result = distill(temperature=0.8, teacher_coef=0.5, micro_batch_tokens=20, **reward)
    teacher = plain_lm(models["teacher"]).requires_grad_(False)
    for line, step, samples in zip(result.metrics, steps, episodes, strict=True):
        rewards = torch.tensor([own.reward for own in samples]).view(-1, reward.get("group_size", 6))
        earned = (rewards - rewards.mean(1, True)) / (rewards.std(1, keepdim=True) + 1e-4) * bool(reward)
        earned = earned.flatten().repeat_interleave(torch.tensor([own.length for own in samples]))

        def loss(student, samples=samples, line=line, earned=earned):
            new, taught = (
                torch.cat([plain_log_probs(m, own.rows[0], 0.8) for own in samples]) for m in (student, teacher)
            )
            assert line["teacher_kl"] == pytest.approx((new - taught).sum().item() / 6, rel=1e-4)
            return -((new - new.detach()).exp() * (0.5 * (taught - new.detach()) + earned)).mean()

        step.assert_is(plain_lm(models["pretrain"]), loss)
        assert "kl" not in line and (reward or line["reward"] == pytest.approx(-line["teacher_kl"]))


def test_a_resumed_run_is_exact_and_needs_the_same_teacher(distill, tiny):
    settings = {"save_every": 1, "resume": True, "num_update_steps": 2}
    wanted = outcome(distill("whole", **settings).path)
    distill(**settings, num_episodes=1)
    with pytest.raises(coati.UserError, match="teacher is"):
        distill(**settings, teacher=tiny.causal("opt"))
    assert outcome(distill(**settings).path) == wanted


def test_a_teacher_can_be_quantized(distill):
    exact, rounded = (
        distill(str(bits), num_episodes=1, teacher_quantize=bits).metrics[0]["teacher_kl"] for bits in (None, "8bit")
    )
    assert rounded != exact and rounded == pytest.approx(exact, rel=0.05)


def test_a_teacher_that_cannot_read_the_students_tokens_is_refused(distill, models, tiny):
    with pytest.raises(coati.UserError, match="needs a teacher"):
        distill(teacher=None)
    with pytest.raises(coati.UserError, match="has a context of 40"):
        distill(teacher=tiny.causal("llama", max_position_embeddings=40), max_seq_len=41)
    tokenizer = AutoTokenizer.from_pretrained(models["teacher"])
    tokenizer.add_tokens(["<new>"])
    teacher = plain_lm(tiny.causal("llama", vocab_size=len(tokenizer)))
    with pytest.raises(coati.UserError, match="another vocabulary"):
        DistillTrainer(create_strategy(), Actor(models["pretrain"]), Actor(teacher, tokenizer))


def test_the_plan_holds_the_teacher_and_no_reference(models, capsys):
    main(["plan", "distill", *flags(**models), "--json"])
    assert list(json.loads(capsys.readouterr().out)["models"]) == ["actor", "teacher"]
