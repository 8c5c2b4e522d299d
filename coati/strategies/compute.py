"""What a user asks of a strategy, and what that comes to in this process."""

import importlib.metadata
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import psutil
import torch

from coati.distributed.world import World
from coati.errors import UserError


@dataclass(frozen=True)
class StrategyOptions:
    """The flags of the same names."""

    precision: str = "auto"
    micro_batch_tokens: int | None = None
    offload: bool = False
    frozen_models: str = "replicate"
    generation: str = "auto"
    quantize: str | None = None


@dataclass(frozen=True)
class Compute:
    world: World
    dtype: torch.dtype
    micro_batch_tokens: int
    offload: bool
    generation: str

    def autocast(self) -> AbstractContextManager[Any]:
        return nullcontext() if self.dtype == torch.float32 else torch.autocast(self.world.device.type, self.dtype)

    def free_bytes(self) -> int:
        """The memory that this rank may still take on its device."""
        device = self.world.device
        if device.type != "cuda":
            return psutil.virtual_memory().available // self.world.local_size
        (free, total), allocated = torch.cuda.mem_get_info(device), torch.cuda.memory_allocated(device)
        cap = int(total * torch.cuda.get_per_process_memory_fraction(device))
        return min(free + torch.cuda.memory_reserved(device), cap) - allocated


def token_budget(asked: int | None, device: torch.device) -> int:
    return asked or (8192 if device.type == "cuda" else 2048)


def require(package: str, series: str, install: str) -> None:
    """An engine's workarounds hold only for the versions that they were checked against."""
    try:
        found = importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        raise UserError(f"This --strategy needs {package}. Install it with: {install}") from None
    if series and not f"{found}.".startswith(f"{series}."):
        raise UserError(f"This --strategy needs {package} {series}, not {found}. Install it with: {install}")
