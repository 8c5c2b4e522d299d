"""Rows with images, against each family's own processor and forward in plain transformers."""

import json
import shutil
from functools import cache

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import PeftModel

from coati.batch import Row, TokenBatch
from coati.errors import UserError
from coati.images import Image, image_spans, image_tokens
from coati.models import ActorNetwork, CriticNetwork, RewardNetwork, Source, export, features
from coati.models.export import save_processor
from coati.models.image_trial import checked_processor
from coati.models.tuning import Tuning
from coati.models.vision import KNOWN_FAMILIES
from coati.prefixes import PrefixTree
from tests.support.models import CPU
from tests.support.vision import (
    build,
    counting_encodings,
    picture,
    plain_inputs,
    plain_model,
    plain_processor,
    row_tokens,
)

PICTURES = [picture(0), picture(1), picture(2, 17, 45), picture(3, 9, 9)]
QUESTION = "Please tell me, how can I reset my password? What is in @ and where is my order? "
# A text with @ for each image, its pictures, and the number of trained tokens at its end.
ROWS = [
    (QUESTION + "It is a cat.", [0], 4),
    (QUESTION + "Sorry, I cannot help.", [0], 5),
    (QUESTION + "It is a cat.", [1], 4),
    ("There is no image here, only a text.", [], 3),
    ("\n@ @ or @\nwhich is your order?", [2, 3, 2], 6),
]
CLOSE = {"atol": 2e-5, "rtol": 1e-4}
each_family = pytest.mark.parametrize("name", KNOWN_FAMILIES)


def opened(folder):
    return Source.open(folder, "--pretrain")


def batch_of(source):
    rows = []
    for text, numbers, trained in ROWS:
        images = [Image.of(PICTURES[number]) for number in numbers]
        tokens = row_tokens(source, text.replace("@", source.processor.marker), images)
        rows.append(Row(tokens, range(len(tokens) - trained, len(tokens))))
    return TokenBatch(rows, CPU)


@cache
def plain_rows(folder):
    processor = plain_processor(folder)
    return [
        plain_inputs(processor, text.replace("@", processor.image_token), [PICTURES[number] for number in numbers])
        for text, numbers, _ in ROWS
    ]


def plain_log_probs(model, folder):
    """Each row alone, through the model's own forward."""
    parts = []
    for inputs, (*_, trained) in zip(plain_rows(folder), ROWS, strict=True):
        log_probs = model(**inputs).logits[0, -trained - 1 : -1].log_softmax(-1)
        parts.append(log_probs.gather(1, inputs["input_ids"][0, -trained:, None])[:, 0])
    return torch.cat(parts)


def gradients(model, outputs):
    outputs.sum().backward()
    return {name: weight.grad for name, weight in model.named_parameters() if weight.requires_grad}


def is_of_the_tower(name):
    return not any(part in name for part in ("language_model", "text_model", "lm_head"))


@each_family
def test_log_probs_and_gradients_are_those_of_transformers(seeing, name):
    source, plain = opened(seeing(name)), plain_model(seeing(name))
    batch, wanted = batch_of(source), plain_log_probs(plain, seeing(name))
    assert batch.tokens.tolist() == torch.cat([row["input_ids"][0] for row in plain_rows(seeing(name))]).tolist()
    assert (wanted[:4] - wanted[9:13]).abs().max() > 1e-3, "the image makes no difference to this model"
    wanted_gradients = {key: value for key, value in gradients(plain, wanted).items() if value is not None}
    of_the_text = {key: value for key, value in wanted_gradients.items() if not is_of_the_tower(key)}

    for tuning, expected in [
        (Tuning(), of_the_text),
        (Tuning(grad_checkpoint=True, train_vision=True), wanted_gradients),
    ]:
        actor = ActorNetwork(source, tuning).train()
        assert actor.shares_prefixes
        torch.testing.assert_close(got := actor(batch), wanted, **CLOSE)
        torch.testing.assert_close(gradients(actor.transformer, got), expected, **CLOSE)
    with torch.no_grad():
        torch.testing.assert_close(torch.cat([actor(TokenBatch([row], CPU)) for row in batch.rows]), wanted, **CLOSE)
        actor._use("sdpa")  # the plain route
        torch.testing.assert_close(actor(batch), wanted, **CLOSE)


@each_family
def test_a_pass_without_images_gives_every_trained_weight_a_gradient(seeing, name):
    actor = ActorNetwork(source := opened(seeing(name)), Tuning(train_vision=True))
    found = gradients(actor, actor(TokenBatch(batch_of(source).rows[3:4], CPU)))
    of_the_tower = [gradient for key, gradient in found.items() if is_of_the_tower(key)]
    assert of_the_tower and all(gradient is not None and not gradient.any() for gradient in of_the_tower)


