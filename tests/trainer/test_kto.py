import copy

import pytest
import torch
from transformers import AutoTokenizer

import coati
from coati.batch import Row
from coati.trainer.kto import mismatched
from tests.support.models import plain_lm, plain_log_probs, weight_gap

ROWS = [
    {"prompt": "My phone will not start.", "completion": " Charge the phone.", "label": True},
    {"prompt": "Hello", "completion": " Charge the radio.", "label": "1"},
    {"prompt": "Our new radio fell into water. Any ideas?", "completion": " Now go away.", "label": False},
]


@pytest.fixture
def kto(tiny, tmp_path):
    def train(callbacks=(), **settings):
        usual = {"dataset": ROWS, "precision": "fp32", "lr": 1e-3, "lr_scheduler": "constant", "max_steps": 3}
        config = coati.KTOConfig(pretrain=tiny.causal("llama"), save_path=tmp_path, **usual | settings)
        return coati.train_kto(config, callbacks)

    return train


def test_kto_equals_the_papers_formula_in_a_plain_loop(kto, tiny):
    """With two rows, each prompt can only be paired with the other's answer."""
    rows, weights = ROWS[::2], {"desirable_weight": 1.5, "undesirable_weight": 0.1}
    result = kto(dataset=rows, eval_dataset=rows, beta=0.3, micro_batch_tokens=10, **weights)
    policy, tokenizer = plain_lm(tiny.causal("llama")), AutoTokenizer.from_pretrained(tiny.causal("llama"))
    reference, optimizer = copy.deepcopy(policy).requires_grad_(False), torch.optim.Adam(policy.parameters(), eps=1e-6)

    def log_ratio(asked, answered):
        answer = tokenizer(f"{answered['completion']}</s>", add_special_tokens=False).input_ids
        row = Row.reply(tokenizer(asked["prompt"]).input_ids, answer)
        return (plain_log_probs(policy, row, 1.0) - plain_log_probs(reference, row, 1.0)).sum()

    def loss_and_point():
        point = ((log_ratio(*rows) + log_ratio(*rows[::-1])) / 2).clamp(min=0).item()
        up, down = (0.3 * (log_ratio(row, row) - point) for row in rows)
        return (1.5 * (1 - up.sigmoid()) + 0.1 * (1 - (-down).sigmoid())) / 2, point

    for line in result.metrics:
        loss, point = loss_and_point()
        optimizer.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(policy.parameters(), 1.0)
        optimizer.step()
        wanted = {"loss": loss.item(), "grad_norm": norm.item(), "reference_point": point}
        assert {key: line[key] for key in wanted} == pytest.approx(wanted, rel=1e-3, abs=1e-5)
    assert point > 0, "too easy a case"
    assert line["eval/loss"] == pytest.approx(loss_and_point()[0].item(), rel=1e-3)
    assert weight_gap(plain_lm(result.path), policy, reference) < 1e-3


def test_a_label_is_about_the_last_answer_and_a_pair_gives_both_kinds(kto, tiny):
    turns = [("user", "Hello"), ("assistant", "Turn"), ("user", "Any ideas?"), ("assistant", "Go away")]
    talk = {"messages": [{"role": role, "content": text} for role, text in turns], "label": 0}
    unanswered = {"prompt": "Hello", "completion": "", "label": False}
    pair, seen = {"prompt": "Hello", "chosen": "Charge it", "rejected": "Do not"}, []

    class Reader(coati.Callback):
        def on_step(self, step, metrics):
            decode = AutoTokenizer.from_pretrained(tiny.causal("llama")).decode
            for [row], label in zip(self.trainer.examples, self.trainer.desirable, strict=True):
                seen.append((decode([row.tokens[i] for i in row.trained], skip_special_tokens=True).strip(), label))

    kto([Reader()], dataset=[unanswered, talk, pair], max_steps=1)
    assert seen == [("Go away", False), ("Charge it", True), ("Do not", False)]


def test_a_mismatched_row_has_one_prompt_and_the_others_answer():
    [row] = mismatched(Row.reply([1, 2, 3], [4]), [Row([5, 6, 7, 8, 9], [1, 3, 4])], max_len=6)
    assert (row.tokens, row.trained) == ([1, 2, 3, 6, 7, 8], [3, 5])
    # The second turn's row has lost the 7 with which the first prompt ends, so the other prompt loses its end too.
    rows = mismatched(Row.reply([1, 2, 7], [4]), [Row.reply([5, 7], [8]), Row.reply([5, 8, 6, 7], [9])], max_len=9)
    assert [(row.tokens, row.trained) for row in rows] == [([1, 2, 7, 8], [3]), ([1, 2, 8, 6, 7, 9], [5])]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([ROWS[0], ROWS[1] | {"label": 3}], "row 2: 'label' is 3, but must be true or false"),
        ([ROWS[0], ROWS[1] | {"label": None}], "row 2: 'label' is missing"),
        (ROWS[:1], "has one answer"),
    ],
)
def test_rows_that_kto_cannot_learn_from_are_refused(kto, rows, message):
    with pytest.raises(coati.UserError, match=message):
        kto(dataset=rows)


def test_a_resumed_run_is_exact_and_must_find_the_same_labels(kto, messages):
    settings = {"batch_size": 1, "save_every": 1, "eval_dataset": ROWS, "undesirable_weight": 0.5}
    wanted = kto(**settings, max_steps=4).metrics
    assert "desirable_weight 0.5 with" in messages.text
    kto(**settings, max_steps=2, overwrite=True)
    with pytest.raises(coati.UserError, match="the training rows"):
        kto(**settings, max_steps=4, resume=True, dataset=[*ROWS[:2], ROWS[2] | {"label": True}])
    got = kto(**settings, max_steps=4, resume=True).metrics
    assert [line["loss"] for line in got] == [line["loss"] for line in wanted]
    assert got[-1]["eval/loss"] == wanted[-1]["eval/loss"]
