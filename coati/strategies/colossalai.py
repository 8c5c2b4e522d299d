"""ColossalAI's ZeRO-2: whole weights on every rank; gradients, fp32 masters and Adam's state in shards."""

from collections.abc import Iterator
from types import ModuleType

import torch
import torch.distributed as dist
from torch import Tensor, nn

from coati.distributed import World
from coati.spec import ModelSpec, OptimizerConfig
from coati.strategies.base import Strategy
from coati.strategies.colossalai_import import import_zero
from coati.strategies.engine import Compute, TrainingEngine
from coati.strategies.precision import cast, squared_norm


class _GradientDivisor:
    """Takes the place of ColossalAI's mixed-precision mixin, so that all strategies scale and clip alike."""

    value = 1.0

    def get_grad_div_scale(self) -> float:
        return self.value

    def pre_backward(self, loss: Tensor) -> Tensor:
        return loss

    def should_skip_step(self) -> bool:
        return False

    def pre_zero_grad(self) -> None: ...


class Zero2Engine(TrainingEngine):
    def __init__(self, module: nn.Module, compute: Compute, config: OptimizerConfig, zero: ModuleType) -> None:
        super().__init__(module, compute, config)
        exact = {weight: self._shard(weight) for weight in self.trainable.values()}
        cast(self.trainable.values(), compute.dtype)
        self.optimizer = zero.LowLevelZeroOptimizer(
            self.adamw(), partition_grad=True, overlap_communication=False, reduce_bucket_size=12 * 2**20
        )
        self.optimizer.mixed_precision_mixin = self.divisor = _GradientDivisor()
        # ColossalAI makes its masters from the rounded weights, which would lose their low bits for good.
        for weight, shard in exact.items():
            self._master(weight).copy_(shard)

    def _shard(self, weight: Tensor) -> Tensor:
        flat = nn.functional.pad(weight.detach().flatten(), (0, -weight.numel() % self.world.size))
        return flat.chunk(self.world.size)[self.world.rank].clone()

    def _master(self, weight: Tensor) -> Tensor:
        return self.optimizer.working_to_master_param[id(weight)]

    def passes_needed(self, micro_batches: int) -> int:
        return max(1, *self.world.gather(micro_batches))  # every backward pass communicates

    def backward(self, loss: Tensor) -> None:
        self.optimizer.backward(loss)

    def gradient_norm(self) -> float:
        groups = range(self.optimizer.num_param_groups)
        total = squared_norm(shard for group in groups for shard in self.optimizer.get_working_grads_by_group_id(group))
        dist.all_reduce(total)
        return total.sqrt().item()

    def update(self, lr: float, divisor: float) -> None:
        self.divisor.value = divisor
        for group in self.optimizer.param_groups:
            group["lr"] = lr
        self.optimizer.step()

    def zero_grad(self) -> None:
        self.optimizer.zero_grad()

    def named_weights(self) -> Iterator[tuple[str, Tensor]]:
        for name, weight in self.trainable.items():
            master = self._master(weight)
            shards = [torch.empty_like(master) for _ in range(self.world.size)]
            dist.all_gather(shards, master)
            yield name, torch.cat(shards)[: weight.numel()].view(weight.shape)


class ColossalAIZero2Strategy(Strategy):
    name = "colossalai_zero2"

    def __init__(self, world: World, precision: str = "auto", micro_batch_tokens: int | None = None) -> None:
        super().__init__(world, precision, micro_batch_tokens)
        self.zero = import_zero(world.device)

    def wrap(self, module: nn.Module, model: ModelSpec, optimizer: OptimizerConfig) -> TrainingEngine:
        self.world.require_process_group()
        return Zero2Engine(module, self.compute, optimizer, self.zero)