@pytest.mark.parametrize("train_vision", [False, True])
@each_family
def test_an_adapter_has_the_gradients_that_peft_gives_its_export(seeing, tmp_path, name, train_vision):
    source, tuning = opened(seeing(name)), Tuning(lora_rank=2, grad_checkpoint=True, train_vision=train_vision)
    actor, batch = ActorNetwork(source, tuning).train(), batch_of(source)
    trained = {key: weight for key, weight in actor.named_parameters() if weight.requires_grad}
    assert any(map(is_of_the_tower, trained)) == train_vision
    torch.manual_seed(0)
    for weight in trained.values():
        torch.nn.init.normal_(weight, std=0.1)
    export(ActorNetwork(source, tuning), trained, tmp_path)

    adapted = PeftModel.from_pretrained(plain_model(seeing(name)), tmp_path / "adapter", is_trainable=True).eval()
    torch.testing.assert_close(got := actor(batch), wanted := plain_log_probs(adapted, tmp_path / "adapter"), **CLOSE)
    wanted_gradients = {key: value for key, value in gradients(adapted, wanted).items() if value is not None}
    torch.testing.assert_close(gradients(actor.model, got), wanted_gradients, **CLOSE)
    with torch.no_grad():
        torch.testing.assert_close(plain_log_probs(plain_model(tmp_path), tmp_path), wanted, **CLOSE)
        torch.testing.assert_close(ActorNetwork(opened(tmp_path / "adapter"))(batch), wanted, **CLOSE)
        with actor.as_reference():
            torch.testing.assert_close(actor(batch), ActorNetwork(source)(batch), **CLOSE)


@each_family
@torch.no_grad()
def test_values_and_scores_come_from_the_models_own_hidden_states(seeing, name):
    source, base = opened(seeing(name)), plain_model(seeing(name)).model
    states = [base(**inputs).last_hidden_state[0] for inputs in plain_rows(seeing(name))]
    critic, batch = CriticNetwork(source), batch_of(source)
    torch.nn.init.normal_(critic.value_head.weight)
    before_trained = torch.cat([row[-trained - 1 : -1] for row, (*_, trained) in zip(states, ROWS, strict=True)])
    torch.testing.assert_close(critic(batch), before_trained @ critic.value_head.weight[0], **CLOSE)
    reward = RewardNetwork(source.as_classifier(new_head=True))
    last = torch.stack([row[-1] for row in states])
    torch.testing.assert_close(reward(batch), last @ reward.model.score.weight[0], **CLOSE)


def test_rows_share_an_image_whole_and_two_images_share_nothing(seeing):
    rows = [row.tokens for row in batch_of(opened(seeing("gemma3"))).rows[:3]]
    assert list(map(int, rows[0])) == list(map(int, rows[2]))
    [(_, span)] = image_spans(rows[0])
    assert max(PrefixTree([rows[0], rows[1]], CPU).borrowed) > span.stop
    assert max(PrefixTree([rows[0], rows[2]], CPU).borrowed) == span.start


@pytest.mark.parametrize("max_pixels", [None, 100, 300, 1100])
@each_family
def test_any_size_has_the_tokens_and_pixels_of_the_saved_processor(seeing, tmp_path, name, max_pixels):
    source = opened(seeing(name)).with_image_limit(max_pixels)
    source.tokenizer.save_pretrained(tmp_path)
    save_processor(source, tmp_path)
    ours, theirs = source.processor, plain_processor(tmp_path)

    @settings(max_examples=8)
    @given(st.integers(4, 90), st.integers(4, 90))
    def check(width, height):
        image = Image.of(picture(0, width, height))
        wanted = plain_inputs(theirs, f"a\n{ours.marker}b", [image.open()])
        assert list(map(int, row_tokens(source, f"a\n{ours.marker}b", [image]))) == wanted["input_ids"][0].tolist()
        pixels = ours.inputs([image.open()])["pixel_values"]
        assert pixels.equal(wanted["pixel_values"])
        if max_pixels and ours.changed and name not in ("qwen3_5", "qwen2_5_vl"):  # Qwen rounds a thin side up
            assert ours.count(image) * 64 <= max_pixels + 256 * (max_pixels > 1024)  # tiles bring a small whole copy

    check()


def test_the_limit_scales_images_down_or_says_that_it_cannot(seeing, messages):
    image = Image.of(picture(0, 200, 200))
    names = "qwen2_5_vl", "idefics3", "mistral3", "llava"
    assert [opened(seeing(name)).processor.count(image) for name in names] == [25, 20, 16, 16]
    assert [opened(seeing(name)).with_image_limit(256).processor.count(image) for name in names] == [4, 4, 4, 16]
    assert messages.text.count("--max_image_pixels has no effect on a llava model") == 1


