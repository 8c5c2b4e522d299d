"""Each step's loss and gradient equal those of TRL's own trainer, with the same weights on the same samples."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from datasets import Dataset
from transformers import AutoTokenizer

import coati
from coati.models import Actor
from coati.objectives.preferences import orpo_loss
from coati.rollout import NativeRollout
from coati.strategies import create_strategy
from coati.trainer import DistillTrainer
from tests.support.models import plain_lm
from tests.support.runs import PROMPTS
from tests.trainer.test_dpo import PAIRS
from tests.trainer.test_kto import ROWS

trl = pytest.importorskip("trl")

CAP = 10


@pytest.fixture
def start(tiny):
    return str(tiny.causal("llama", attention_dropout=0.0))


@pytest.fixture
def usual(tmp_path):
    return {"output_dir": str(tmp_path / "trl"), "use_cpu": True, "bf16": False}


def odd_tokens(prompts, completions, completion_ids, **others):
    """The same for all replies to the shortest prompt, so that one group is tied."""
    shortest = PROMPTS[0]["prompt"]
    return [sum(t % 2 for t in ids) * (own != shortest) / 2 for own, ids in zip(prompts, completion_ids, strict=True)]


def first_token(prompts, completions, completion_ids, **others):
    return [None if ids[0] % 4 == 0 else ids[0] / 10 for ids in completion_ids]


def corrected(ours, theirs):
    cap = {"vllm_importance_sampling_mode": theirs, "vllm_importance_sampling_clip_max": 1.5}
    return {"importance_correction": ours, "importance_cap": 1.5, "kl_coef": 0}, cap


KL = {"beta": 0.3, "use_bias_correction_kl": False}
GSPO = {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 3e-4, "epsilon_high": 4e-4}
TWO_REWARDS = {"reward_weights": [1.0, 0.5]}
OPTIONS = {
    "grpo": ({"kl_coef": 0.3}, KL),
    "dapo": ({"algorithm": "dapo", "dynamic_sampling": False}, {"epsilon_high": 0.28}),
    "dr_grpo": ({"algorithm": "dr_grpo"}, {"loss_type": "dr_grpo", "scale_rewards": "none"}),
    "gspo": ({"algorithm": "gspo", "lr": 5e-7}, GSPO),
    "gspo, wide": (
        {"algorithm": "gspo", "clip_range": 0.15, "clip_range_high": 0.2},
        GSPO | {"epsilon": 0.15, "epsilon_high": 0.2},
    ),
    "cispo": ({"algorithm": "cispo", "ratio_cap": 1.1}, {"loss_type": "cispo", "epsilon_high": 1.1}),
    "by batch, with entropy": (
        {"kl_coef": 0, "advantage_scale": "batch", "entropy_coef": 0.5},
        {"scale_rewards": "batch", "entropy_coef": 0.5},
    ),
    "each reward": (
        {"kl_coef": 0, "normalize_each_reward": True, **TWO_REWARDS},
        {"multi_objective_aggregation": "normalize_then_sum", **TWO_REWARDS},
    ),
    "cut off, by token": (
        {"kl_coef": 0.3, "mask_truncated_completions": True, "entropy_coef": 0.1},
        KL | {"mask_truncated_completions": True, "entropy_coef": 0.1},
    ),
    "cut off, by reply": (
        {"kl_coef": 0, "mask_truncated_completions": True, "loss_weighting": "reply"},
        {"mask_truncated_completions": True, "loss_type": "grpo"},
    ),
    "token_truncate": corrected("token_truncate", "token_truncate"),
    "token_mask": corrected("token_mask", "token_mask"),
    "reply_truncate": corrected("reply_truncate", "sequence_truncate"),
    "reply_mask": corrected("reply_mask", "sequence_mask"),
}


@pytest.mark.parametrize("name", OPTIONS)
def test_grpo_and_its_options(name, tiny, usual, steps, episodes, tmp_path, request, monkeypatch):
    from trl.rewards import get_soft_overlong_punishment

    start = str(tiny.causal("llama", stops=range(2, 400, 7), attention_dropout=0.0))
    ours, theirs = OPTIONS[name]
    if is_inexact := "importance_cap" in ours:
        request.getfixturevalue("inexact_sampler")
    rewards = [odd_tokens, first_token] if "reward_weights" in ours else [odd_tokens]
    sizes = {"experience_batch_size": 12, "train_batch_size": 12, "group_size": 4, "micro_batch_tokens": 40}
    sizes |= {"num_episodes": 1, "num_update_steps": 2, "max_new_tokens": CAP, "temperature": 0.8, "lr": 3e-4}
    data = {"pretrain": start, "prompt_dataset": PROMPTS[:3], "reward_fn": rewards, "precision": "fp32"}
    [line] = coati.train_grpo(coati.GRPOConfig(**data, **sizes | ours, save_path=tmp_path / "run")).metrics
    [samples] = episodes
    assert 0 < line["eos_rate"] < 1 and line["clip_fraction"] > 0, "too easy a case"

    def same_samples(prompts, trainer):
        logprobs = [(own.log_probs - own.sampler_gaps).tolist() for own in samples]
        ids = {"prompt_ids": [own.source.tokens for own in samples]}
        return ids | {"completion_ids": [own.completion_ids for own in samples], "logprobs": logprobs}

    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    sizes = {"per_device_train_batch_size": 12, "num_generations": 4, "num_iterations": 2}
    arguments = trl.GRPOConfig(**usual, **sizes, **theirs, max_completion_length=CAP, temperature=0.8)
    rewards += [get_soft_overlong_punishment(CAP, CAP // 5)] * (name == "dapo")
    peer = trl.GRPOTrainer(start, rewards, arguments, Dataset.from_list(PROMPTS), rollout_func=same_samples)
    peer.model.train()
    inputs = peer._generate_and_score_completions([{"prompt": own.prompt} for own in samples])
    peer.use_vllm, peer.current_gradient_accumulation_steps = is_inexact, 1
    assert len(steps) == 2
    for step in steps:
        step.assert_is(peer.model, lambda model: peer._compute_loss(model, inputs))


def test_kto(start, usual, steps, tmp_path):
    """With two rows, both pair each prompt with the other's answer."""
    rows, settings = ROWS[::2], {"beta": 0.3, "desirable_weight": 1.5, "undesirable_weight": 0.1}
    run = {"pretrain": start, "precision": "fp32", "lr": 1e-3, "max_steps": 3, "save_path": tmp_path / "run"}
    assert coati.train_kto(coati.KTOConfig(dataset=rows, **run, **settings)).metrics[-1]["reference_point"] > 0
    arguments = trl.KTOConfig(**usual, **settings, per_device_train_batch_size=2)
    peer = trl.KTOTrainer(start, args=arguments, train_dataset=Dataset.from_list(rows))
    batch = peer.data_collator(list(peer.train_dataset))
    for step in steps:
        step.assert_is(peer.model, lambda model: peer.compute_loss(model, batch))


