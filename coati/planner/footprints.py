"""What each strategy keeps on a device, as arithmetic. benchmarks/memory.py holds it against real tensors."""

from dataclasses import dataclass, replace
from functools import cached_property

from coati.errors import UserError
from coati.strategies import Strategy
from coati.strategies.colossalai.gemini import NO_FP32
from coati.strategies.compute import Compute
from coati.strategies.precision import bucket_for


@dataclass(frozen=True)
class Weights:
    """A model's parameters, as counts of values."""

    tensors: tuple[int, ...]  # each trainable one, in order
    frozen: int
    block: int  # in the largest block
    outside: int  # in no block: embeddings and heads
    fixed_bytes: int  # buffers and quantized weights, which are neither rounded nor sharded

    @cached_property
    def trainable(self) -> int:
        return sum(self.tensors)

    @cached_property
    def largest(self) -> int:
        return max(self.tensors, default=0)


@dataclass(frozen=True)
class Footprint:
    """Bytes on each rank. The first three are on its device at the end of a backward pass."""

    weights: float = 0  # with their fp32 masters
    gradients: float = 0  # with communication buffers
    optimizer: float = 0
    host: float = 0  # offloaded
    standing: float = 0  # the part of `gradients` that is kept between steps too
    gathered: float = 0  # weights that are brought in for the time of a pass
    reducing: float = 0  # gradients on their way into `gradients`
    stepping: float = 0  # copies that the optimizer's step makes
    in_fp32: bool = False  # passes read the fp32 weights, and autocast rounds them
    sharded: bool = False  # no rank has the whole weights

    @property
    def resting(self) -> float:
        """Between steps."""
        return self.weights + self.optimizer + self.standing


def trained(model: Weights, compute: Compute, strategy: type[Strategy]) -> Footprint:
    """A strategy from a plug-in counts as the built-in one that it subclasses, or else as a whole copy."""
    names = (getattr(kind, "name", "") for kind in strategy.__mro__)
    return next((_BY_STRATEGY[name] for name in names if name in _BY_STRATEGY), naive)(model, compute)


def naive(model: Weights, compute: Compute) -> Footprint:
    exact = 4 * model.trainable
    weights = exact + compute.dtype.itemsize * model.frozen + model.fixed_bytes
    whole = Footprint(weights, exact, 2 * exact, reducing=4 * model.largest, in_fp32=True)
    return replace(whole, optimizer=0, host=4 * exact) if compute.offload else whole


def ddp(model: Weights, compute: Compute) -> Footprint:
    """The buckets always stay, and the passes before a step's last add their gradients up beside them."""
    whole = naive(model, compute)
    return replace(whole, gradients=2 * whole.gradients, standing=whole.gradients)


def fsdp(model: Weights, compute: Compute) -> Footprint:
    size, exact = compute.dtype.itemsize, 4 * model.trainable / compute.world.size
    shards = exact + size * model.frozen / compute.world.size
    unit = min(model.trainable, max(model.block, model.outside))  # its gradient is reduced whole, from an fp32 copy
    passing = Footprint(model.fixed_bytes, gathered=_gathered(model, size), reducing=(size + 4) * unit, sharded=True)
    if compute.offload:
        return replace(passing, host=shards + 3 * exact)
    return replace(passing, weights=shards + model.fixed_bytes, gradients=exact, optimizer=2 * exact)


def colossalai_zero2(model: Weights, compute: Compute) -> Footprint:
    size, share = compute.dtype.itemsize, model.trainable / compute.world.size
    reducing = 3 * size * max(model.largest, bucket_for(model.trainable))  # a bucket, flat, and in shards
    working = Footprint(_whole(model, size), size * share, reducing=reducing)
    return _with_masters(working, share, compute)


def colossalai_zero2_cpu(model: Weights, compute: Compute) -> Footprint:
    return colossalai_zero2(model, replace(compute, offload=True))


