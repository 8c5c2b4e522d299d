"""Windows shorter than the rows, caps, sinks and experts, on rows that share prefixes, against plain transformers."""

import pytest
import torch
from peft import LoraConfig
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from coati.batch import TokenBatch
from coati.models import ActorNetwork, CriticNetwork, RewardNetwork, Tuning, attention, heads, network
from tests.support.families import is_padded
from tests.support.models import CPU, plain_log_probs
from tests.support.sharing import CONFIGS, ROWS, source_of

CLOSE = {"atol": 1e-4, "rtol": 1e-4}
BATCH = TokenBatch(ROWS, CPU, temperature=0.7)


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    monkeypatch.setattr(heads, "tile_width", lambda *_: 70)
    monkeypatch.setattr(heads, "KEPT_LOGITS", 20000)
    monkeypatch.setattr(attention, "QUERY_TILE", 16)


def plain_model(source):
    model = source.load().eval()
    model.set_attn_implementation("eager")
    return model


def gradients(model):
    return [weight.grad for weight in model.parameters()]


@pytest.mark.parametrize("family", CONFIGS)
def test_log_probs_logits_and_gradients(family):
    source = source_of(family)
    actor, plain = ActorNetwork(source, Tuning(grad_checkpoint=family == "gemma2")).train(), plain_model(source)
    assert actor.head_is_separate and actor.pads == is_padded(family)
    got, wanted = actor(BATCH), torch.cat([plain_log_probs(plain, row, 0.7) for row in ROWS])
    assert_close(got, wanted, **CLOSE)
    got.mean().backward()
    wanted.mean().backward()
    assert_close(gradients(actor), gradients(plain), **CLOSE)
    tokens = torch.tensor([ROWS[0].tokens])
    wanted = plain(tokens).logits
    assert_close(actor.logits(actor.hidden_states(TokenBatch(ROWS[:1], CPU)))[None], wanted, **CLOSE)
    assert_close(actor.transformer(tokens).logits, wanted, **CLOSE)  # its own forward still works


@pytest.mark.parametrize("options", [{"target_modules": ["lm_head"]}, {"modules_to_save": ["lm_head"]}])
def test_an_adapter_may_change_the_head(options):
    actor = ActorNetwork(source_of("granite"), Tuning(lora=LoraConfig(**{"target_modules": ["q_proj"], **options})))
    for weight in (weight for weight in actor.parameters() if weight.requires_grad):
        torch.nn.init.normal_(weight, std=0.2)
    assert_close(actor(BATCH), torch.cat([plain_log_probs(actor.model, row, 0.7) for row in ROWS]), **CLOSE)


def test_values_and_rewards_are_each_rows_own():
    source = source_of("gpt2").as_classifier(new_head=True)
    plain = plain_model(source)
    inputs = [torch.tensor([row.tokens]) for row in ROWS]
    assert_close(RewardNetwork(source)(BATCH), torch.cat([plain(each).logits[0] for each in inputs]), **CLOSE)
    values = [plain.score(plain.base_model(each).last_hidden_state)[0, :, 0] for each in inputs]
    wanted = [each[row.trained[0] - 1 : -1] for each, row in zip(values, ROWS, strict=True)]
    assert_close(list(BATCH.split(CriticNetwork(source)(BATCH))), wanted, **CLOSE)


def test_a_window_that_the_layers_do_not_name_keeps_a_model_on_the_plain_route(monkeypatch, messages):
    def unnamed(*arguments, sliding_window, **options):
        return attention._dispatch(*arguments, **options)

    monkeypatch.setitem(attention.AttentionInterface._global_mapping, attention.IMPLEMENTATION, unnamed)
    network.announce_plain_route.cache_clear()
    assert ActorNetwork(source_of("mistral", sliding_window=100)).pads
    assert "only its masks know its windows" in messages.text


def test_a_cap_that_the_model_ignores_is_not_applied():
    source = source_of("llama", final_logit_softcapping=30.0, initializer_range=0.02)
    actor, plain = ActorNetwork(source), plain_model(source)
    assert not actor.head_is_separate
    assert_close(actor(BATCH), torch.cat([plain_log_probs(plain, row, 0.7) for row in ROWS]), **CLOSE)


def test_logits_far_from_zero_are_not_rounded_to_bf16():
    """GPT-2's lie near -100, where bf16 has steps of 0.5."""
    generator = torch.Generator().manual_seed(0)
    hidden, weight = (torch.randn(rows, 16, generator=generator).bfloat16().float() for rows in (40, 3000))
    hidden[:, 0], weight[:, 0] = -100, 1
    head, exact = heads.VocabularyHead(16, 3000, bias=False), (hidden @ weight.T).log_softmax(1)
    head.weight.data, targets = weight, torch.multinomial(exact.exp(), 1, generator=generator)
    with torch.autocast("cpu", torch.bfloat16), torch.no_grad():
        trained, sampled = head(hidden, targets[:, 0]), head(hidden).log_softmax(1).gather(1, targets)[:, 0]
        rounded = (hidden @ weight.T).float().log_softmax(1).gather(1, targets)[:, 0]
    errors = [(got - exact.gather(1, targets)[:, 0]).abs().max() for got in (trained, sampled, rounded)]
    assert max(errors[:2]) < 0.04 and errors[2] > 0.2


def test_experts_compute_in_the_precision_of_autocast():
    actor, seen = ActorNetwork(source_of("qwen3_moe")), set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            if "grouped_mm" in str(function):
                seen.add(arguments[1].dtype)
            return function(*arguments, **options or {})

    with torch.autocast("cpu", torch.bfloat16), Watch():
        rounded = actor(BATCH)
    rounded.mean().backward()
    assert seen == {torch.bfloat16} and (rounded - actor(BATCH)).abs().median() < 0.05
    assert all(gradient.dtype == torch.float32 and gradient.any() for gradient in gradients(actor))


@pytest.mark.parametrize("is_right", [True, False])
def test_a_compiled_head_gives_the_plain_ones_gradients_or_is_reported(is_right, messages):
    calls = []

    def backend(graph, _):
        return lambda *inputs: calls.append(1) or [each * (1 if is_right else 2) for each in graph.forward(*inputs)]

    plain, fused = (ActorNetwork(source_of("granite")) for _ in range(2))
    fused.fuse_head(backend)
    try:
        outputs = [actor(BATCH) for actor in (plain, fused)]
        torch.stack(outputs).mean().backward()
    finally:
        torch._dynamo.reset()
    assert_close((outputs[0], gradients(plain)), (outputs[1], gradients(fused)))
    assert (len(calls) > 3) == is_right and ("failed its check" in messages.text) != is_right
