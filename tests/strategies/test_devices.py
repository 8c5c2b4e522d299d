"""Every tensor is where a GPU needs it. On one device a misplaced tensor goes unnoticed, so these runs get two."""

from contextlib import contextmanager
from copy import deepcopy

import pytest
import torch

import coati
from coati.cli import main
from coati.distributed.world import World
from coati.models import Source
from tests.support.cases import CASES
from tests.support.runs import PAIRS
from tests.support.second_device import DEVICE, SecondDevice


@pytest.fixture
def on_device(monkeypatch):
    @contextmanager
    def inside():
        with monkeypatch.context() as patch, SecondDevice() as device:
            patch.setattr(World, "alone", staticmethod(lambda: World(device=DEVICE)))
            yield device
        assert device.operations > 100

    return inside


@pytest.mark.parametrize(
    "mistake",
    [
        lambda here, host: here + host,
        lambda here, host: torch.cat([host, here.clone()]),
        lambda here, host: host[here],
        lambda here, host: torch.nn.Embedding(3, 2).to(DEVICE)(host),
        lambda here, host: here.new_ones(3) * here.cpu(),
        lambda here, host: here.numpy(),
    ],
)
def test_the_device_refuses_what_a_gpu_does(mistake):
    with SecondDevice():
        here = (host := torch.arange(3)).to(DEVICE)
        assert (here[host] * host.sum()).device == DEVICE != host.device
        with pytest.raises(AssertionError, match="device"):
            mistake(here, host)


@pytest.mark.parametrize(
    ("case", "flags"),
    [
        *((case, "") for case in (*CASES, "ppo-mistral", "reward-roberta")),
        ("ppo", "--offload --frozen_models offload"),
    ],
)
def test_training_gives_the_hosts_result(cases, on_device, case, flags):
    with on_device():
        main(cases.command(case, label := f"naive {flags} # two devices", 1))
    cases.assert_matches_one_process(case, label, 1)


@pytest.mark.parametrize(
    ("case", "flags"),
    [
        ("ppo", "--precision bf16 --top_k 5"),
        ("ppo", "--precision fp16 --offload"),
        ("ppo", "--strategy ddp"),
        ("ppo-lora", "--quantize 4bit --rm_quantize 8bit"),
        ("dpo", "--loss_fn ipo"),
    ],
)
def test_a_run_is_saved_and_resumed(cases, on_device, messages, tmp_path, case, flags):
    command = [*cases.command(case, f"naive {flags} --save_every 1 --resume", 1), "--save_path", str(tmp_path)]
    length = "--num_episodes" if case.startswith("ppo") else "--max_epochs"
    with on_device():
        main([*command, length, "1"])
        main(command)
    assert "Resuming after" in messages.text


def test_scores_and_chat_are_the_hosts(tiny, on_device, monkeypatch):
    # Weights mapped from their file are aligned unlike a device's copy, and AVX-512 then sums in another order.
    monkeypatch.setattr(Source, "load", lambda source, load=Source.load, **how: deepcopy(load(source, **how)))
    scoring = coati.ScoreConfig(rm_path=tiny.classifier("llama"), dataset=PAIRS, precision="fp32")
    chatting = coati.ChatConfig(pretrain=tiny.causal("llama"), input="Hello", max_new_tokens=4, precision="fp32")
    with on_device():
        got = coati.score(scoring), coati.chat(chatting)
    assert got == (coati.score(scoring), coati.chat(chatting))


def test_a_loop_of_ones_own_takes_tensors_from_either(tiny, on_device, tmp_path):
    config = coati.PPOConfig(pretrain=tiny.causal("gpt2"), max_new_tokens=4, save_path=tmp_path)
    with on_device(), coati.PPOLoop(config) as loop:
        queries = [torch.tensor([5, 6], device=DEVICE), torch.tensor([7])]
        replies = [reply.to(DEVICE) for reply in loop.generate(queries)]
        assert loop.step(queries, replies, [torch.ones(1, device=DEVICE), torch.tensor(0)])["reward"] == 0.5
