"""ZeRO-2: whole weights on every rank; gradients, fp32 masters and Adam's state in shards."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from types import ModuleType

from torch import Tensor

from coati.distributed.world import World
from coati.strategies.base import Strategy
from coati.strategies.colossalai.compat import Scaling, import_zero
from coati.strategies.compute import StrategyOptions
from coati.strategies.precision import bucket_size
from coati.strategies.spec import ModelSpec, OptimizerConfig
from coati.strategies.training import TrainingEngine, set_lr


class Zero2Engine(TrainingEngine):
    reduces_every_pass = True

    def start(self, zero: ModuleType, exact: Callable[[str], Tensor]) -> None:
        self.optimizer = zero.LowLevelZeroOptimizer(
            self.adamw(),
            partition_grad=True,
            cpu_offload=self.compute.offload,
            reduce_bucket_size=bucket_size(self.module),
        )
        self.optimizer.mixed_precision_mixin = self.scaling = Scaling(self, self._gradient_shards)
        for name in self.trainable:
            self.set_weight(name, exact(name))

    def master(self, name: str) -> Tensor:
        return self.optimizer.working_to_master_param[id(self.trainable[name])]

    def whole(self, name: str, part: Tensor) -> Tensor:
        weight = self.trainable[name]
        return self.world.concatenate(part)[: weight.numel()].view(weight.shape)

    def part(self, name: str, whole: Tensor) -> Tensor:
        return self.world.slice(whole)

    def _gradient_shards(self) -> Iterator[Tensor]:
        for group in range(self.optimizer.num_param_groups):
            yield from self.optimizer.get_working_grads_by_group_id(group)

    def backward(self, loss: Tensor) -> None:
        self.optimizer.backward(loss)
        # A shard is a view, which would keep the whole gradient that it was cut from alive.
        for shard in self._gradient_shards():
            if shard.untyped_storage().nbytes() > shard.nbytes:
                shard.data = shard.data.clone()

    def update(self, lr: float) -> float:
        set_lr(self.optimizer, lr)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return self.scaling.norm

    def named_weights(self) -> Iterator[tuple[str, Tensor]]:
        return ((name, self.whole(name, self.master(name))) for name in self.trainable)


class Zero2Strategy(Strategy):
    name = "colossalai_zero2"

    def __init__(self, world: World, options: StrategyOptions) -> None:
        super().__init__(world, options)
        self.zero = import_zero(world.device)

    def wrap(self, model: ModelSpec, optimizer: OptimizerConfig) -> TrainingEngine:
        self.world.require_process_group()
        module, exact = self.build_rounded(model)
        engine = Zero2Engine(module, self.compute, optimizer)
        engine.start(self.zero, exact)
        return engine


class Zero2CpuStrategy(Zero2Strategy):
    name = "colossalai_zero2_cpu"

    def __init__(self, world: World, options: StrategyOptions) -> None:
        super().__init__(world, replace(options, offload=True))
