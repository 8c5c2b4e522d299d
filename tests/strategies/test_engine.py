"""One process: the optimizer step under each strategy and precision."""

import importlib.metadata
import math

import pytest
import torch
from torch.testing import assert_close

from coati import UserError
from coati.batch import Row
from coati.distributed.world import World
from coati.models import ActorNetwork
from coati.strategies import Loss, StrategyOptions, create_strategy, precision, registry
from coati.strategies.spec import OptimizerConfig
from tests.support.losses import LikelihoodLoss
from tests.support.models import CPU, plain_lm, random_tokens
from tests.support.runs import engine_of

STRATEGIES = list(registry.STRATEGIES)
GROUPS = [[Row.reply([5], random_tokens(length))] for length in (3, 9, 4)]
LOSS = LikelihoodLoss(16)


@pytest.fixture(autouse=True)
def deepspeed_may_emulate_fp16(monkeypatch):
    """It refuses fp16 on most CPUs, as too slow. Its logic is the same there."""
    from deepspeed.accelerator import get_accelerator

    monkeypatch.setattr(get_accelerator(), "is_fp16_supported", lambda: True)


def weights(engine):
    return {name: weight.clone() for name, weight in engine.named_weights()}


def trained(tiny, lr=1e-3, **options):
    return engine_of(ActorNetwork, tiny.causal("llama"), optimizer=OptimizerConfig(lr, 9), **options)


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_follows_fp32_and_keeps_fp32_masters(tiny, strategy, precision):
    exact, half = trained(tiny, 1e-6), trained(tiny, 1e-6, strategy=strategy, precision=precision)
    start, seen = weights(exact), []
    assert_close(weights(half), start, atol=0, rtol=0)
    half.module.model.model.layers[0].mlp.register_forward_hook(lambda _, __, output: seen.append(output.dtype))
    wanted, got = (engine.step(engine.micro_batches(GROUPS), LOSS) for engine in (exact, half))
    assert set(seen) == {half.compute.dtype} != {torch.float32}
    assert (got.metrics["loss"], got.grad_norm) == pytest.approx((wanted.metrics["loss"], wanted.grad_norm), rel=0.02)
    moved = weights(half)["model.lm_head.weight"] - start["model.lm_head.weight"]
    assert moved.abs().median().item() == pytest.approx(1e-6, rel=0.1), "an update this small vanishes in bf16"
    assert half.module.model.model.rotary_emb.inv_freq.dtype == torch.float32


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_an_fp16_overflow_lowers_the_scale_and_still_trains_on_the_batch(tiny, strategy):
    exact, engine = trained(tiny), trained(tiny, strategy=strategy, precision="fp16")
    engine.loss_scale.value = 2.0**24
    wanted, got = (each.step(each.micro_batches(GROUPS), LOSS) for each in (exact, engine))
    assert not got.skipped and 1 < engine.loss_scale.value < 2**24
    assert got.grad_norm == pytest.approx(wanted.grad_norm, rel=0.02)


@pytest.mark.parametrize(
    ("strategy", "precision"),
    [(name, p) for name in STRATEGIES for p in ("fp32", "bf16") if "gemini" not in name or p == "bf16"],
)
@pytest.mark.parametrize("poison", [lambda x: x.sum() + math.inf, lambda x: (x - x.detach()).sum().sqrt()])
def test_a_non_finite_loss_or_gradient_is_reported_and_never_reaches_the_weights(
    tiny, strategy, precision, poison, messages
):
    clean, poisoned = (trained(tiny, strategy=strategy, precision=precision) for _ in range(2))
    assert poisoned.step(poisoned.micro_batches(GROUPS), lambda output, _: Loss(poison(output))).skipped
    assert "non-finite" in messages.text
    for engine in (clean, poisoned):
        assert not engine.step(engine.micro_batches(GROUPS), LOSS).skipped
    assert_close(weights(poisoned), weights(clean))


def test_a_frozen_model_is_held_in_the_runs_precision(tiny):
    engine = engine_of(ActorNetwork, tiny.causal("gpt2"), precision="bf16")
    assert {(weight.dtype, weight.requires_grad) for weight in engine.module.parameters()} == {(torch.bfloat16, False)}
    tokens = torch.tensor([GROUPS[1][0].tokens])
    loss = plain_lm(tiny.causal("gpt2"))(tokens, labels=tokens).loss.item()
    assert -engine.infer(GROUPS[1])[0].mean().item() == pytest.approx(loss, rel=0.02)


def test_the_norm_of_a_long_gradient_is_accurate():
    gradient = torch.full((30_000_000,), 0.1)
    assert precision.squared_norm([gradient]) == pytest.approx(300_000, rel=1e-4)


@pytest.mark.parametrize(("has", "chosen"), [({"avx2": True}, "fp32"), ({"avx512_bf16": True}, "bf16")])
def test_auto_takes_bf16_only_where_the_processor_has_it(monkeypatch, messages, has, chosen):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: has, raising=False)
    assert precision.choose_precision("auto", CPU) == chosen
    assert precision.choose_precision("bf16", CPU) == "bf16"
    assert ("no fast bf16" in messages.text) == (chosen == "fp32")


@pytest.mark.parametrize(
    ("strategy", "part", "home"),
    [
        ("colossalai_zero2", "optimizer", "colossalai.zero.low_level."),
        ("colossalai_gemini", "root", "colossalai.zero.gemini."),
        ("deepspeed_zero1", "optimizer", "deepspeed.runtime.zero.stage_1_and_2"),
        ("deepspeed_zero3", "optimizer", "deepspeed.runtime.zero.stage3"),
        ("fsdp", "root", "torch.distributed.fsdp."),
        ("accelerate", "accelerator", "accelerate."),
    ],
)
def test_a_strategy_runs_the_engine_that_it_is_named_after(tiny, strategy, part, home):
    engine = trained(tiny, strategy=strategy, precision="bf16")
    assert any(kind.__module__.startswith(home) for kind in type(getattr(engine, part)).__mro__)


@pytest.mark.parametrize(
    ("strategy", "command"), [("colossalai_zero2", "--no-deps colossalai=="), ("deepspeed_zero2", "'deepspeed==")]
)
def test_a_missing_engine_gives_the_command_that_installs_it(monkeypatch, strategy, command):
    def missing(name):
        raise importlib.metadata.PackageNotFoundError(name)

    monkeypatch.setattr(importlib.metadata, "version", missing)
    with pytest.raises(UserError, match=f"pip install {command}"):
        create_strategy(strategy, World(), StrategyOptions())
