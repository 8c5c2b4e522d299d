"""Output layers. Each does all its work in one call of its module, because sharding engines gather weights by call."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import handle_torch_function, has_torch_function


def rows_per_head_call(vocabulary: int, device: torch.device) -> int:
    """Bounds the logits that exist at any one time: 256 MiB of them on a GPU, 64 MiB on a CPU."""
    return max(1, 2 ** (26 if device.type == "cuda" else 24) // vocabulary)


class ScalarHead(nn.Linear):
    """Computes in fp32 in every precision: bf16 would round a score of 5 to steps of 0.03."""

    def forward(self, hidden: Tensor) -> Tensor:
        bias = None if self.bias is None else self.bias.float()
        with torch.autocast(hidden.device.type, enabled=False):
            return nn.functional.linear(hidden.float(), self.weight.float(), bias)


class VocabularyHead(nn.Linear):
    def forward(self, hidden: Tensor, targets: Tensor | None = None, temperature: float = 1.0) -> Tensor:
        """[N, H] -> logits [N, V]; or, given `targets` [N], only their log-probabilities [N], in fp32."""
        if targets is None:
            return super().forward(hidden)
        return _log_probs(hidden, self.weight, self.bias, targets, temperature)


def _log_probs(hidden: Tensor, weight: Tensor, *rest: Any) -> Tensor:
    if has_torch_function((weight,)):  # Gemini's parameters gather themselves when a torch function meets them
        return handle_torch_function(_chunked, (weight,), hidden, weight, *rest)
    return _chunked(hidden, weight, *rest)


def _chunked(hidden: Tensor, *rest: Any) -> Tensor:
    kind = hidden.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else hidden.dtype
    return _ChunkedLogProbs.apply(hidden.to(dtype), *rest)


class _ChunkedLogProbs(torch.autograd.Function):
    """Holds the logits of one chunk of rows at a time. The backward pass makes them again, but for the last chunk's."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, temperature: float
    ) -> Tensor:
        ctx.save_for_backward(hidden, weight, bias, targets)
        ctx.temperature, size = temperature, rows_per_head_call(len(weight), hidden.device)
        ctx.chunks = [slice(start, start + size) for start in range(0, len(hidden), size)]
        matrix, picked = weight.to(hidden.dtype), hidden.new_empty(len(hidden), dtype=torch.float32)
        for rows in ctx.chunks:
            ctx.last = None
            ctx.last = _log_softmax(hidden[rows], matrix, bias, temperature)
            picked[rows] = ctx.last.gather(1, targets[rows, None]).squeeze(1)
        return picked

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        with torch._C.DisableTorchFunctionSubclass():  # or Gemini would take each chunk for a use of its own
            saved: list[Any] = [tensor if tensor is None else tensor.detach() for tensor in ctx.saved_tensors]
        hidden, weight, bias, targets = saved
        matrix, scale = weight.to(hidden.dtype), gradients[0][:, None] / ctx.temperature
        to_hidden = torch.empty_like(hidden)
        to_weight = hidden.new_zeros(matrix.shape, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        to_bias = hidden.new_zeros(len(matrix), dtype=torch.float32) if ctx.needs_input_grad[2] else None
        for rows in reversed(ctx.chunks):
            log_probs = _log_softmax(hidden[rows], matrix, bias, ctx.temperature) if ctx.last is None else ctx.last
            ctx.last = None
            # d log p(target) / d logits = one_hot(target) - p
            to_logits = log_probs.exp_().mul_(-scale[rows]).scatter_add_(1, targets[rows, None], scale[rows])
            if to_bias is not None:
                to_bias += to_logits.sum(0)
            to_logits = to_logits.to(hidden.dtype)
            to_hidden[rows] = to_logits @ matrix
            if to_weight is not None and hidden.dtype == torch.float32:
                to_weight.addmm_(to_logits.T, hidden[rows])
            elif to_weight is not None:
                to_weight += to_logits.T @ hidden[rows]
            del log_probs, to_logits  # before the next chunk's are made
        return to_hidden, to_weight, to_bias, None, None


def _log_softmax(hidden: Tensor, weight: Tensor, bias: Tensor | None, temperature: float) -> Tensor:
    logits = nn.functional.linear(hidden, weight, None if bias is None else bias.to(hidden.dtype)).float()
    return (logits if temperature == 1 else logits.div_(temperature)).log_softmax(-1)
