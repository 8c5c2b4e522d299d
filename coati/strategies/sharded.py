"""What FSDP, ZeRO-3 and Gemini have in common: no rank holds the whole weights."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from coati.strategies.compiling import compile_blocks, survive_later_failures
from coati.strategies.compute import Compute
from coati.strategies.engine import Engine
from coati.strategies.loading import Skeleton, WeightStream, move_buffers
from coati.strategies.shortage import among_collectives
from coati.strategies.training import TrainingEngine

log = logging.getLogger(__name__)

T = TypeVar("T")


class Root(nn.Module):
    """What an engine wraps, so that any work on the module, decoding too, happens inside the wrapped `forward`."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.inner = module

    def forward(self, work: Callable[[], Tensor]) -> Tensor:
        return work()


class ShardedEngine(Engine):
    sharded = True
    root: Callable[[Callable[[], Tensor]], Tensor]  # a `Root`, wrapped

    def run(self, work: Callable[[nn.Module], T]) -> T:
        results: list[Any] = []

        def inside() -> Tensor:
            results.append(Engine.run(self, work))
            # A copy, because FSDP warns of a view that its backward hook could be lost.
            return results[0].clone() if isinstance(results[0], Tensor) else torch.empty(0)

        with among_collectives():
            output: Any = self.root(inside)  # with the wrapper's backward hooks on it
        return output if isinstance(results[0], Tensor) else results[0]


class ShardedTrainingEngine(ShardedEngine, TrainingEngine, ABC):
    """It decodes with a whole copy in the run's precision where that fits, and else through the shards."""

    skeleton: Skeleton

    @abstractmethod
    def gather(self, weights: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
        """These parameters whole, one at a time, the trainable ones from their fp32 masters."""

    def named_weights(self) -> Iterator[tuple[str, Tensor]]:
        return self.gather(self.trainable)

    def generate(self, decode: Callable[[nn.Module, bool], T]) -> T:
        if self.compute.generation == "sharded" or (self.compute.generation == "auto" and not self._copy_fits()):
            return super().generate(decode)
        with self._gathered(self._copy.parameters()):
            return Engine(self._copy, self.compute).generate(decode)

    @contextmanager
    def holding_features(self) -> Iterator[None]:
        """Ranks meet images at different steps, so a trained tower is whole even where the rest decodes in shards."""
        vision = getattr(self.module, "vision", None)
        if vision is None or not vision.is_trained:
            yield
            return
        whole: Any = self._copy.eval().vision
        with self._gathered(whole.tower_weights()), vision.decoding(self.world.device, whole):
            yield

    @contextmanager
    def _gathered(self, weights: Iterable[Tensor]) -> Iterator[None]:
        """Inside the block, these parameters of the copy hold the present weights."""
        wanted, shards = set(weights), dict(self.module.named_parameters())
        slots = {name: slot for name, slot in self._copy.named_parameters() if slot in wanted}
        try:
            for name, weight in self.gather({name: shards[name] for name in slots}):
                slots[name].data = weight.to(self.world.device, self.compute.dtype, copy=True)
            yield
        finally:
            for slot in slots.values():
                slot.data = slot.data.new_empty(0)

    def compile(self) -> bool:
        if compiled := super().compile():
            compile_blocks(self._copy)
            survive_later_failures(self._copy)
        return compiled

    @cached_property
    def _copy(self) -> nn.Module:
        copy = self.skeleton.empty_model().requires_grad_(False)
        move_buffers(copy, self.world.device)
        return copy

    def _copy_fits(self) -> bool:
        """Asked anew each time, because the optimizer's state appears only with the first step."""
        needed = self.skeleton.size * self.compute.dtype.itemsize
        fits = all(self.world.gather(2 * needed < self.compute.free_bytes()))  # as much again for the cache
        if not fits:
            log.info("A whole copy of the actor does not fit, so it generates through its shards.")
        return fits


def fully_sharded(stream: WeightStream, compute: Compute, offload: bool) -> nn.Module:
    """The `Root` around `stream.module`. Trainable shards stay in fp32, and are gathered in the run's precision."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard

    world, root = compute.world, Root(stream.module)
    world.require_process_group()
    options: dict[str, Any] = {
        "mesh": init_device_mesh(world.device.type, (world.size,)),
        "mp_policy": MixedPrecisionPolicy(compute.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False),
        "offload_policy": CPUOffloadPolicy(pin_memory=world.device.type == "cuda") if offload else OffloadPolicy(),
        "reshard_after_forward": True,
    }
    for part in stream.parts(torch.float32):
        fully_shard(root if part is stream.module else part, **options)
    return root
