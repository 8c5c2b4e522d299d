"""DeepSpeed's ZeRO. Stage 1 shards the optimizer, stage 2 also the gradients, and stage 3 also the weights."""

import logging
import math
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from types import ModuleType
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from coati.batch import Row, TokenBatch
from coati.distributed.world import World
from coati.errors import UserError
from coati.strategies.base import Strategy
from coati.strategies.compute import Compute, StrategyOptions, require
from coati.strategies.loading import WeightStream
from coati.strategies.precision import bucket_size, buffers_kept
from coati.strategies.sharded import Root, ShardedTrainingEngine
from coati.strategies.spec import ModelSpec, OptimizerConfig
from coati.strategies.training import MOMENTS, TrainingEngine, fresh_moments, set_lr

SERIES = "0.20"


class DeepSpeedEngine(TrainingEngine):
    reduces_every_pass = True

    def start(self, deepspeed: ModuleType, settings: dict[str, Any], exact: Callable[[str], Tensor]) -> None:
        self.deepspeed = deepspeed
        with buffers_kept(self.module, self.world.device):
            self.engine, self.optimizer, *_ = deepspeed.initialize(
                model=Root(self.module), optimizer=self.adamw(), config=settings, dist_init_required=False
            )
        if self.compute.dtype != torch.float32:
            for name in self.trainable:
                self.set_weight(name, exact(name))

    def accumulating(self, last: bool) -> AbstractContextManager[Callable[[TokenBatch[Row]], Tensor]]:
        self.engine.set_gradient_accumulation_boundary(last)
        return nullcontext(self if self.sharded else lambda batch: self.engine(lambda: self(batch)))

    def backward(self, loss: Tensor) -> None:
        self.engine.backward(loss, scale_wrt_gas=False)

    def update(self, lr: float) -> float:
        """DeepSpeed clips, and skips a non-finite step, by itself. It is told our loss scale only for the step."""
        set_lr(self.optimizer, lr)
        is_first = not self.optimizer.state
        self.optimizer.override_loss_scale(self.loss_scale.value)
        self.engine.step()
        self.optimizer.override_loss_scale(1.0)
        if self.optimizer.overflow:
            return math.inf
        if is_first and not self.sharded:  # it maps Adam's state to the weights when only one group has any
            self.optimizer._relink_hp_params_optimizer_state()
        return float(self.engine.get_global_grad_norm()) * self.loss_scale.value

    def named_weights(self) -> Iterator[tuple[str, Tensor]]:
        return ((name, self.deepspeed.utils.safe_get_full_fp32_param(w)) for name, w in self.trainable.items())

    def set_weight(self, name: str, whole: Tensor) -> None:
        self.deepspeed.utils.safe_set_full_fp32_param(self.trainable[name], whole)

    def moments(self, name: str) -> dict[str, Tensor]:
        read, [state, *_] = self.deepspeed.utils.safe_get_full_optimizer_state, self.optimizer.state.values()
        return {key: read(self.trainable[name], key) for key in MOMENTS} | {"step": state["step"]}

    def set_moment(self, name: str, key: str, whole: Tensor) -> None:
        if key in MOMENTS:
            self._set_average(name, key, whole)
        else:
            for state in self.optimizer.state.values():  # weights are stepped together, in a few flat tensors
                state[key].copy_(whole)

    def _set_average(self, name: str, key: str, whole: Tensor) -> None:
        self.deepspeed.utils.safe_set_full_optimizer_state(self.trainable[name], whole, key)