def colossalai_gemini(model: Weights, compute: Compute) -> Footprint:
    size, ranks = compute.dtype.itemsize, compute.world.size
    if size == 4:
        raise UserError(NO_FP32)
    chunks, first_rank = _chunks(model, ranks)
    share, chunk = sum(chunks) / ranks, size * max(chunks)
    weights = size * (share + model.frozen) + model.fixed_bytes
    gradients = 0 if compute.offload else size * share
    working = Footprint(weights, gradients, standing=gradients, gathered=2 * chunk, reducing=2 * chunk, sharded=True)
    whole = _with_masters(working, share, compute)
    return whole if compute.offload else replace(whole, optimizer=8 * first_rank)


def deepspeed_zero1(model: Weights, compute: Compute) -> Footprint:
    size, share, bucket = compute.dtype.itemsize, model.trainable / compute.world.size, bucket_for(model.trainable)
    working = Footprint(_whole(model, size), size * (model.trainable + bucket), reducing=size * model.largest)
    return _with_masters(working, share, compute)


def deepspeed_zero2(model: Weights, compute: Compute) -> Footprint:
    size, share, bucket = compute.dtype.itemsize, model.trainable / compute.world.size, bucket_for(model.trainable)
    gradients, reducing = 0 if compute.offload else size * share, size * (bucket + 2 * model.largest)
    flat = gradients  # the step first joins them into one tensor
    return _with_masters(Footprint(_whole(model, size), gradients, reducing=reducing, stepping=flat), share, compute)


def deepspeed_zero3(model: Weights, compute: Compute) -> Footprint:
    size, share, bucket = compute.dtype.itemsize, model.trainable / compute.world.size, bucket_for(model.trainable)
    weights = size * (share + model.frozen / compute.world.size) + model.fixed_bytes
    gradients = size * (bucket + (0 if compute.offload else share))
    gathered, reducing = size * (max(model.block, model.outside) + 2 * bucket), 2 * size * model.largest
    working = Footprint(weights, gradients, standing=gradients, gathered=gathered, reducing=reducing, sharded=True)
    whole = _with_masters(replace(working, stepping=gradients), share, compute)
    # In fp32 the shards are their own masters.
    return replace(whole, weights=weights) if size == 4 else whole


def frozen(model: Weights, compute: Compute, placement: str) -> Footprint:
    size = compute.dtype.itemsize
    if placement == "shard":
        shards = size * model.frozen / compute.world.size + model.fixed_bytes
        return Footprint(shards, gathered=_gathered(model, size), sharded=True)
    whole = _whole(model, size)
    return Footprint(host=whole, gathered=whole) if placement == "offload" else Footprint(whole)


def _whole(model: Weights, size: int) -> int:
    return size * (model.trainable + model.frozen) + model.fixed_bytes


def _gathered(model: Weights, size: int) -> int:
    """FSDP holds the embeddings throughout, a block with the buffer that it came in, and the next block."""
    return size * (model.outside + 3 * model.block)


def _with_masters(working: Footprint, share: float, compute: Compute) -> Footprint:
    """ZeRO steps fp32 masters of a rank's share of the weights, with an fp32 copy of their gradients."""
    if compute.offload:
        return replace(working, host=16 * share)
    stepping = working.stepping + 4 * share * (compute.dtype.itemsize < 4)
    return replace(working, weights=working.weights + 4 * share, optimizer=8 * share, stepping=stepping)


def _chunks(model: Weights, ranks: int) -> tuple[list[int], int]:
    """The sizes of Gemini's chunks, and the values in the first rank's shards: unused ends fall to the last ranks."""
    bucket, sizes, used = bucket_for(model.trainable), list[int](), list[int]()
    for tensor in model.tensors:
        if not sizes or used[-1] + tensor > sizes[-1]:
            sizes.append(-(-max(tensor, bucket) // ranks) * ranks)
            used.append(0)
        used[-1] += tensor
    return sizes, sum(min(size // ranks, values) for size, values in zip(sizes, used, strict=True))


_BY_STRATEGY = {
    "ddp": ddp,
    "accelerate": ddp,
    "fsdp": fsdp,
    "colossalai_zero2": colossalai_zero2,
    "colossalai_zero2_cpu": colossalai_zero2_cpu,
    "colossalai_gemini": colossalai_gemini,
    "deepspeed_zero1": deepspeed_zero1,
    "deepspeed_zero2": deepspeed_zero2,
    "deepspeed_zero3": deepspeed_zero3,
}
