"""The compute type of a run, and the loss scale that fp16 needs."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from coati.distributed.world import World

log = logging.getLogger(__name__)

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def has_instructions(precision: str, device: torch.device) -> bool:
    """Whether the processor computes in this precision, as opposed to emulating it."""
    if precision == "fp32":
        return True
    if device.type == "cuda":
        return precision == "fp16" or torch.cuda.is_bf16_supported(including_emulation=False)
    capabilities: dict[str, object] = getattr(torch.cpu, "get_capabilities", dict)()
    return any(capabilities.get(name) for name in (f"avx512_{precision}", f"amx_{precision}"))


def choose_precision(asked: str, device: torch.device) -> str:
    if asked == "auto":
        if has_instructions("bf16", device):
            return "bf16"
        if device.type == "cuda" and torch.cuda.get_device_capability(device) >= (7, 0):  # a T4 or a V100
            log.info("This GPU has no bf16, so it computes in fp16. If losses are not finite, set --precision fp32.")
            return "fp16"
        return "fp32"
    if not has_instructions(asked, device):
        log.warning("This processor has no fast %s instructions; --precision fp32 may be far faster.", asked)
    return asked


@contextmanager
def buffers_kept(module: nn.Module, device: torch.device) -> Iterator[None]:
    """Undo an engine's rounding of the buffers. Rounded rotary frequencies would shift every position."""
    kept = [
        (part, name, buffer.clone()) for part in module.modules() for name, buffer in part.named_buffers(recurse=False)
    ]
    yield
    for part, name, buffer in kept:
        setattr(part, name, buffer.to(device))


def bucket_size(module: nn.Module) -> int:
    return bucket_for(sum(weight.numel() for weight in module.parameters() if weight.requires_grad))


def bucket_for(trainable: int) -> int:
    """How many values an engine should send at once: enough to fill a link, but never much of the model."""
    return min(2**25, max(2**10, trainable // 16))


def squared_norm(tensors: Iterable[Tensor]) -> float:
    """Long tensors go in pieces, because a CPU's fp32 sum of millions of squares drifts."""
    norms = [
        torch.linalg.vector_norm(piece, dtype=torch.float32)
        for tensor in tensors
        for piece in (tensor.flatten().split(2**16) if tensor.is_cpu else [tensor])
    ]
    return torch.stack(norms).double().square().sum().item() if norms else 0.0


def sharded_norm(shards: Iterable[Tensor], world: World) -> float:
    return sum(world.gather(squared_norm(shards))) ** 0.5


class LossScale:
    """Keeps small fp16 gradients from vanishing. In other precisions it stays 1."""

    GROWTH_INTERVAL = 500

    def __init__(self, dtype: torch.dtype) -> None:
        self.dynamic = dtype == torch.float16
        self.value = 2.0**14 if self.dynamic else 1.0
        self.clean_steps = 0

    def shrink(self) -> bool:
        """Halve the scale after an overflow. False if it is as low as it goes."""
        if self.value <= 1:
            return False
        self.value /= 2
        self.clean_steps = 0
        return True

    def count_clean_step(self) -> None:
        self.clean_steps += 1
        if self.dynamic and self.clean_steps % self.GROWTH_INTERVAL == 0:
            self.value *= 2
