import copy
import math
from dataclasses import replace

import pytest
import torch
from torch.nn.functional import logsigmoid
from transformers import AutoTokenizer

import coati
from coati.models import ActorNetwork
from tests.support.models import plain_lm, weight_gap

PAIRS = [
    {"prompt": "My phone will not start.", "chosen": " Charge the phone.", "rejected": " Now go away."},
    {"prompt": "Hello", "chosen": " Have a lovely day.", "rejected": " Do not"},
    {"prompt": "Our new radio fell into water. Any ideas?", "chosen": " Turn", "rejected": " Just buy another radio."},
]


@pytest.fixture
def dpo(tiny, tmp_path):
    def train(**settings):
        usual = {"dataset": PAIRS, "precision": "fp32", "lr": 1e-3, "lr_scheduler": "constant", "max_steps": 3}
        return coati.train_dpo(coati.DPOConfig(pretrain=tiny.causal("llama"), save_path=tmp_path, **usual | settings))

    return train


def answer_log_probs(model, tokenizer, prompt, answer):
    start, tokens = len(tokenizer(prompt).input_ids), tokenizer(f"{prompt}{answer}</s>", return_tensors="pt").input_ids
    return model(tokens).logits[0, start - 1 : -1].log_softmax(-1).gather(1, tokens[0, start:, None])


@pytest.mark.parametrize(("loss_fn", "smoothing"), [("sigmoid", 0.0), ("sigmoid", 0.2), ("ipo", 0.0)])
def test_dpo_equals_the_papers_formulas_in_a_plain_loop(dpo, tiny, loss_fn, smoothing):
    result = dpo(loss_fn=loss_fn, label_smoothing=smoothing, beta=0.3, micro_batch_tokens=40)
    policy, tokenizer = plain_lm(tiny.causal("llama")), AutoTokenizer.from_pretrained(tiny.causal("llama"))
    reference, optimizer = copy.deepcopy(policy).requires_grad_(False), torch.optim.Adam(policy.parameters(), eps=1e-6)

    def log_ratio(pair, side):
        new, old = (answer_log_probs(model, tokenizer, pair["prompt"], pair[side]) for model in (policy, reference))
        return (new - old).mean() if loss_fn == "ipo" else (new - old).sum()

    for line in result.metrics:
        h = torch.stack([log_ratio(pair, "chosen") - log_ratio(pair, "rejected") for pair in PAIRS])
        sigmoid = -(1 - smoothing) * logsigmoid(0.3 * h) - smoothing * logsigmoid(-0.3 * h)
        loss = ((h - 1 / (2 * 0.3)) ** 2 if loss_fn == "ipo" else sigmoid).mean()
        optimizer.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(policy.parameters(), 1.0)
        optimizer.step()
        wanted = {"loss": loss.item(), "grad_norm": norm.item(), "margin": 0.3 * h.mean().item()}
        assert {key: line[key] for key in wanted} == pytest.approx(wanted, rel=1e-3, abs=1e-5)
    assert weight_gap(plain_lm(result.path), policy, reference) < 1e-3


@pytest.mark.parametrize("loss_fn", ["simpo", "orpo"])
def test_losses_without_a_reference_equal_the_papers_formulas(dpo, tiny, passes, loss_fn):
    result = dpo(loss_fn=loss_fn, beta=0.7, micro_batch_tokens=40)
    assert all(trains for _, trains in passes)
    policy, tokenizer = plain_lm(tiny.causal("llama")), AutoTokenizer.from_pretrained(tiny.causal("llama"))
    start, optimizer = copy.deepcopy(policy), torch.optim.Adam(policy.parameters(), eps=1e-6)
    for line in result.metrics:
        good, bad = (
            torch.stack([answer_log_probs(policy, tokenizer, pair["prompt"], pair[side]).mean() for pair in PAIRS])
            for side in ("chosen", "rejected")
        )
        orpo = -good - 0.7 * logsigmoid(good.exp().logit() - bad.exp().logit())
        loss = (orpo if loss_fn == "orpo" else -logsigmoid(0.7 * good - 0.7 * bad - 0.5)).mean()
        optimizer.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(policy.parameters(), 1.0)
        optimizer.step()
        assert (line["loss"], line["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-3)
    assert weight_gap(plain_lm(result.path), policy, start) < 1e-3


def test_simpo_has_its_own_beta_unless_one_is_given():
    assert (
        coati.DPOConfig().with_defaults().beta,
        replace(coati.DPOConfig(), loss_fn="simpo").with_defaults().beta,
    ) == (0.1, 2)
    assert coati.DPOConfig(loss_fn="simpo", beta=0.1).beta == 0.1


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_dpo_starts_at_ln_2_and_learns_the_pairs(dpo, lora_rank):
    first, *_, last = dpo(lora_rank=lora_rank, eval_dataset=PAIRS, label_smoothing=0.1).metrics
    assert first["loss"] == pytest.approx(math.log(2), abs=1e-5)
    assert last["eval/accuracy"] == pytest.approx(1) and last["eval/loss"] < first["loss"]


@pytest.fixture
def passes(monkeypatch):
    """For each row that goes through a model: which model, and whether it trains."""
    seen, forward = [], ActorNetwork.forward

    def spy(self, batch):
        seen.extend([(id(self), torch.is_grad_enabled())] * len(batch.rows))
        return forward(self, batch)

    monkeypatch.setattr(ActorNetwork, "forward", spy)
    return seen


def test_the_reference_reads_each_pair_once_and_no_copy_is_kept(dpo, passes):
    dpo()
    assert [trains for _, trains in passes] == [False] * 6 + [True] * 18 and len(dict(passes)) == 1


def test_a_resumed_run_scores_only_new_pairs_and_with_the_starting_policy(dpo, passes):
    settings = {"batch_size": 1, "save_every": 1, "resume": True}
    wanted = dpo(batch_size=1, max_steps=4, eval_dataset=PAIRS[:1]).metrics
    dpo(batch_size=1, max_steps=2, save_every=1, overwrite=True)
    passes.clear()
    dpo(**settings, max_steps=2)
    assert not passes, "it has finished already"
    got = dpo(**settings, max_steps=4, eval_dataset=PAIRS[:1]).metrics
    # The third pair, the held-out one, and evaluating at the start and at the end.
    assert [trains for _, trains in passes].count(False) == 2 + 2 + 2 + 2
    for key, line in [*(("loss", line) for line in range(4)), ("eval/loss", 3)]:
        assert got[line][key] == pytest.approx(wanted[line][key], abs=1e-5)


def test_ipo_refuses_label_smoothing(dpo):
    with pytest.raises(coati.UserError, match="label_smoothing applies only to"):
        dpo(loss_fn="ipo", label_smoothing=0.1)
