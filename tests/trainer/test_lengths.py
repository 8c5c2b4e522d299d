"""By default nothing that fits a model is cut, and what does not fit is left out and counted."""

import math
from dataclasses import replace
from types import SimpleNamespace

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from transformers import AutoTokenizer

import coati
from coati.batch import Row
from coati.config.data import PreviewConfig
from coati.config.lengths import Limit
from coati.embedded.tokenizer import built_in_tokenizer
from coati.models import Actor
from coati.models.lengths import sample_lengths
from coati.strategies import create_strategy
from coati.tools.preview import preview
from coati.trainer import SFTTrainer
from tests.support.models import plain_classifier, plain_lm, plain_log_probs
from tests.support.runs import count_vowels, read_rows

CONTEXT = 1500
RL = {"precision": "fp32", "num_episodes": 1, "experience_batch_size": 4, "train_batch_size": 4, "top_k": 2}


def words(count):
    """So many tokens."""
    return " phone" * count


@pytest.fixture
def roomy(tiny):
    return tiny.causal("llama", max_position_embeddings=CONTEXT)


@pytest.fixture(scope="module")
def foreign(tiny, tmp_path_factory):
    """A model whose tokenizer is not that of the built-in task."""
    folder, tokenizer = tmp_path_factory.mktemp("foreign"), built_in_tokenizer()
    tokenizer.add_tokens(["heron"])
    tokenizer.save_pretrained(folder)
    plain_lm(tiny.causal("llama", vocab_size=len(tokenizer))).save_pretrained(folder)
    return folder


def test_sft_trains_a_row_that_fills_the_context_and_leaves_out_a_longer_one(roomy, tmp_path, messages):
    fits, longer = ({"prompt": "My", "completion": words(CONTEXT - 3 + more)} for more in (0, 1))
    config = coati.SFTConfig(pretrain=roomy, dataset=[fits, longer], precision="fp32", save_path=tmp_path)
    tokens = AutoTokenizer.from_pretrained(roomy)(f"My{fits['completion']}</s>").input_ids
    wanted = -plain_log_probs(plain_lm(roomy), Row(tokens, range(2, CONTEXT))).mean().item()
    assert len(tokens) == CONTEXT and coati.train_sft(config).metrics[0]["loss"] == pytest.approx(wanted, rel=1e-5)
    assert f"1 rows kept; 1 dropped (longer than the {CONTEXT} tokens that fit" in messages.text


@pytest.mark.parametrize("kind", ["Reward", "DPO", "KTO"])
def test_pairs_are_kept_whole_or_left_out(roomy, tmp_path, messages, kind):
    pairs = [{"prompt": "My", "chosen": words(n), "rejected": " Go" + words(n)} for n in (1200, 1600)]
    train = {"Reward": coati.train_reward_model, "DPO": coati.train_dpo, "KTO": coati.train_kto}[kind]
    seen = []

    class Reader(coati.Callback):
        def on_step(self, step, metrics):
            seen.extend(len(row.tokens) for rows in self.trainer.examples_at([0]) for row in rows)

    train(getattr(coati, f"{kind}Config")(pretrain=roomy, dataset=pairs, save_path=tmp_path), [Reader()])
    assert seen[0] == 1203 and "dropped (longer than" in messages.text and "shortened" not in messages.text


@pytest.mark.parametrize(("task", "key"), [("sft", "tokens"), ("reward", "chosen_tokens"), ("prompts", "tokens")])
def test_the_preview_has_the_limits_of_training(roomy, task, key):
    rows = [{"prompt": words(n), "chosen": " Go", "rejected": " Do"} for n in (1200, 1600)]
    config = PreviewConfig(file=rows, pretrain=roomy, task=task)
    assert [line[key] > 1200 for line in preview(config)] == [True]
    assert [line[key] > 1000 for line in preview(replace(config, max_len=1400))][:1] == [True]
    assert all(line[key] <= 1400 for line in preview(replace(config, max_len=1400)))


def test_a_reply_uses_what_its_own_prompt_leaves_of_the_context(tiny, messages):
    model = tiny.causal("gpt2", max_position_embeddings=700)  # it has no position past its context
    rows = [{"prompt": words(n)} for n in (520, 698, 699)]
    config = coati.GenerateConfig(pretrain=model, prompt_dataset=rows, samples=1, temperature=0, precision="fp32")
    written, tokenizer = coati.generate(config), AutoTokenizer.from_pretrained(model)
    assert [row["prompt"] for row in written] == [words(520), words(698)] and "1 dropped (longer" in messages.text
    for row in written:
        prompt = tokenizer(row["prompt"], return_tensors="pt").input_ids
        plain = plain_lm(model).generate(prompt, do_sample=False, repetition_penalty=1.0, max_length=700)
        assert plain.shape[1] == 700 and row["ended"] == [False]
        assert row["completions"] == [tokenizer.decode(plain[0, prompt.shape[1] :], skip_special_tokens=True)]
    assert "100% of the replies were cut off" in messages.text


