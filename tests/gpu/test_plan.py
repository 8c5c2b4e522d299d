"""The peak that `coati plan` gives, against that of torch's CUDA allocator."""

import gc

import pytest
import torch

from coati.config.bench import BenchConfig
from coati.distributed.world import World
from coati.planner import jobs
from coati.planner.jobs import device_memory
from coati.tools.bench import bench
from tests.support.peaks import SET_UPS, planned_run

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

SIZES = {"width": 1024, "layers": 12, "vocabulary": 50304, "length": 1024, "reply": 128}


@pytest.mark.parametrize("name", SET_UPS)
def test_the_peak_is_within_15_percent(name, tiny, tmp_path):
    world = World.alone()
    plan, train = planned_run(SET_UPS[name], tiny, tmp_path, world, device_memory(world), "bf16", **SIZES)
    if not plan.fits:
        pytest.skip(f"needs {plan.peak / 2**30:.0f} GiB")
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    train(lambda: None)
    measured, reserved = torch.cuda.max_memory_allocated() - before, torch.cuda.max_memory_reserved()
    sizes = f"measured {measured / 2**30:.2f} GiB | reserved {reserved / 2**30:.2f} GiB"
    print(f"\npeak | {name} | {sizes} | plan {plan.peak / measured - 1:+.1%}")
    assert plan.peak == pytest.approx(measured, rel=0.15)


@pytest.mark.parametrize(("shape", "gib"), [("llama-1b", 12), ("llama-7b", 48)])
def test_ppo_with_lora_fits(shape, gib, monkeypatch):
    total = torch.cuda.get_device_properties(0).total_memory / 2**30
    if total < gib:
        pytest.skip(f"needs a card of {gib} GiB")
    monkeypatch.setattr(jobs, "device_memory", lambda world: gib * 2**30)
    config = BenchConfig(workload="gpu-1b", shape=shape, lora_rank=8, iterations=1, compile=False)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    torch.cuda.set_per_process_memory_fraction(gib / total)
    try:
        assert bench(config)["peak_memory_gib"] < gib
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
