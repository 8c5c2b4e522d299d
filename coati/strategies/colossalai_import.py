"""Import ColossalAI 0.5.0 beside today's torch and transformers, with or without a GPU."""

import importlib
import importlib.metadata
import importlib.util
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from types import ModuleType
from typing import Any

import torch

from coati.errors import UserError

VERSION = "0.5.0"
INSTALL = f"pip install einops && pip install --no-deps colossalai=={VERSION}"


def import_zero(device: torch.device) -> ModuleType:
    """`colossalai.zero`, set up to run on `device`."""
    try:
        found = importlib.metadata.version("colossalai")
        importlib.metadata.version("einops")
    except importlib.metadata.PackageNotFoundError:
        raise UserError(f"This --strategy needs ColossalAI. Install it with: {INSTALL}") from None
    if found != VERSION:
        raise UserError(f"This --strategy needs ColossalAI {VERSION}, not {found}. Install it with: {INSTALL}")
    importlib.import_module("peft")  # first, or it would take the placeholder for the real bitsandbytes
    with _placeholders("galore_torch", "bitsandbytes"), warnings.catch_warnings():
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
def _placeholders(*packages: str) -> Iterator[None]:
    submodules = {"galore_torch": [], "bitsandbytes": ["optim", "optim.optimizer"]}
    missing = [package for package in packages if importlib.util.find_spec(package) is None]
    names = [name for package in missing for name in (package, *(f"{package}.{sub}" for sub in submodules[package]))]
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
