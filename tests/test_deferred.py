"""Whatever is done to a deferred tensor gives what the ordinary tensor would."""

import copy
import pickle

import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from coati.deferred import Deferred, deferred, load, only_looking, read, snapshot

STORED = torch.randn(4, 6, generator=torch.Generator().manual_seed(0)).bfloat16()
REARRANGEMENTS = [
    lambda tensor: tensor[...],
    lambda tensor: tensor.to(device="cpu", dtype=torch.float32),
    lambda tensor: tensor.transpose(0, 1).contiguous(),
    lambda tensor: torch.cat([tensor, tensor], 1),
    lambda tensor: torch.stack([tensor, tensor])[1],
    lambda tensor: tensor.chunk(2, 0)[-1],
    lambda tensor: tensor.reshape(-1, 1),
]
USES = [
    lambda layer: layer(torch.ones(6)),
    lambda layer: layer.weight.data.add_(1),
    lambda layer: layer.weight.detach().mul_(2),
    lambda layer: layer.weight.data.__setitem__(0, 5),
    lambda layer: nn.init.ones_(layer.weight),
    lambda layer: layer.state_dict()["weight"] + 1,
    lambda layer: layer.load_state_dict({"weight": torch.ones(4, 6)}).missing_keys,
    lambda layer: copy.deepcopy(layer).weight.data.zero_(),
    lambda layer: pickle.loads(pickle.dumps(layer)).weight,
    lambda layer: layer.half().float().weight,
    lambda layer: torch.autograd.grad(layer.weight.square().sum(), layer.weight),
]


def linear(weight):
    layer = nn.Linear(6, 4, bias=False)
    layer.weight = nn.Parameter(weight)
    return layer


@given(st.lists(st.sampled_from(REARRANGEMENTS), max_size=5))
def test_rearranging_reads_nothing(steps):
    reads = []
    tensor, wanted = deferred(lambda: reads.append(1) or STORED, STORED.shape, STORED.dtype), STORED
    for step in steps:
        tensor, wanted = step(tensor), step(wanted)
    assert not reads and (tensor.shape, tensor.dtype) == (wanted.shape, wanted.dtype)
    assert_close(read(tensor), wanted, atol=0, rtol=0)


@given(st.lists(st.sampled_from(USES), min_size=1, max_size=3))
def test_any_use_of_a_parameter_gives_the_ordinary_result(uses):
    before = STORED.clone()
    layer, wanted = linear(deferred(lambda: STORED, STORED.shape, torch.float32)), linear(STORED.float())
    for use in uses:
        assert_close(use(layer), use(wanted), atol=0, rtol=0)
    assert_close(read(layer.weight), wanted.weight.data, atol=0, rtol=0)
    assert STORED.equal(before)


def test_a_trial_keeps_nothing_and_loading_leaves_an_ordinary_parameter():
    layer = linear(deferred(lambda: STORED, STORED.shape, torch.float32))
    weight, exact = layer.weight, snapshot(layer.weight)
    with only_looking():
        assert_close(layer(torch.ones(6)), STORED.float().sum(1))
    assert isinstance(weight, Deferred)
    load(layer.parameters(), "cpu", torch.float16)
    assert layer.weight is weight and type(weight) is nn.Parameter and weight.requires_grad and not vars(weight)
    assert weight.equal(STORED.half()) and read(exact).equal(STORED.float())
