"""The plan's peak against that of torch's CPU allocator. tests/gpu runs the same set-ups on larger models."""

import gc
from itertools import accumulate

import pytest
import torch
from torch.profiler import profile, record_function

from coati.distributed.world import World
from tests.support.peaks import SET_UPS, planned_run

SIZES = {"width": 64, "layers": 4, "vocabulary": 1024, "length": 64, "reply": 4}


def peak_of_second_step(train):
    """Not of the whole run, because on a CPU the copies that loading and saving make would count too."""

    def mark():
        with record_function("stepped"):
            pass

    gc.collect()  # or an earlier test's tensors are freed within the count
    # oneDNN's scratch space differs between processors.
    with torch.backends.mkldnn.flags(enabled=False), profile(profile_memory=True) as profiled:
        train(mark)
    events = sorted(profiled.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    events = [event for event in events if event.name() in ("[memory]", "stepped")]
    start, end = (index for index, event in enumerate(events) if event.name() == "stepped")
    return max(list(accumulate(event.nbytes() for event in events))[start:end])


@pytest.mark.parametrize(("name", "precision"), [*((name, "bf16") for name in SET_UPS), ("sft", "fp32")])
def test_the_peak_is_within_15_percent(name, precision, tiny, tmp_path):
    plan, train = planned_run(SET_UPS[name], tiny, tmp_path, World(), 2**34, precision, **SIZES)
    measured = peak_of_second_step(train)
    print(f"\npeak | {name} | {precision} | measured {measured / 2**20:.2f} MiB | plan {plan.peak / measured - 1:+.1%}")
    assert plan.peak == pytest.approx(measured, rel=0.15)