class Zero3Engine(ShardedTrainingEngine, DeepSpeedEngine):
    # Its setters for whole tensors fail on a weight whose size the ranks do not divide.

    def set_weight(self, name: str, whole: Tensor) -> None:
        self.deepspeed.utils.safe_set_local_fp32_param(self.trainable[name], self.world.slice(whole))

    def take_up_weights(self) -> None:
        """This makes no step, which on top of reading a checkpoint would need more memory than training does."""
        zero = self.optimizer
        zero._partition_all_parameters()  # small weights stay gathered between passes, with their old values
        for number, masters in enumerate(zero.fp32_partitioned_groups_flat):
            zero._reassign_or_swap_out_partitioned_parameters(number)
            zero.state[masters] = zero.state[masters] or fresh_moments(masters)

    def _set_average(self, name: str, key: str, whole: Tensor) -> None:
        self.deepspeed.utils.safe_set_local_optimizer_state(self.trainable[name], self.world.slice(whole), key)

    def gather(self, weights: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
        for name, weight in weights.items():
            if weight.requires_grad:
                yield name, self.deepspeed.utils.safe_get_full_fp32_param(weight)
            else:
                with self.deepspeed.zero.GatheredParameters(weight):
                    whole = weight.detach().clone()
                yield name, whole


class DeepSpeedStrategy(Strategy):
    stage: ClassVar[int]

    def __init__(self, world: World, options: StrategyOptions) -> None:
        super().__init__(world, options)
        self.deepspeed = _import_deepspeed(world)
        if self.precision == "fp16" and not self.deepspeed.accelerator.get_accelerator().is_fp16_supported():
            raise UserError("DeepSpeed cannot run --precision fp16 on this processor. Choose bf16 or fp32.")

    def wrap(self, model: ModelSpec, optimizer: OptimizerConfig) -> TrainingEngine:
        module, exact = self.build_rounded(model)
        engine = DeepSpeedEngine(module, self.compute, optimizer)
        engine.start(self.deepspeed, self.settings(module, optimizer), exact)
        return engine

    def settings(self, module: nn.Module, optimizer: OptimizerConfig) -> dict[str, Any]:
        self.world.require_process_group()
        self.deepspeed.init_distributed(dist_init_required=False)
        return _settings(self.stage, bucket_size(module), self.compute, optimizer)


class DeepSpeedZero1Strategy(DeepSpeedStrategy):
    name, stage = "deepspeed_zero1", 1


class DeepSpeedZero2Strategy(DeepSpeedStrategy):
    name, stage = "deepspeed_zero2", 2


class DeepSpeedZero3Strategy(DeepSpeedStrategy):
    name, stage, loads_once, compiles = "deepspeed_zero3", 3, True, False

    def wrap(self, model: ModelSpec, optimizer: OptimizerConfig) -> TrainingEngine:
        stream = WeightStream(model, self.compute)
        settings = self.settings(stream.module, optimizer)
        for part in stream.parts(self.compute.dtype):
            self.deepspeed.zero.Init(module=part, config_dict_or_path=settings)
        engine = Zero3Engine(stream.module, self.compute, optimizer)
        engine.start(self.deepspeed, settings, stream.exact)
        engine.root, engine.skeleton = engine.engine, stream.skeleton
        return engine


def _settings(stage: int, bucket: int, compute: Compute, optimizer: OptimizerConfig) -> dict[str, Any]:
    on_gpu = compute.world.device.type == "cuda"
    zero: dict[str, Any] = {"stage": stage, "reduce_bucket_size": bucket, "overlap_comm": on_gpu and stage == 3}
    if compute.offload:
        zero["offload_optimizer"] = {"device": "cpu", "pin_memory": on_gpu}
    if stage == 3:
        zero |= {"stage3_prefetch_bucket_size": bucket, "stage3_param_persistence_threshold": min(10**5, bucket // 500)}
        zero |= {"stage3_max_live_parameters": 2 * bucket, "stage3_max_reuse_distance": 2 * bucket}
        zero["memory_efficient_linear"] = False  # it would replace torch's linear for every model in the process
    return {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 2,  # each pass says whether it is the last, but with 1 offload would not add up
        "gradient_clipping": optimizer.max_grad_norm,
        "bf16": {"enabled": compute.dtype == torch.bfloat16, "check_grad_overflow": True},
        "fp16": {"enabled": compute.dtype == torch.float16, "loss_scale": 1},
        "zero_optimization": zero,
        "zero_force_ds_cpu_optimizer": False,  # torch's fused AdamW needs no compiler
    }


def _import_deepspeed(world: World) -> ModuleType:
    require("deepspeed", SERIES, f"pip install 'deepspeed=={SERIES}.*'")
    os.environ["DS_ACCELERATOR"] = world.device.type
    os.environ.setdefault("LOCAL_RANK", str(world.device.index or 0))
    import deepspeed

    deepspeed.utils.logger.setLevel(logging.ERROR)
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # spares a minute of compiling on a CPU
    return deepspeed