def test_eval_gives_both_models_the_shorter_context_and_says_what_was_cut_off(tiny, messages):
    models = {"pretrain": tiny.causal("gpt2"), "baseline": tiny.causal("gpt2", max_position_embeddings=40)}
    result = coati.evaluate(coati.EvalConfig(**models, prompt_dataset=[{"prompt": words(9)}], samples=1, top_k=1))
    assert result["response_length"] == result["baseline"]["response_length"] == 30
    assert messages.text.count("100% of the replies were cut off") == 2


def test_the_length_penalty_reaches_1_at_the_limit_that_a_reply_really_has(tiny, tmp_path, episodes, messages):
    rows = [{"prompt": words(n)} for n in (9, 99)]
    settings = {"reward_fn": count_vowels, "group_size": 2, "soft_length_penalty": 0.5, "save_path": tmp_path}
    coati.train_grpo(coati.GRPOConfig(pretrain=tiny.causal("gpt2"), prompt_dataset=rows, **RL, **settings))
    assert sorted(own.length for own in episodes[0]) == [30, 30, 120, 120]
    assert [own.reward - own.score for own in episodes[0]] == pytest.approx([1] * 4)
    assert "100% of the replies were cut off" in messages.text
    assert all(sample["ended"] is False for sample in read_rows(tmp_path / "samples.jsonl"))


def test_the_constant_loss_does_not_shrink_with_the_room_that_replies_have(roomy, tmp_path):
    def norm(**settings):
        settings |= {"reward_fn": count_vowels, "group_size": 4, "algorithm": "dr_grpo", "stop": "e", "top_k": 0}
        config = coati.GRPOConfig(pretrain=roomy, prompt_dataset=["My"], save_path=tmp_path, **RL | settings)
        return coati.train_grpo(replace(config, overwrite=True)).metrics[0]["grad_norm"]

    assert norm() == pytest.approx(norm(max_new_tokens=128)) == pytest.approx(2 * norm(max_new_tokens=256))
    assert norm(loss_divisor=64) == pytest.approx(2 * norm()) and norm() > 0


def test_a_teacher_or_a_reward_model_with_a_shorter_context_bounds_the_replies(tiny, tmp_path, episodes):
    usual = {"pretrain": tiny.causal("gpt2"), "prompt_dataset": [{"prompt": words(9)}], "overwrite": True, **RL}
    teacher, judge = (make("gpt2", max_position_embeddings=40) for make in (tiny.causal, tiny.classifier))
    coati.train_distill(coati.DistillConfig(teacher=teacher, save_path=tmp_path, **usual))
    coati.train_ppo(coati.PPOConfig(rm_path=judge, save_path=tmp_path, **usual))
    assert [[own.length for own in episode] for episode in episodes] == [[30] * 4] * 2


def test_a_reward_model_scores_whole_texts_only(tiny, messages):
    judge = tiny.classifier("llama", max_position_embeddings=CONTEXT)
    rows = [{"prompt": "My", "completion": words(n)} for n in (1200, 1600)]
    tokens = AutoTokenizer.from_pretrained(judge)(f"My{words(1200)}</s>", return_tensors="pt")
    wanted = pytest.approx(plain_classifier(judge)(**tokens).logits.item(), abs=1e-4)
    assert coati.score(coati.ScoreConfig(rm_path=judge, dataset=rows, precision="fp32")) == [{"score": wanted}, {}]
    assert "1 dropped (longer than" in messages.text


def test_a_sample_that_the_reward_model_cannot_read_is_left_out_whatever_other_rewards_say(tiny, messages):
    rewards = {"rm_path": tiny.classifier("gpt2", max_position_embeddings=40), "reward_fn": count_vowels}
    rows = [{"prompt": words(n)} for n in (9, 60)]
    config = coati.GenerateConfig(pretrain=tiny.causal("gpt2"), prompt_dataset=rows, max_new_tokens=4, **rewards)
    assert [row["prompt"] for row in coati.generate(config)] == [words(9)]
    assert "get no score and are left out" in messages.text and "Left out 4 replies" in messages.text
    assert len(coati.generate(replace(config, rm_max_len=40))) == 2


