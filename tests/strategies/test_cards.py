"""What depends on the kind of GPU, with torch's answers about the card given by the test."""

import pytest
import torch

from coati.distributed.world import World
from coati.strategies.compute import Compute
from coati.strategies.precision import choose_precision

CUDA = torch.device("cuda", 0)


@pytest.mark.parametrize(("capability", "chosen"), [((6, 1), "fp32"), ((7, 5), "fp16"), ((8, 6), "bf16")])
def test_auto_takes_the_cards_fast_precision(monkeypatch, capability, chosen):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: capability >= (8, 0))
    assert choose_precision("auto", CUDA) == chosen


@pytest.mark.parametrize(("fraction", "free"), [(1.0, 45), (0.6, 23)])
def test_free_memory_counts_torchs_idle_blocks_and_its_cap(monkeypatch, fraction, free):
    """Of 80, others hold 10, and torch has reserved 30, of which it uses 25."""
    answers = {"mem_get_info": (40, 80), "memory_reserved": 30, "memory_allocated": 25}
    for name, answer in (answers | {"get_per_process_memory_fraction": fraction}).items():
        monkeypatch.setattr(torch.cuda, name, lambda device, answer=answer: answer)
    assert Compute(World(device=CUDA), torch.bfloat16, 8192, False, "auto").free_bytes() == free
