import copy
import sys

import pytest
import torch
from peft import PeftModel
from torch import nn
from transformers.pytorch_utils import Conv1D

import coati
from coati.assembly.builders import spec_of
from coati.batch import Row
from coati.distributed.world import World
from coati.embedded import helpdesk
from coati.models import ActorNetwork, Source
from coati.strategies import StrategyOptions, create_strategy
from coati.strategies.quantization import QuantizedLinear
from tests.support.models import CPU, plain_classifier, plain_lm, random_tokens
from tests.support.runs import ANSWERS, PAIRS, count_vowels

bitsandbytes = pytest.importorskip("bitsandbytes")


def frozen(folder, quantize, **options):
    strategy = create_strategy("naive", World(), StrategyOptions(**{"precision": "fp32", **options}, quantize=quantize))
    return strategy.prepare(spec_of(ActorNetwork, Source.open(folder, "--pretrain")))


@pytest.mark.parametrize("kind", [lambda: nn.Linear(45, 31), lambda: Conv1D(31, 45)])
@pytest.mark.parametrize(("width", "error", "bytes_each"), [("8bit", 0.01, 1.1), ("4bit", 0.12, 0.6)])
def test_a_layer_is_small_and_close_to_the_exact_one_forward_and_backward(kind, width, error, bytes_each):
    torch.manual_seed(0)
    exact, inputs, upstream = (
        kind().requires_grad_(False),
        torch.randn(2, 9, 45, requires_grad=True),
        torch.randn(2, 9, 31),
    )
    small, saved = QuantizedLinear(exact, width, CPU), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        output = small(inputs)
    got, wanted = ((y, *torch.autograd.grad(y, inputs, upstream)) for y in (output, exact(inputs)))
    assert all(0 < (a - b).norm() / b.norm() < error for a, b in zip(got, wanted, strict=True))
    assert sum(buffer.nbytes for buffer in small.buffers()) < bytes_each * 45 * 31 and not saved


def test_four_bits_equal_the_layer_of_bitsandbytes():
    torch.manual_seed(0)
    exact, inputs = nn.Linear(128, 64), torch.randn(5, 128)
    theirs = bitsandbytes.nn.Linear4bit(128, 64, compress_statistics=False, quant_type="nf4")
    theirs.load_state_dict(exact.state_dict())
    torch.testing.assert_close(QuantizedLinear(exact, "4bit", CPU)(inputs), theirs.to("cpu")(inputs))


def test_an_8_bit_reward_model_ranks_pairs_nearly_as_the_full_one_does(tmp_path):
    trained = coati.train_reward_model(coati.RewardConfig(model="gpt2", max_steps=25, batch_size=8, save_path=tmp_path))
    pairs = helpdesk.pair_rows(held_out=True)[:100]

    def margins(quantize):
        rows = coati.score(coati.ScoreConfig(rm_path=trained.path, dataset=pairs, precision="fp32", quantize=quantize))
        return torch.tensor([row["chosen_score"] - row["rejected_score"] for row in rows])

    full, small = margins(None), margins("8bit")
    assert (full > 0).float().mean() > 0.65 and ((full > 0) == (small > 0)).float().mean() >= 0.98
    assert 0 < (full - small).norm() < 0.02 * full.norm()


@pytest.mark.parametrize("family", ["gpt2", "bloom", "opt", "mamba"])
def test_a_quantized_row_does_not_depend_on_its_batch_or_on_the_placement(tiny, family):
    short, long = (Row.reply(random_tokens(length), random_tokens(3)) for length in (2, 40))
    [alone] = frozen(tiny.causal(family), "8bit").infer([short])
    beside, _ = frozen(tiny.causal(family), "8bit", frozen_models="offload").infer([short, long])
    torch.testing.assert_close(alone, beside, atol=1e-4, rtol=0)
    assert 1e-4 < (alone - frozen(tiny.causal(family), None).infer([short])[0]).abs().max() < 0.2


@pytest.mark.parametrize(("family", "width", "precision"), [("gpt2", "4bit", "fp32"), ("llama", "8bit", "bf16")])
def test_qlora_learns_and_is_merged_into_the_exact_base(tiny, tmp_path, family, width, precision):
    start = tiny.causal(family)
    settings = {"pretrain": start, "dataset": ANSWERS[:4], "lora_rank": 4, "precision": precision, "lr": 1e-2}
    plain = coati.train_sft(coati.SFTConfig(**settings, max_steps=1, save_path=tmp_path / "plain"))
    settings |= {"quantize": width, "max_steps": 8, "grad_checkpoint": True}
    result = coati.train_sft(coati.SFTConfig(**settings, save_path=tmp_path / "run"))
    first, last = result.metrics[0]["loss"], result.metrics[-1]["loss"]
    assert last < first - 0.5 and first != plain.metrics[0]["loss"]
    base = plain_lm(start)
    merged = PeftModel.from_pretrained(copy.deepcopy(base), result.path / "adapter").merge_and_unload()
    torch.testing.assert_close(plain_lm(result.path).state_dict(), merged.state_dict())
    assert not all(map(torch.equal, merged.parameters(), base.parameters()))


def test_qlora_trains_a_reward_model(tiny, tmp_path):
    settings = {"pretrain": tiny.causal("llama"), "dataset": PAIRS, "lora_rank": 4, "quantize": "4bit", "max_steps": 8}
    result = coati.train_reward_model(coati.RewardConfig(**settings, precision="fp32", save_path=tmp_path))
    assert result.metrics[-1]["loss"] < result.metrics[0]["loss"] / 2
    assert plain_classifier(result.path).dtype == torch.float32


def test_in_ppo_kl_starts_at_zero_and_each_flag_reaches_only_its_own_models(ppo, tiny, monkeypatch):
    widths, build = [], QuantizedLinear.__init__
    monkeypatch.setattr(
        QuantizedLinear, "__init__", lambda self, *given: widths.append(given[1]) or build(self, *given)
    )
    layers = 2 * 4
    for flags, wanted in (
        ({"quantize": "4bit", "lora_rank": 2}, ["4bit"] * 2 * layers),  # the actor and the critic
        ({"rm_quantize": "8bit"}, ["8bit"] * layers),
    ):
        widths.clear()
        result = ppo(rm_path=tiny.classifier("gpt2"), reward_fn=count_vowels, **flags)
        first, second = result.metrics
        assert abs(first["kl"]) < 1e-4 < abs(second["kl"]) and second["first_ratio_error"] < 1e-4
        assert widths == wanted and plain_lm(result.path).dtype == torch.float32


def test_what_cannot_hold_quantized_weights_refuses(ppo, tiny, monkeypatch):
    with pytest.raises(coati.UserError, match="strategy fsdp cannot split quantized weights"):
        ppo(reward_fn=count_vowels, quantize="4bit", lora_rank=2, strategy="fsdp")
    with pytest.raises(coati.UserError, match="frozen_models shard cannot split quantized weights"):
        ppo(rm_path=tiny.classifier("gpt2"), rm_quantize="8bit", frozen_models="shard")
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    with pytest.raises(coati.UserError, match="pip install bitsandbytes"):
        frozen(tiny.causal("gpt2"), "8bit")