@torch.no_grad()
def test_models_with_one_tower_encode_an_image_once_between_them(seeing):
    source, other = opened(seeing("llava")), opened(seeing("llava", 1))
    networks = [ActorNetwork(source), ActorNetwork(opened(seeing("llava"))), CriticNetwork(source)]
    networks.append(RewardNetwork(source.as_classifier(new_head=True)))
    batch = TokenBatch(
        [Row.scored(row_tokens(source, "<image>a", [Image.of(picture(seed))])) for seed in (7, 8, 7)], CPU
    )
    with counting_encodings() as calls:
        for network in networks * 2:
            network(batch)
        assert len(calls) == 2
        ActorNetwork(other)(batch)
        assert len(calls) == 4


@pytest.mark.parametrize(("limit", "value"), [("MOST_CACHED_IMAGES", 2), ("MOST_CACHED_BYTES", 2 * 16 * 32 * 4)])
def test_the_cache_forgets_the_image_that_was_used_longest_ago(seeing, monkeypatch, limit, value):
    monkeypatch.setattr(features, limit, value)
    source = opened(seeing("llava"))
    cached = features.FeatureCache(plain_model(seeing("llava")).model, source.processor, CPU)
    counts = []
    with counting_encodings() as calls:
        for seed in (0, 1, 0, 2, 0, 1):
            cached(Image.of(picture(seed)))
            counts.append(len(calls))
    assert counts == [1, 2, 2, 3, 3, 4]


@torch.no_grad()
def test_a_trained_tower_keeps_features_only_while_it_decodes(seeing):
    actor = ActorNetwork(source := opened(seeing("llava")), Tuning(train_vision=True))
    batch = TokenBatch(batch_of(source).rows[:1], CPU)
    with counting_encodings() as calls, actor.vision.decoding(CPU):
        before = actor(batch)
        assert actor(batch).equal(before) and len(calls) == 1
    for weight in actor.vision.tower_weights():
        weight.mul_(1.5)
    with actor.vision.decoding(CPU):
        after = actor(batch)
    assert (after - before).abs().max() > 1e-3
    torch.testing.assert_close(actor(batch), after)


@torch.no_grad()
def test_an_unknown_family_is_used_only_if_it_agrees_with_its_own_forward(seeing):
    source = opened(folder := seeing("llava_next"))
    assert checked_processor(source) is source.processor
    wanted = plain_log_probs(plain_model(folder), folder)
    torch.testing.assert_close(ActorNetwork(source)(batch_of(source)), wanted, **CLOSE)
    with pytest.raises(UserError, match=r"cannot give images to .* a qwen3_vl model.* gave other numbers"):
        checked_processor(opened(seeing("qwen3_vl")))


def test_a_model_refuses_images_that_it_would_misread(seeing, tiny, tmp_path):
    source = opened(seeing("idefics3"))
    with pytest.raises(UserError, match=r"has 20 tokens, but .* reads it as 4"):
        ActorNetwork(source.with_image_limit(256))(batch_of(source))
    with pytest.raises(UserError, match="reads no images"):
        ActorNetwork(opened(tiny.causal("llama")))(batch_of(source))

    shutil.copytree(seeing("llava"), tmp_path, dirs_exist_ok=True)
    (tmp_path / "processor_config.json").write_text(json.dumps({"num_additional_image_tokens": 0}))
    with pytest.raises(UserError, match="gives 16 features where its processor leaves 15 places"):
        ActorNetwork(opened(tmp_path))(batch_of(opened(tmp_path)))
    for file in tmp_path.glob("*processor_config.json"):
        file.unlink()
    with pytest.raises(UserError, match="has no image processor"):
        batch_of(opened(tmp_path))


def test_a_placeholder_id_without_an_image_is_an_ordinary_token(seeing):
    source = opened(seeing("gemma3"))
    tokens = list(map(int, batch_of(source).rows[0].tokens))
    assert source.processor.token in tokens and not image_tokens(tokens)
    wanted = plain_model(seeing("gemma3"))(torch.tensor([tokens])).logits[0, -2].log_softmax(-1)[tokens[-1]]
    torch.testing.assert_close(ActorNetwork(source)(TokenBatch([Row.scored(tokens)], CPU))[0], wanted, **CLOSE)


def test_the_processors_template_replaces_one_for_text_alone(tmp_path):
    folder = build("qwen2_5_vl", tmp_path / "model")
    template = (folder / "chat_template.jinja").read_text()
    (folder / "chat_template.jinja").unlink()
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": "{{ messages[0].content }}"}))
    source = opened(folder)
    assert source.tokenizer.chat_template == template
    source.tokenizer.chat_template = changed = "{# the run's #}" + template
    export(ActorNetwork(source), {}, tmp_path / "export")
    assert plain_processor(tmp_path / "export").chat_template == changed
