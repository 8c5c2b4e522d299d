import json

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoTokenizer

import coati
from coati.cli import main
from coati.models import Actor
from coati.models.entropy import TeacherDistribution, TiledWithEntropy
from coati.models.heads import LogitTransform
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


def distributions(model, samples, temperature=1.0):
    """[tokens, vocabulary], for all the tokens that the student wrote. Unknown ids are read as the model's last."""
    rows, last = [own.rows[0] for own in samples], model.config.vocab_size - 1
    logits = [model(torch.tensor([row.tokens]).clamp(max=last)).logits[0, row.trained[0] - 1 : -1] for row in rows]
    return (torch.cat(logits) / temperature).log_softmax(1)


@pytest.mark.parametrize(("student_rows", "teacher_rows"), [(900, 600), (600, 900)])
def test_embeddings_may_be_padded_differently(distill, tiny, steps, episodes, student_rows, teacher_rows):
    folders = [tiny.causal("llama", vocab_size=rows) for rows in (student_rows, teacher_rows)]
    [line] = distill(pretrain=folders[0], teacher=folders[1], num_episodes=1).metrics
    assert (max(token for own in episodes[0] for token in own.completion_ids) >= 600) == (student_rows == 900)

    def loss(student):
        ours, theirs = (distributions(model, episodes[0]) for model in (student, plain_lm(folders[1])))
        theirs = torch.nn.functional.pad(theirs.detach(), (0, student_rows - teacher_rows), value=-20)
        drawn = torch.tensor([token for own in episodes[0] for token in own.completion_ids])[:, None]
        assert line["teacher_kl"] == pytest.approx((ours - theirs).gather(1, drawn).sum().item() / 6, rel=1e-4)
        return (ours.exp() * (ours - theirs)).sum(1).mean()

    steps[0].assert_is(plain_lm(folders[0]), loss)
    sampled = distill("sampled", pretrain=folders[0], teacher=folders[1], num_episodes=1, distill_loss="sampled")
    assert sampled.metrics[0]["teacher_kl"] == pytest.approx(line["teacher_kl"], rel=1e-4)


def test_the_full_kl_never_holds_the_logits_of_all_tokens():
    tokens, vocabulary, largest = 64, 250_000, []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            result = function(*arguments, **options or {})
            largest.append(result.numel() if torch.is_tensor(result) else 0)
            return result

    hidden, weight = torch.randn(tokens, 2, requires_grad=True), torch.randn(vocabulary, 2, requires_grad=True)
    teacher = TeacherDistribution(torch.randn(tokens, 3), torch.randn(vocabulary, 3), None, LogitTransform())
    with Watch():
        targets = torch.zeros(tokens, dtype=torch.long)
        TiledWithEntropy.apply(hidden, weight, None, targets, LogitTransform(), teacher)[:, 2].sum().backward()
    assert max(largest) <= tokens * vocabulary / 10 and weight.grad.any()


@pytest.mark.parametrize("reward", [{}, {"reward_fn": count_vowels, "group_size": 3}, {"reward_fn": count_vowels}])
@pytest.mark.parametrize("kind", [None, "sampled"])
def test_distillation_equals_its_formula(distill, models, steps, episodes, reward, kind, monkeypatch):
    monkeypatch.setattr("coati.models.entropy.tile_width", lambda *_: 70)
    result = distill(temperature=0.8, teacher_coef=0.5, micro_batch_tokens=20, distill_loss=kind, **reward)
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
            if kind == "sampled":
                return -((new - new.detach()).exp() * (0.5 * (taught - new.detach()) + earned)).mean()
            ours, theirs = (distributions(model, samples, 0.8) for model in (student, teacher))
            return (0.5 * (ours.exp() * (ours - theirs)).sum(1) - (new - new.detach()).exp() * earned).mean()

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
