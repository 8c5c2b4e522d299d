import pytest
import torch
from transformers import AutoTokenizer

import coati
from tests.support.models import plain_classifier, plain_lm, weight_gap
from tests.support.runs import ANSWERS, PAIRS

SETTINGS = {"precision": "fp32", "lr": 1e-3, "lr_scheduler": "linear", "weight_decay": 0.1, "max_grad_norm": 0.5}
WHOLE_SET_A_STEP = {"batch_size": 4, "accumulation_steps": 3, "max_epochs": 3, "micro_batch_tokens": 100}


def plain_training(model, loss_of):
    matrices, vectors = ([w for w in model.parameters() if (w.ndim > 1) == wide] for wide in (True, False))
    optimizer = torch.optim.AdamW(
        [{"params": matrices}, {"params": vectors, "weight_decay": 0}], 1e-3, eps=1e-6, weight_decay=0.1
    )
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / 3)
    for _ in range(3):
        optimizer.zero_grad()
        loss = loss_of(model)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        yield {"loss": loss.item(), "grad_norm": norm.item(), "lr": schedule.get_last_lr()[0]}
        optimizer.step()
        schedule.step()


def assert_same_metrics(result, steps):
    for got, wanted in zip(result.metrics, list(steps), strict=True):
        assert {key: got[key] for key in wanted} == pytest.approx(wanted, rel=1e-4)


def test_sft_equals_a_plain_loop_with_masked_labels(tiny, tmp_path):
    start = tiny.causal("llama")
    config = coati.SFTConfig(pretrain=start, dataset=ANSWERS, save_path=tmp_path, **SETTINGS, **WHOLE_SET_A_STEP)
    result, tokenizer = coati.train_sft(config), AutoTokenizer.from_pretrained(start)
    prompts = [f"User:\n{row['instruction']}\nAssistant:\n" for row in ANSWERS]
    texts = [f"{prompt}{row['output']}</s>" for prompt, row in zip(prompts, ANSWERS, strict=True)]
    inputs = tokenizer(texts, padding=True, return_tensors="pt")
    labels = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)
    for row, prompt in zip(labels, prompts, strict=True):
        row[: len(tokenizer(prompt)["input_ids"])] = -100
    model = plain_lm(start)
    assert_same_metrics(result, plain_training(model, lambda model: model(**inputs, labels=labels).loss))
    assert weight_gap(plain_lm(tmp_path), model, plain_lm(start)) < 1e-3


@pytest.mark.parametrize("loss_fn", ["log_sig", "log_exp"])
def test_reward_training_equals_a_plain_loop(tiny, tmp_path, loss_fn):
    start, rows = tiny.classifier("llama"), [{key: row[key] for key in ("chosen", "rejected")} for row in PAIRS]
    config = coati.RewardConfig(
        model_path=start, dataset=rows, loss_fn=loss_fn, save_path=tmp_path, **SETTINGS, **WHOLE_SET_A_STEP
    )
    result, tokenizer = coati.train_reward_model(config), AutoTokenizer.from_pretrained(start)
    good, bad = (tokenizer([f"{row[side]}</s>" for row in rows], padding=True, return_tensors="pt") for side in rows[0])
    model = plain_classifier(start)
    steps = plain_training(model, lambda model: -(model(**good).logits - model(**bad).logits).sigmoid().log().mean())
    assert_same_metrics(result, steps)
    assert weight_gap(plain_classifier(tmp_path), model, plain_classifier(start)) < 1e-3


@pytest.mark.parametrize("pad_token_id", [None, 2])
def test_a_tuned_model_stops_even_if_its_pad_is_eos_or_missing(tiny, tmp_path, pad_token_id):
    rows = [{"prompt": "My phone", "completion": " keeps freezing"}, {"prompt": "The radio", "completion": " fell"}]
    start = tiny.causal("gpt2", pad_token_id=pad_token_id)
    coati.train_sft(coati.SFTConfig(pretrain=start, dataset=rows, max_steps=40, lr=1e-2, save_path=tmp_path))
    for row in rows:
        assert coati.chat(coati.ChatConfig(pretrain=tmp_path, input=row["prompt"], temperature=0)) == row["completion"]


@pytest.mark.parametrize(
    ("settings", "steps"),
    [
        ({}, 3),
        ({"max_epochs": 2}, 6),
        ({"max_steps": 7}, 7),
        ({"max_epochs": 1, "max_steps": 7}, 3),
        ({"max_datasets_size": 4}, 1),
    ],
)
def test_the_flags_decide_the_number_of_steps(tmp_path, settings, steps):
    result = coati.train_sft(
        coati.SFTConfig(model="gpt2", dataset=ANSWERS, batch_size=4, save_path=tmp_path, **settings)
    )
    assert [line["step"] for line in result.metrics] == list(range(1, steps + 1))


@pytest.mark.parametrize(("test", "training", "held_out"), [(False, 209, 11), (True, 100, 10)])
def test_pairs_are_held_out_when_no_evaluation_set_is_given(tmp_path, messages, test, training, held_out):
    rows = [{"chosen": f"a{i}", "rejected": f"b{i}"} for i in range(220)]
    config = coati.RewardConfig(model="gpt2", dataset=rows, test=test, max_steps=1, save_path=tmp_path)
    assert "eval/accuracy" in coati.train_reward_model(config).metrics[-1]
    assert (
        f"--dataset: {training} rows kept" in messages.text and f"--eval_dataset: {held_out} rows kept" in messages.text
    )
