"""Linear layers for a few rows, on a CPU in fp32. A plain matmul spends most of such a call rearranging the weight."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, pad
from transformers.pytorch_utils import Conv1D

from coati.models import ActorNetwork
from coati.models.heads import VocabularyHead
from coati.rollout.weights import is_compiled

LEAST_WEIGHTS = 2**16  # a smaller layer gains nothing
ONEDNN_WEIGHTS = 2**19  # in a smaller layer, the call to oneDNN costs more than it saves
FEW_ROWS = range(3, 65)


@contextmanager
def few_row_matmuls(actor: ActorNetwork) -> Iterator[None]:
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
    def __init__(self, layer: nn.Linear | Conv1D) -> None:
        self.layer, self.plain = layer, layer.forward

    def __call__(self, hidden: Tensor) -> Tensor:
        """[..., in] -> [..., out]"""
        if (rows := hidden.numel() // hidden.shape[-1]) not in FEW_ROWS:
            return self.plain(hidden)
        return self.multiply(hidden.reshape(rows, -1)).view(*hidden.shape[:-1], -1)

    @cached_property
    def multiply(self) -> Callable[[Tensor], Tensor]:
        """Rearranges the weight once. The copy of a large one takes its gradient's room, so it needs to be trained."""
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
    """Only the second operand is rearranged. So the rows go second, and the weight is only read."""
    rows = len(hidden)
    if rows % 8:  # whole vectors
        hidden = pad(hidden, (0, 0, 0, -rows % 8))
    output = _onednn(weight, hidden).T[:rows].contiguous()
    return output if bias is None else output.add_(bias)


def _onednn(first: Tensor, second: Tensor, bias: Tensor | None = None) -> Tensor:
    """[M, K] and [N, K] -> [M, N]"""
    return torch.ops.mkldnn._linear_pointwise(first, second, bias, "none", [], "")
