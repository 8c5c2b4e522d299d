"""How the actor's weights are held while it decodes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers.pytorch_utils import Conv1D

from coati.models import ActorNetwork
from coati.models.heads import VocabularyHead

LEAST_WEIGHTS = 2**19  # in a smaller layer, the call to oneDNN costs more than it saves
FEW_ROWS = range(3, 65)


@contextmanager
def rounded_into(actor: ActorNetwork, lasting: dict[str, Tensor], most_bytes: int) -> Iterator[None]:
    """`actor.rounded_once`. Copies that fit in `most_bytes` lie in `lasting`, where a graph finds them again."""
    before = {weight.data_ptr() for weight in actor.parameters()} if most_bytes else set()
    with actor.rounded_once():
        rounded = {name: each for name, each in actor.named_parameters() if before and each.data_ptr() not in before}
        if sum(weight.nbytes for weight in rounded.values()) <= most_bytes:
            for name, weight in rounded.items():
                weight.data = lasting[name].copy_(weight) if name in lasting else lasting.setdefault(name, weight.data)
        yield


def addresses(module: nn.Module) -> tuple[int, ...]:
    return tuple(tensor.data_ptr() for tensor in chain(module.parameters(), module.buffers()))


def is_compiled(module: nn.Module) -> bool:
    return any(hasattr(vars(part).get("forward"), "_torchdynamo_orig_callable") for part in module.modules())


@contextmanager
def few_row_matmuls(actor: ActorNetwork) -> Iterator[None]:
    """On a CPU in fp32, let the linear layers multiply a few rows through oneDNN."""
    has_onednn = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    suits = has_onednn and not torch.is_autocast_enabled("cpu") and not is_compiled(actor)
    layers = [layer for layer in actor.modules() if suits and _is_large_and_plain(layer)]
    try:
        for layer in layers:
            assert isinstance(layer, nn.Linear | Conv1D)
            weight = layer.weight.T.contiguous() if isinstance(layer, Conv1D) else layer.weight
            layer.forward = partial(_linear, layer.forward, weight, layer.bias)  # type: ignore[method-assign]
        yield
    finally:
        for layer in layers:
            vars(layer).pop("forward", None)


def _is_large_and_plain(layer: nn.Module) -> bool:
    if type(layer) not in (nn.Linear, Conv1D, VocabularyHead) or "forward" in vars(layer):
        return False
    weight = layer.weight
    is_fp32 = type(weight) is nn.Parameter and weight.is_cpu and weight.dtype == torch.float32
    return is_fp32 and isinstance(weight, Tensor) and weight.numel() >= LEAST_WEIGHTS


def _linear(plain: Callable[[Tensor], Tensor], weight: Tensor, bias: Tensor | None, hidden: Tensor) -> Tensor:
    """A matmul rearranges its second operand on every call. So the rows go second, and the weight is only read."""
    rows = hidden.numel() // hidden.shape[-1]
    if rows not in FEW_ROWS:
        return plain(hidden)
    flat = hidden.reshape(rows, -1)
    if rows % 8:  # whole vectors
        flat = pad(flat, (0, 0, 0, -rows % 8))
    output = torch.ops.mkldnn._linear_pointwise(weight, flat, None, "none", [], "").T[:rows].contiguous()
    return (output if bias is None else output.add_(bias)).view(*hidden.shape[:-1], -1)
