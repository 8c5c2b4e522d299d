"""torch's FSDP2: weights, gradients and Adam's state all in shards."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor

from coati.strategies.base import Strategy
from coati.strategies.compute import Compute
from coati.strategies.loading import WeightStream
from coati.strategies.naive import NaiveEngine
from coati.strategies.precision import sharded_norm
from coati.strategies.sharded import ShardedTrainingEngine, fully_sharded
from coati.strategies.spec import ModelSpec, OptimizerConfig
from coati.strategies.training import TrainingEngine


class FSDPEngine(ShardedTrainingEngine, NaiveEngine):
    """The plain optimizer step, on parameters that are DTensors."""

    def __init__(self, stream: WeightStream, compute: Compute, config: OptimizerConfig) -> None:
        self.root, self.skeleton = fully_sharded(stream, compute, compute.offload), stream.skeleton
        super().__init__(stream.module, replace(compute, offload=False), config)  # FSDP has offloaded the shards

    def take_up_weights(self) -> None:
        """There is nothing to do: the shards are the masters, and Adam's state is made as it is set."""

    def gradient_norm(self, gradients: list[Any]) -> float:
        return sharded_norm((gradient.to_local() for gradient in gradients), self.world)

    def gather(self, weights: Mapping[str, Any]) -> Iterator[tuple[str, Tensor]]:
        return ((name, self.whole(name, weight)) for name, weight in weights.items())

    def whole(self, name: str, part: Any) -> Tensor:
        return part.detach().to(self.world.device).full_tensor()

    def part(self, name: str, whole: Tensor) -> Tensor:
        from torch.distributed.tensor import distribute_tensor

        shard: Any = self.master(name)
        return distribute_tensor(whole, shard.device_mesh, shard.placements, src_data_rank=None)


class FSDPStrategy(Strategy):
    name = "fsdp"
    loads_once = True

    def wrap(self, model: ModelSpec, optimizer: OptimizerConfig) -> TrainingEngine:
        return FSDPEngine(WeightStream(model, self.compute), self.compute, optimizer)
