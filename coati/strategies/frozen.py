"""Frozen models: replicated, sharded or kept in host memory, under any strategy."""

from collections.abc import Sequence

import torch
from torch import Tensor

from coati.batch import Row, TokenBatch
from coati.deferred import load
from coati.strategies.compute import Compute
from coati.strategies.engine import Engine
from coati.strategies.loading import WeightStream
from coati.strategies.sharded import ShardedEngine, fully_sharded
from coati.strategies.spec import ModelSpec


class OffloadedEngine(Engine):
    """The weights visit the device only while the model scores."""

    def __init__(self, module: torch.nn.Module, compute: Compute) -> None:
        super().__init__(module, compute)
        self.host = {}
        for tensor in (*module.parameters(), *module.buffers()):
            data = tensor.data.cpu()
            tensor.data = self.host[tensor] = data.pin_memory() if self.world.device.type == "cuda" else data

    def outputs(self, batches: Sequence[TokenBatch[Row]]) -> list[Tensor]:
        try:
            for tensor, data in self.host.items():
                tensor.data = data.to(self.world.device, non_blocking=True)
            return super().outputs(batches)
        finally:
            self._return_to_host()

    def _return_to_host(self) -> None:
        for tensor, data in self.host.items():
            tensor.data = data


def frozen_engine(model: ModelSpec, compute: Compute, placement: str, loads_once: bool) -> Engine:
    if placement == "shard":
        stream = WeightStream(model, compute, frozen=True)
        engine = ShardedEngine(stream.module, compute)
        engine.root = fully_sharded(stream, compute, offload=False)
        return engine
    offloads = placement == "offload"
    if loads_once:
        stream = WeightStream(model, compute, frozen=True)
        for part in stream.parts(compute.dtype):
            if offloads:  # the device holds a block at a time
                for weight in part.parameters():
                    weight.data = weight.data.cpu()
        module = stream.module
    else:
        with compute.world.sync_errors():
            module = model.build().requires_grad_(False).eval()
            load(module.parameters(), "cpu" if offloads else compute.world.device, compute.dtype)
    return OffloadedEngine(module, compute) if offloads else Engine(module.to(compute.world.device), compute)