@pytest.mark.parametrize("loss_fn", ["sigmoid", "ipo"])
def test_dpo(start, usual, steps, tmp_path, loss_fn):
    run = {"pretrain": start, "precision": "fp32", "lr": 1e-4, "max_steps": 2, "save_path": tmp_path / "run"}
    coati.train_dpo(coati.DPOConfig(dataset=PAIRS, **run, loss_fn=loss_fn, beta=0.3))
    arguments = trl.DPOConfig(**usual, loss_type=[loss_fn], beta=0.3)
    peer = trl.DPOTrainer(start, args=arguments, train_dataset=Dataset.from_list(PAIRS))
    batch = peer.data_collator(list(peer.train_dataset))
    for step in steps:
        step.assert_is(peer.model, lambda model: peer.compute_loss(model, batch))


def test_simpo(start, usual, steps, tmp_path, monkeypatch):
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    from trl.experimental.cpo import CPOConfig, CPOTrainer

    settings = {"beta": 1.5, "simpo_gamma": 0.7, "label_smoothing": 0.1}
    run = {"pretrain": start, "precision": "fp32", "lr": 1e-4, "max_steps": 2, "save_path": tmp_path / "run"}
    coati.train_dpo(coati.DPOConfig(dataset=PAIRS, **run, loss_fn="simpo", **settings))
    arguments = CPOConfig(**usual, **settings, loss_type="simpo", cpo_alpha=0.0, remove_unused_columns=False)
    data = {"train_dataset": Dataset.from_list(PAIRS), "processing_class": AutoTokenizer.from_pretrained(start)}
    peer = CPOTrainer(plain_lm(start), arguments, **data)
    batch = peer.data_collator(list(peer.train_dataset))
    for step in steps:
        step.assert_is(peer.model, lambda model: peer.compute_loss(model, batch))


def test_orpos_odds_ratio(monkeypatch):
    """TRL's SFT term also trains on the prompt, so here it is the paper's."""
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    from trl.experimental.orpo import ORPOTrainer

    sides = torch.tensor([[-0.01, -2.0, -30.0], [-3.0, -0.5, -1e-4]], dtype=torch.float64, requires_grad=True)
    peer = SimpleNamespace(beta=0.3, accelerator=SimpleNamespace(device="cpu"))
    losses = orpo_loss(*sides, 0.3), -sides[0].float() - ORPOTrainer.odds_ratio_loss(peer, *sides)[0]
    got, wanted = ((loss, torch.autograd.grad(loss.sum(), sides)) for loss in losses)
    torch.testing.assert_close(got, wanted, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("kind", ["full", "sampled"])
def test_distillations_expected_gradient_is_that_of_the_reverse_kl(start, tiny, steps, tmp_path, monkeypatch, kind):
    """Every token of the vocabulary is a reply once, and weighs as much as it is likely."""
    from trl.trainer.distillation_trainer import _chunked_divergence_loss

    student, teacher = plain_lm(start), plain_lm(tiny.causal("gpt2")).requires_grad_(False)
    size, generate = student.config.vocab_size, NativeRollout.generate

    def every_token(self, prompts, seeds, sampling):
        [reply] = generate(self, prompts[:1], seeds[:1], sampling)
        log_probs = (student(torch.tensor(prompts[:1])).logits[0, -1] / 0.8).log_softmax(0).tolist()
        return [replace(reply, tokens=[token], log_probs=[log_probs[token]]) for token in range(size)]

    class InExpectation(DistillTrainer):
        def token_weights(self, minibatch):
            return [trajectory.log_probs.exp().item() for trajectory in minibatch]

    monkeypatch.setattr(NativeRollout, "generate", every_token)
    sizes = {"experience_batch_size": size, "train_batch_size": size, "max_new_tokens": 1, "num_episodes": 1}
    config = coati.DistillConfig(**sizes, distill_loss=kind, temperature=0.8, precision="fp32", save_path=tmp_path)
    InExpectation(create_strategy(), Actor(start), Actor(tiny.causal("gpt2")), config=config).fit(PROMPTS[:1])
    tokens = AutoTokenizer.from_pretrained(start)(PROMPTS[0]["prompt"], return_tensors="pt").input_ids

    def exact(model):
        hidden = [own.base_model(tokens).last_hidden_state[:, -1:] for own in (model, teacher)]
        heads = model.lm_head.weight, teacher.lm_head.weight
        return _chunked_divergence_loss(*hidden, *heads, torch.ones(1, 1), beta=1.0, temperature=0.8)[0]

    steps[0].assert_is(student, exact)
