"""An engine's state as whole tensors, which any strategy on any number of ranks can take up again."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import product
from typing import Any

import torch
from torch import Tensor

from coati.strategies.shortage import free_memory
from coati.strategies.training import MOMENTS, TrainingEngine, fresh_moments


def counters(engine: TrainingEngine) -> dict[str, Any]:
    return {"steps": engine.steps, "loss_scale": engine.loss_scale.value, "clean_steps": engine.loss_scale.clean_steps}


@contextmanager
def gathered_weights(engine: TrainingEngine) -> Iterator[Iterator[tuple[str, Tensor]]]:
    """Collective. A rank may take as few of the trained weights as it likes, and its error is raised on all."""
    weights = iter(engine.named_weights())
    with engine.world.sync_errors():
        try:
            yield weights
        finally:
            deque(weights, maxlen=0)  # every rank takes part in every gather


def named_state(engine: TrainingEngine) -> Iterator[tuple[str, Tensor]]:
    """Each fp32 master and Adam's state for it, one at a time. All ranks must run through it."""
    assert engine.adam is not None
    has_stepped = any(engine.world.gather(bool(engine.adam.state)))
    for name, weight in engine.named_weights():
        yield f"{name}/weight", weight
        moments = engine.moments(name) if has_stepped else fresh_moments(weight)
        yield from ((f"{name}/{key}", tensor) for key, tensor in moments.items())


def load_state(engine: TrainingEngine, saved: Mapping[str, Any], read: Callable[[str], Tensor]) -> None:
    """`saved` is what `counters` gave, and `read` gives a tensor of `named_state` on every rank."""
    with torch.no_grad():
        for name in engine.trainable:
            engine.set_weight(name, read(f"{name}/weight"))
    free_memory()
    engine.take_up_weights()
    free_memory()
    with torch.no_grad():
        for name, key in product(engine.trainable, (*MOMENTS, "step")):
            engine.set_moment(name, key, read(f"{name}/{key}"))
    engine.steps = saved["steps"]
    engine.loss_scale.value, engine.loss_scale.clean_steps = saved["loss_scale"], saved["clean_steps"]
