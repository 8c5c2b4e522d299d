"""Gemini: trainable weights, gradients, masters and Adam's state all in sharded chunks. Half precision only."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import replace
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from coati.distributed import World
from coati.errors import UserError
from coati.spec import ModelSpec, OptimizerConfig
from coati.strategies.base import Strategy
from coati.strategies.colossalai.compat import import_zero, mend_gemini
from coati.strategies.colossalai.scaling import Scaling
from coati.strategies.compute import StrategyOptions
from coati.strategies.loading import Skeleton
from coati.strategies.precision import bucket_size, buffers_kept, has_instructions
from coati.strategies.sharded import Root, ShardedTrainingEngine
from coati.strategies.training import TrainingEngine, set_lr


class ChunkAdamW(torch.optim.AdamW):
    """Gemini's own Adam classes compile CUDA extensions. This one takes their half-precision gradients as they do."""

    def step(self, closure: None = None, div_scale: float = -1) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for master in group["params"]:
                master.grad = master.grad.float().div_(abs(div_scale))  # -1 stands for 1
        super().step()


class GeminiEngine(ShardedTrainingEngine):
    def start(self, zero: ModuleType, exact: Mapping[str, Tensor]) -> None:
        world, self.skeleton = self.world, Skeleton(self.module)
        size = -(-bucket_size(self.module) // world.size) * world.size
        with buffers_kept(self.module, world.device):
            self.root = wrapped = zero.GeminiDDP(
                Root(self.module),
                chunk_config_dict={world.size: {"chunk_size": size, "keep_gathered": False}},
                mixed_precision=self.compute.dtype,
                offload_optim_frac=float(self.compute.offload),
                enable_gradient_accumulation=True,
                enable_async_reduce=False,
            )
        wrapped._logger = logging.getLogger("colossalai")  # its own walks the stack in every backward pass
        self.chunks = wrapped.chunk_manager
        zero.gemini.gemini_optimizer._AVAIL_OPTIM_LIST.add(ChunkAdamW)
        self.optimizer = zero.GeminiOptimizer(self.adamw(kind=ChunkAdamW), wrapped)
        self.optimizer.mix_precision_mixin = self.scaling = Scaling(self, self._gradient_shards)
        for shard in self.optimizer.param_to_chunk16:
            shard.grad_dtype = None  # Gemini gives these fp32 parameters half-precision gradients
        for name, weight in self.trainable.items():
            chunk = self.chunks.get_chunk(weight)
            place = chunk.tensors_info[weight]
            begin, end = max(place.offset, chunk.shard_begin), min(place.end, chunk.shard_end)
            if begin < end:
                own = exact[name].flatten()[begin - place.offset : end - place.offset]
                chunk.paired_chunk.payload[begin - chunk.shard_begin : end - chunk.shard_begin] = own

    def _gradient_shards(self) -> Iterator[Tensor]:
        return (shard.grad for group in self.optimizer.param_groups for shard in group["params"])

    def backward(self, loss: Tensor) -> None:
        self.optimizer.backward(loss)

    def update(self, lr: float) -> float:
        set_lr(self.optimizer, lr)
        self.optimizer.step()
        self.chunks.accumulating_grads = False  # a skipped step leaves it on, and its gradients would stay
        return self.scaling.norm

    def gather(self, weights: Mapping[str, Any]) -> Iterator[tuple[str, Tensor]]:
        """From the masters, because Gemini's state dict is rounded to half precision."""
        current, masters = None, torch.empty(0)
        for name, weight in weights.items():
            if not weight.requires_grad:  # Gemini leaves frozen weights whole
                yield name, weight.data
                continue
            if (chunk := self.chunks.get_chunk(weight)) is not current:
                current, masters = chunk, self.world.concatenate(chunk.paired_chunk.payload)
            place = chunk.tensors_info[weight]
            yield name, masters[place.offset : place.end].view(weight.shape)


class GeminiStrategy(Strategy):
    name = "colossalai_gemini"

    def __init__(self, world: World, options: StrategyOptions) -> None:
        if options.precision == "fp32":
            raise UserError("--strategy colossalai_gemini has no fp32. Set --precision to auto, bf16 or fp16.")
        if options.precision == "auto":
            is_old_gpu = world.device.type == "cuda" and not has_instructions("bf16", world.device)
            options = replace(options, precision="fp16" if is_old_gpu else "bf16")
        super().__init__(world, options)
        self.zero = import_zero(world.device)
        mend_gemini(world.device.type)

    def wrap(self, model: ModelSpec, optimizer: OptimizerConfig) -> TrainingEngine:
        self.world.require_process_group()
        module, exact = self.build_rounded(model)
        engine = GeminiEngine(module, self.compute, optimizer)
        engine.start(self.zero, exact)
        return engine
