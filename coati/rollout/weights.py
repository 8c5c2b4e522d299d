"""While the actor decodes, its weights are held in the form that is quickest to multiply by a few rows."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from itertools import chain

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, pad
from transformers.pytorch_utils import Conv1D

from coati.models import ActorNetwork
from coati.models.heads import VocabularyHead

LEAST_WEIGHTS = 2**16  # a smaller layer gains nothing
ONEDNN_WEIGHTS = 2**19  # in a smaller layer, the call to oneDNN costs more than it saves
FEW_ROWS = range(3, 65)


@contextmanager
def rounded_weights(actor: ActorNetwork, kept: dict[str, Tensor], most_bytes: int) -> Iterator[None]:
    """Round the actor's matrices to autocast's type once, instead of in every step.

    If the copies fit in `most_bytes`, they are stored in `kept`, so that CUDA graphs find them at the same addresses.
    """
    before = {weight.data_ptr() for weight in actor.parameters()} if most_bytes else set()
    with actor.rounded_once():
        weights = actor.named_parameters() if before else ()
        rounded = {name: weight for name, weight in weights if weight.data_ptr() not in before}
        if sum(weight.nbytes for weight in rounded.values()) <= most_bytes:
            for name, weight in rounded.items():
                weight.data = kept[name].copy_(weight) if name in kept else kept.setdefault(name, weight.data)
        yield


def addresses(module: nn.Module) -> tuple[int, ...]:
    return tuple(tensor.data_ptr() for tensor in chain(module.parameters(), module.buffers()))


def is_compiled(module: nn.Module) -> bool:
    return any(hasattr(vars(part).get("forward"), "_torchdynamo_orig_callable") for part in module.modules())


@contextmanager
def few_row_matmuls(actor: ActorNetwork) -> Iterator[None]:
    """Give the large linear layers a quicker forward for a few rows, on a CPU in fp32."""
    has_onednn = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    suits = has_onednn and not torch.is_autocast_enabled("cpu") and not is_compiled(actor)
    layers = [layer for layer in actor.modules() if suits and _is_large_and_plain(layer)]
    try:
        for layer in layers:
            assert isinstance(layer, nn.Linear | Conv1D)
            layer.forward = FewRowLinear(layer)  # type: ignore[method-assign]
        yield
    finally:
        for layer in layers:
            vars(layer).pop("forward", None)


class FewRowLinear:
    """A linear layer's forward. With few rows, a plain matmul spends most of its time rearranging the weight."""

    def __init__(self, layer: nn.Linear | Conv1D) -> None:
        self.layer, self.plain = layer, layer.forward

    def __call__(self, hidden: Tensor) -> Tensor:
        """Map `hidden` [..., in] to [..., out]."""
        if (rows := hidden.numel() // hidden.shape[-1]) not in FEW_ROWS:
            return self.plain(hidden)
        return self.multiply(hidden.reshape(rows, -1)).view(*hidden.shape[:-1], -1)

    @cached_property
    def multiply(self) -> Callable[[Tensor], Tensor]:
        """Rearrange the weight once. A large one is copied only if it is trained: its gradient's memory is free now."""
        weight, bias = self.layer.weight.detach(), self.layer.bias
        weight = weight.T if isinstance(self.layer, Conv1D) else weight
        if weight.numel() < ONEDNN_WEIGHTS:
            return partial(linear, weight=weight.T.contiguous().T, bias=bias)
        if self.layer.weight.requires_grad:
            packed = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), FEW_ROWS[-1])
            return partial(_onednn, second=packed, bias=bias)
        return partial(_weight_first, weight.contiguous(), bias)


def _is_large_and_plain(layer: nn.Module) -> bool:
    if type(layer) not in (nn.Linear, Conv1D, VocabularyHead) or "forward" in vars(layer):
        return False
    weight = layer.weight
    is_fp32 = type(weight) is nn.Parameter and weight.is_cpu and weight.dtype == torch.float32
    return is_fp32 and isinstance(weight, Tensor) and weight.numel() >= LEAST_WEIGHTS


def _weight_first(weight: Tensor, bias: Tensor | None, hidden: Tensor) -> Tensor:
    """Multiply without a copy of the weight. oneDNN rearranges only its second operand, so the rows go second."""
    rows = len(hidden)
    if rows % 8:  # pad to whole SIMD vectors
        hidden = pad(hidden, (0, 0, 0, -rows % 8))
    output = _onednn(weight, hidden).T[:rows].contiguous()
    return output if bias is None else output.add_(bias)


def _onednn(first: Tensor, second: Tensor, bias: Tensor | None = None) -> Tensor:
    """Multiply `first` [M, K] by the transpose of `second` [N, K], which gives [M, N]."""
    return torch.ops.mkldnn._linear_pointwise(first, second, bias, "none", [], "")
