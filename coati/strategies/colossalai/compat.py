"""Import ColossalAI 0.5.0 beside today's torch and transformers, with or without a GPU."""

import importlib
import importlib.util
import inspect
import math
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from coati.strategies.compute import require
from coati.strategies.precision import sharded_norm
from coati.strategies.training import TrainingEngine

VERSION = "0.5.0"
INSTALL = f"pip install einops && pip install --no-deps colossalai=={VERSION}"


def import_zero(device: torch.device) -> ModuleType:
    """`colossalai.zero`, set up to run on `device`."""
    require("colossalai", VERSION, INSTALL)
    require("einops", "", INSTALL)
    importlib.import_module("peft")  # first, or it would take the placeholder for the real bitsandbytes
    with _placeholders(), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about optional CUDA extensions, which ZeRO does not use
        zero = importlib.import_module("colossalai.zero")
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+_tensor` is deprecated", FutureWarning)  # its calls
    _set_accelerator(device)
    return zero


class _Placeholder(ModuleType):
    """Stands in for a package that ColossalAI imports only to define optimizers that coati never uses."""

    def __getattr__(self, name: str) -> type:
        if name.startswith("__"):
            raise AttributeError(name)
        return type(name, (), {})


@contextmanager
def _placeholders() -> Iterator[None]:
    imported = ("galore_torch", "bitsandbytes", "bitsandbytes.optim", "bitsandbytes.optim.optimizer")
    names = [name for name in imported if importlib.util.find_spec(name.partition(".")[0]) is None]
    sys.modules.update({name: _Placeholder(name) for name in names})
    try:
        yield
    finally:
        for name in names:
            del sys.modules[name]


def _set_accelerator(device: torch.device) -> None:
    from colossalai.accelerator import CpuAccelerator, set_accelerator

    class StreamlessCpu(CpuAccelerator):
        """ZeRO insists on an accelerator named "cuda" that has streams. Its logic needs neither."""

        def __init__(self) -> None:
            super().__init__()
            self._name = "cuda"

        def device_count(self) -> int:
            return 1

        def Stream(self) -> None: ...

        def current_stream(self) -> None: ...

        def stream(self, stream: None) -> Any:
            return nullcontext()

    set_accelerator("cuda" if device.type == "cuda" else StreamlessCpu())


@cache
def mend_gemini(device_type: str) -> None:
    from colossalai.zero.gemini.chunk import Chunk, ChunkManager
    from colossalai.zero.gemini.gemini_mgr import GeminiManager

    # It remembers which chunks to release at the n-th operation of a pass. Our passes differ, and ranks would deadlock.
    GeminiManager._get_layout_info = inspect.unwrap(GeminiManager._get_layout_info)
    warnings.filterwarnings("ignore", "TypedStorage is deprecated")
    if device_type == "cuda":
        return
    # It moves chunks between "cuda" and "cpu". Where both are the CPU, they must stay on the "cuda" side.
    close = Chunk.close_chunk

    def close_in_place(chunk: Any) -> None:
        close(chunk)
        if chunk.cpu_shard is not None:
            chunk.cuda_shard, chunk.cpu_shard = chunk.cpu_shard, None

    Chunk.close_chunk = close_in_place
    ChunkManager.move_chunk = lambda *arguments, **options: None


class Scaling:
    """Takes the place of ColossalAI's mixed-precision mixin, so that all strategies scale, clip and skip alike."""

    def __init__(self, engine: TrainingEngine, gradient_shards: Callable[[], Iterable[Tensor]]) -> None:
        self.engine = engine
        self.gradient_shards = gradient_shards
        self.norm = math.nan

    def should_skip_step(self) -> bool:
        self.norm = sharded_norm(self.gradient_shards(), self.engine.world)
        return not math.isfinite(self.norm)

    def get_grad_div_scale(self) -> float:
        return self.engine.divisor(self.norm)

    def pre_backward(self, loss: Tensor) -> Tensor:
        return loss

    def pre_zero_grad(self) -> None: ...
