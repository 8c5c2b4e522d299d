"""DPO and KTO train every turn of a side, also where the template writes earlier turns in another way."""

import copy

import pytest
import torch
from torch.nn.functional import logsigmoid
from transformers import AutoTokenizer

import coati
from coati.batch import Row
from tests.support.models import plain_lm, plain_log_probs

# Only the last answer gets an empty thought, as under Qwen3's template.
TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}:{% if m.role == 'assistant' and loop.last %}<think></think>{% endif %}"
    "{{ m.content }}</s>{% endfor %}{% if add_generation_prompt %}<s>assistant:{% endif %}"
)
PROMPTS = [["Hello", "Go away", "My phone"], ["Our radio"]]
GOOD, BAD = ["Any ideas", "It is hot", "Let it cool"], ["No", "Help", "Go away", "Why", "Stop"]


def messages_of(texts, start=0):
    return [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts, start)]


@pytest.fixture
def start(tiny, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(tiny.causal("qwen2"))
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(tmp_path / "start")
    plain_lm(tiny.causal("qwen2")).save_pretrained(tmp_path / "start")
    return tmp_path / "start"


def log_probs(model, tokenizer, prompt, side):
    """Of each answer of the side, as the last one of the dialogue so far."""
    found = []
    for end in range(1, len(side) + 1, 2):
        whole = messages_of(prompt + side[:end])
        context = tokenizer.apply_chat_template(whole[:-1], add_generation_prompt=True)["input_ids"]
        tokens = tokenizer.apply_chat_template(whole)["input_ids"]
        found.append(plain_log_probs(model, Row(tokens, range(len(context), len(tokens)))))
    return torch.cat(found)


def settings(start, **more):
    usual = {"precision": "fp32", "lr": 1e-3, "max_steps": 2, "micro_batch_tokens": 64}
    return {"pretrain": start, "save_path": start.parent / "run", **usual, **more}


@pytest.mark.parametrize("loss_fn", ["sigmoid", "ipo"])
def test_dpo_equals_its_formula_over_all_turns(start, steps, loss_fn):
    sides = [(GOOD, BAD), (GOOD[:1], BAD[:3])]
    rows = [
        {"prompt": messages_of(prompt), "chosen": messages_of(good, 1), "rejected": messages_of(bad, 1)}
        for prompt, (good, bad) in zip(PROMPTS, sides, strict=True)
    ]
    coati.train_dpo(coati.DPOConfig(**settings(start, dataset=rows, loss_fn=loss_fn)))
    policy, tokenizer = plain_lm(start), AutoTokenizer.from_pretrained(start)
    reference = copy.deepcopy(policy).requires_grad_(False)

    def loss_of(model):
        def log_ratio(prompt, side):
            each = log_probs(model, tokenizer, prompt, side) - log_probs(reference, tokenizer, prompt, side)
            return each.mean() if loss_fn == "ipo" else each.sum()

        pairs = zip(PROMPTS, sides, strict=True)
        h = torch.stack([log_ratio(prompt, good) - log_ratio(prompt, bad) for prompt, (good, bad) in pairs])
        return ((h - 5) ** 2 if loss_fn == "ipo" else -logsigmoid(0.1 * h)).mean()

    assert len(steps) == 2
    for step in steps:
        step.assert_is(policy, loss_of)


def test_kto_equals_its_formula_over_all_turns(start, steps):
    rows = [
        {"prompt": messages_of(prompt), "completion": messages_of(side, 1), "label": side is GOOD}
        for prompt, side in zip(PROMPTS, (GOOD, BAD), strict=True)
    ]
    result = coati.train_kto(coati.KTOConfig(**settings(start, dataset=rows, undesirable_weight=0.01)))
    policy, tokenizer = plain_lm(start), AutoTokenizer.from_pretrained(start)
    reference = copy.deepcopy(policy).requires_grad_(False)

    def loss_of(model):
        def log_ratio(prompt, side):
            return (log_probs(model, tokenizer, prompt, side) - log_probs(reference, tokenizer, prompt, side)).sum()

        point = ((log_ratio(PROMPTS[0], BAD) + log_ratio(PROMPTS[1], GOOD)) / 2).clamp(min=0).item()
        up, down = (0.1 * (log_ratio(prompt, side) - point) for prompt, side in zip(PROMPTS, (GOOD, BAD), strict=True))
        return ((-up).sigmoid() + 0.01 * down.sigmoid()) / 2

    assert result.metrics[1]["reference_point"] > 0, "too easy a case"
    for step in steps:
        step.assert_is(policy, loss_of)