def source(context):
    return SimpleNamespace(context=context, label="the model", tokenizer=None)


def lengths_of(settings, **contexts):
    config = coati.GRPOConfig(prompt_dataset="rows.jsonl", **settings)
    return sample_lengths(config, {role: source(context) for role, context in contexts.items()})


@pytest.mark.parametrize(
    ("settings", "context", "wanted"),
    [
        ({}, 32_000, (Limit(31_999, False), 4096, 32_000)),
        ({}, 1024, (Limit(1023, False), 1023, 1024)),
        ({}, None, (Limit(32_767, False), 4096, 32_768)),
        ({"max_new_tokens": 9000}, 32_000, (Limit(31_999, False), 9000, 32_000)),
        ({"max_input_len": 1000}, 1024, (Limit(1000, True), 1023, 1024)),
        ({"max_seq_len": 8000}, 32_000, (Limit(7999, False), 7999, 8000)),
        ({"max_seq_len": 128, "max_input_len": 96}, 1024, (Limit(96, True), 32, 128)),
        ({"max_seq_len": 128, "max_new_tokens": 32}, 1024, (Limit(96, True), 32, 128)),
        ({"data_version": 2}, 32_000, (Limit(512, True), 128, 640)),
    ],
)
def test_the_limits_are_the_documented_ones(settings, context, wanted):
    lengths = lengths_of(settings, actor=context)
    assert (lengths.prompt, lengths.reply, lengths.total) == wanted


_SIZES = st.none() | st.sampled_from([2, 100, 511, 512, 1023, 1024, 4096, 40_000])


@given(_SIZES, _SIZES, _SIZES, _SIZES, _SIZES, _SIZES)
def test_limits_fit_every_model_and_stay_the_same_when_written_back(prompt, reply, total, actor, teacher, reward):
    settings = {"max_input_len": prompt, "max_new_tokens": reply, "max_seq_len": total}
    try:
        lengths = lengths_of(settings, actor=actor, teacher=teacher, reward=reward)
    except coati.UserError:
        assume(False)
    assert 0 < lengths.prompt.tokens < lengths.total <= min(actor or math.inf, teacher or math.inf, total or math.inf)
    assert lengths.reply == (reply or lengths.reply) > 0 and lengths.prompt.tokens == (prompt or lengths.prompt.tokens)
    settings |= {"max_new_tokens": lengths.reply, "max_input_len": lengths.prompt.tokens * lengths.prompt.cuts or None}
    assert lengths_of(settings, actor=actor, teacher=teacher, reward=reward) == lengths


def test_the_built_in_task_keeps_its_own_limits():
    config = coati.PPOConfig(prompt_dataset="builtin:helpdesk")
    lengths = sample_lengths(config, {"actor": source(32_000)})
    assert (lengths.prompt, lengths.reply) == (Limit(512, True), 128)


@pytest.mark.parametrize("kind", ["SFT", "Reward", "DPO", "KTO", "PPO", "GRPO", "Distill"])
def test_a_model_from_elsewhere_gets_the_built_in_rows_only_on_request(foreign, tmp_path, kind):
    train = getattr(coati, "train_reward_model" if kind == "Reward" else f"train_{kind.lower()}")
    name, settings = "dataset", {"max_steps": 1, "max_datasets_size": 4}
    if kind in ("PPO", "GRPO", "Distill"):
        name, settings = "prompt_dataset", {"num_episodes": 1, "max_new_tokens": 2, "reward_fn": count_vowels}
    settings |= {"teacher": foreign} if kind == "Distill" else {}
    config = getattr(coati, f"{kind}Config")(pretrain=foreign, save_path=tmp_path, eval_start=False, **settings)
    with pytest.raises(coati.UserError, match=f"no rows to train on.*{name} builtin:helpdesk"):
        train(config)
    assert len(train(replace(config, **{name: "builtin:helpdesk"})).metrics) == 1


def test_only_fit_starts_a_run(tiny, tmp_path):
    trainer = SFTTrainer(create_strategy(), Actor(tiny.causal("gpt2")), coati.SFTConfig(save_path=tmp_path / "run"))
    for name in (name for name in dir(SFTTrainer) if not name.startswith("_") and name != "fit"):
        with pytest.raises((AttributeError, TypeError)):
            getattr(trainer, name)().__enter__()
    assert not (tmp_path / "run").exists()
