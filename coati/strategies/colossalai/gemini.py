"""Gemini: trainable weights, gradients, masters and Adam's state all in sharded chunks. Half precision only."""

import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from coati.deferred import load
from coati.distributed.world import World
from coati.errors import UserError
from coati.strategies.base import Strategy
from coati.strategies.colossalai.compat import Scaling, import_zero, mend_gemini
from coati.strategies.compute import StrategyOptions
from coati.strategies.loading import Skeleton
from coati.strategies.precision import bucket_size, buffers_kept, has_instructions
from coati.strategies.sharded import Root, ShardedTrainingEngine
from coati.strategies.spec import ModelSpec, OptimizerConfig
from coati.strategies.training import MOMENTS, TrainingEngine, set_lr

NO_FP32 = "--strategy colossalai_gemini has no fp32. Set --precision to auto, bf16 or fp16."


class ChunkAdamW(torch.optim.AdamW):
    """Gemini's own Adam classes compile CUDA extensions. This one takes their half-precision gradients as they do."""

    def step(self, closure: None = None, div_scale: float = -1) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for master in group["params"]:
                master.grad = master.grad.float().div_(abs(div_scale))  # -1 stands for 1
        super().step()


class GeminiEngine(ShardedTrainingEngine):
    def start(self, zero: ModuleType, exact: Callable[[str], Tensor]) -> None:
        world, self.skeleton = self.world, Skeleton(self.module)

        class LoadingGeminiDDP(zero.GeminiDDP):  # type: ignore[name-defined]
            def _preprocess_param(self, weight: nn.Parameter) -> None:
                """Read each weight just before it goes into its chunk."""
                load([weight], world.device, self.mixed_precision)
                super()._preprocess_param(weight)

        size = -(-bucket_size(self.module) // world.size) * world.size
        with buffers_kept(self.module, world.device):
            self.root = wrapped = LoadingGeminiDDP(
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
        real, fake = self.optimizer.id_to_real_params, self.optimizer.id_to_fake_params
        self.shards = {id(real[number]): shard for number, shard in fake.items()}  # of the weights with a part here
        for name in self.trainable:
            self.set_weight(name, exact(name))

    def set_weight(self, name: str, whole: Tensor) -> None:
        if (shard := self.shards.get(id(self.trainable[name]))) is not None:
            masters = self.optimizer.param_to_chunk16[shard].paired_chunk.payload
            masters[slice(*self.optimizer.param_to_range[shard])] = whole.flatten()[self._span(name)]

    def moments(self, name: str) -> dict[str, Tensor]:
        weight, states = self.trainable[name], self.optimizer.optim.state
        moments = torch.zeros(len(MOMENTS), weight.numel(), device=self.world.device)
        if (shard := self.shards.get(id(weight))) is not None:
            moments[:, self._span(name)] = torch.stack([states[shard][key] for key in MOMENTS])
        torch.distributed.all_reduce(moments.view(torch.int32))  # as integers, so that -0.0 stays
        step = next((state["step"] for state in states.values()), torch.zeros(()))
        return {key: flat.view(weight.shape) for key, flat in zip(MOMENTS, moments, strict=True)} | {"step": step}

    def set_moment(self, name: str, key: str, whole: Tensor) -> None:
        shard = self.shards.get(id(self.trainable[name]))
        if shard is not None and (stored := self.optimizer.optim.state[shard].get(key)) is not None:
            stored.copy_(whole.flatten()[self._span(name)] if key in MOMENTS else whole)

    def _span(self, name: str) -> slice:
        """The part of a flattened weight that is on this rank."""
        chunk = self.chunks.get_chunk(weight := self.trainable[name])
        offset = chunk.tensors_info[weight].offset
        return slice(max(0, chunk.shard_begin - offset), chunk.shard_end - offset)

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
    name, compiles = "colossalai_gemini", False

    def __init__(self, world: World, options: StrategyOptions) -> None:
        if options.precision == "fp32":
            raise UserError(NO_FP32)
        if options.precision == "auto":
            is_old_gpu = world.device.type == "cuda" and not has_instructions("bf16", world.device)
            options = replace(options, precision="fp16" if is_old_gpu else "bf16")
        super().__init__(world, options)
        self.zero = import_zero(world.device)
        mend_gemini(world.device.type)

    def wrap(self, model: ModelSpec, optimizer: OptimizerConfig) -> TrainingEngine:
        self.world.require_process_group()
        module, exact = self.build_deferred(model)
        engine = GeminiEngine(module, self.compute, optimizer)
        engine.start(self.zero, exact)
        return engine
