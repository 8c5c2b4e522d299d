"""Ragged, packed and chunked forward passes against plain transformers on one row at a time."""

import pytest
import torch
from torch.testing import assert_close

from coati import UserError
from coati.batch import Row, TokenBatch
from coati.models import ActorNetwork, CriticNetwork, RewardNetwork, Tuning, heads, network
from coati.strategies.spec import OptimizerConfig
from tests.support.models import CAUSAL, CLASSIFIERS, CPU, plain_classifier, plain_lm, plain_log_probs, random_tokens
from tests.support.runs import engine_of

ADAM = OptimizerConfig(lr=1e-2, total_steps=9)
SIZES = [(2, 1), (60, 40), (5, 4), (4, 5), (1, 7)]
ROWS = [Row.reply(random_tokens(prompt, i), random_tokens(reply, i + 9)) for i, (prompt, reply) in enumerate(SIZES)]
CLOSE = {"atol": 1e-4, "rtol": 1e-4}


@pytest.mark.parametrize("family", CAUSAL)
def test_log_probs_and_gradients_of_a_row_ignore_its_neighbours_and_dropout(tiny, family, monkeypatch):
    monkeypatch.setattr(heads, "tile_width", lambda *_: 70)
    monkeypatch.setattr(heads, "KEPT_LOGITS", 2000)
    engine, plain = engine_of(ActorNetwork, tiny.causal(family), optimizer=ADAM), plain_lm(tiny.causal(family))
    assert engine.module.training
    got = engine(TokenBatch(ROWS, CPU, temperature=0.7))
    wanted = torch.cat([plain_log_probs(plain, row, 0.7) for row in ROWS])
    assert_close(got, wanted, **CLOSE)
    got.mean().backward()
    wanted.mean().backward()
    assert_close(*([weight.grad for weight in model.parameters()] for model in (engine.module, plain)), **CLOSE)


@pytest.mark.parametrize("family", CAUSAL)
def test_values_belong_to_the_state_before_each_token(tiny, family):
    engine, backbone = (
        engine_of(CriticNetwork, tiny.causal(family), optimizer=ADAM),
        plain_lm(tiny.causal(family)).base_model,
    )
    head = engine.module.value_head
    torch.nn.init.normal_(head.weight)
    for row, got in zip(ROWS, engine.infer(ROWS), strict=True):
        hidden = backbone(torch.tensor([row.tokens])).last_hidden_state[0, row.trained[0] - 1 : -1]
        assert_close(got, head(hidden)[:, 0], **CLOSE)


@pytest.mark.parametrize(("family", "changes"), [*((name, {}) for name in CLASSIFIERS), ("gpt2", {"pad_token_id": 2})])
def test_the_reward_is_read_where_transformers_reads_it(tiny, family, changes):
    folder = tiny.classifier(family, **changes)
    rows = [Row.scored([*row.tokens, 2]) for row in ROWS]
    wanted = [plain_classifier(folder)(torch.tensor([row.tokens])).logits[0] for row in rows]
    assert_close(engine_of(RewardNetwork, folder, optimizer=ADAM).infer(rows), wanted, **CLOSE)


def test_a_classifier_with_several_labels_gives_the_log_odds_of_one(tiny):
    folder, row = tiny.classifier("bert", num_labels=3), Row.scored(random_tokens(9))
    with pytest.raises(UserError, match=r"LABEL_2\. Name the one to reward with rm_label"):
        engine_of(RewardNetwork, folder)
    wanted = plain_classifier(folder)(torch.tensor([row.tokens])).logits.softmax(-1)[0, 1:2]
    assert_close(engine_of(RewardNetwork, folder, None, "label_1").infer([row])[0].sigmoid(), wanted)


@pytest.mark.parametrize("family", CAUSAL)
def test_the_log_names_each_family_that_takes_the_plain_route(tiny, family, messages):
    network.announce_plain_route.cache_clear()
    plain = family in ("bloom", "mamba")
    assert engine_of(ActorNetwork, tiny.causal(family)).module.pads == plain
    assert (f"{family} takes the plain route" in messages.text) == plain


def test_the_backbone_sees_no_padding_and_the_head_sees_only_replies(tiny):
    engine, seen = engine_of(ActorNetwork, tiny.causal("gpt2")), []
    for layer in (engine.module.model.transformer.h[0].mlp, engine.module.model.lm_head):
        layer.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].shape[:-1].numel()))
    engine.infer(ROWS)
    assert seen == [sum(map(sum, SIZES)), sum(reply for _, reply in SIZES)]


@pytest.mark.parametrize("family", ["gpt2", "bloom", "opt", "llama", "roberta", "qwen2"])
def test_lora_gets_the_same_gradients_under_checkpointing(tiny, family):
    gradients, calls = [], []
    for checkpointing in (False, True):
        engine = engine_of(ActorNetwork, tiny.causal(family), Tuning(4, None, checkpointing), optimizer=ADAM)
        torch.manual_seed(0)
        for weight in engine.trainable.values():
            torch.nn.init.normal_(weight, std=0.1)
        first = next(module for name, module in engine.module.named_modules() if name.endswith("lora_A.default"))
        first.register_forward_pre_hook(lambda *_, mode=checkpointing: calls.append(mode))
        engine(TokenBatch(ROWS, CPU)).mean().backward()
        gradients.append({name: weight.grad for name, weight in engine.trainable.items()})
    assert calls == [False, True, True], "checkpointing must really run the block again"
    assert all("lora_" in name and gradient.abs().sum() > 0 for name, gradient in gradients[0].items())
    assert_close(*gradients)


def test_under_lora_the_reference_is_the_base_and_training_goes_on_after_it(tiny):
    engine = engine_of(ActorNetwork, tiny.causal("llama"), Tuning(4), optimizer=ADAM)
    for weight in engine.trainable.values():
        torch.nn.init.normal_(weight, std=0.1)
    base, tuned = [plain_log_probs(plain_lm(tiny.causal("llama")), ROWS[1])], engine.infer(ROWS[1:2])
    with engine.module.as_reference():
        assert_close(engine.infer(ROWS[1:2]), base, **CLOSE)
        assert all(weight.requires_grad for weight in engine.trainable.values())
    assert_close(engine.infer(ROWS[1:2]), tuned)
    assert (tuned[0] - base[0]).abs().max() > 0.1
