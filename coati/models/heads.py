"""Output layers. Each does all its work in one call of its module, because sharding engines gather weights by call."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import handle_torch_function, has_torch_function

KEPT_LOGITS = 2**26  # the backward pass makes the others again


def tile_width(rows: int, device: torch.device) -> int:
    """How much of the vocabulary is scored at a time: 256 MiB of logits on a GPU, and what stays in a CPU's cache."""
    return max(256, 2 ** (26 if device.type == "cuda" else 20) // max(1, rows) // 64 * 64)


class ScalarHead(nn.Linear):
    """Computes in fp32 in every precision: bf16 would round a score of 5 to steps of 0.03."""

    def forward(self, hidden: Tensor) -> Tensor:
        bias = None if self.bias is None else self.bias.float()
        with torch.autocast(hidden.device.type, enabled=False):
            return nn.functional.linear(hidden.float(), self.weight.float(), bias)


class VocabularyHead(nn.Linear):
    def forward(self, hidden: Tensor, targets: Tensor | None = None, temperature: float = 1.0) -> Tensor:
        """[N, H] -> logits [N, V]; or, given `targets` [N], only their log-probabilities [N], in fp32."""
        if targets is not None:
            return _log_probs(hidden, self.weight, self.bias, targets, temperature)
        if _suits_onednn(hidden, self.weight):
            return torch.ops.mkldnn._linear_pointwise(hidden, self.weight, self.bias, "none", [], "")
        return super().forward(hidden)


def _suits_onednn(hidden: Tensor, weight: Tensor) -> bool:
    """For a few rows against a large vocabulary, oneDNN is over twice as fast as the default matmul."""
    is_plain = type(weight) is nn.Parameter and not torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")
    is_fp32 = hidden.is_cpu and hidden.dtype == weight.dtype == torch.float32
    return is_plain and is_fp32 and weight.numel() >= 2**22 and torch.backends.mkldnn.is_available()


def _log_probs(hidden: Tensor, weight: Tensor, *rest: Any) -> Tensor:
    if has_torch_function((weight,)):  # Gemini's parameters gather themselves when a torch function meets them
        return handle_torch_function(_tiled, (weight,), hidden, weight, *rest)
    return _tiled(hidden, weight, *rest)


def _tiled(hidden: Tensor, *rest: Any) -> Tensor:
    kind = hidden.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else hidden.dtype
    return _TiledLogProbs.apply(hidden.to(dtype), *rest, KEPT_LOGITS * torch.is_grad_enabled())


class _TiledLogProbs(torch.autograd.Function):
    """Goes through the vocabulary in tiles, so that each weight is read once and its gradient is written once."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, temperature: float, keep: int
    ) -> Tensor:
        width = tile_width(len(hidden), hidden.device)
        ctx.tiles = [slice(start, start + width) for start in range(0, len(weight), width)]
        ctx.temperature, ctx.kept = temperature, {}
        picked, totals = hidden.new_zeros(len(hidden), 1, dtype=torch.float32), []
        for tile in ctx.tiles:
            logits = _logits(hidden, weight, bias, tile, temperature)
            columns, inside = _places(targets, tile.start, logits.shape[1])
            picked = torch.where(inside, logits.gather(1, columns), picked)
            top = logits.amax(1, keepdim=True).clamp_(min=-1e30)
            shares = logits.sub_(top).exp_()
            totals.append(shares.sum(1, keepdim=True).log_().add_(top))
            if len(hidden) * min(tile.stop, len(weight)) <= keep:
                ctx.kept[tile.start] = shares, top
        total = torch.cat(totals, 1).logsumexp(1, keepdim=True)
        ctx.save_for_backward(hidden, weight, bias, targets, total)
        return (picked - total).squeeze(1)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        with torch._C.DisableTorchFunctionSubclass():  # or Gemini would take each tile for a use of its own
            saved: list[Any] = [tensor if tensor is None else tensor.detach() for tensor in ctx.saved_tensors]
        hidden, weight, bias, targets, total = saved
        scale = gradients[0][:, None] / ctx.temperature
        to_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        to_weight = hidden.new_empty(weight.shape, dtype=weight.dtype) if ctx.needs_input_grad[1] else None
        to_bias = hidden.new_empty(len(weight), dtype=torch.float32) if ctx.needs_input_grad[2] else None
        for tile in ctx.tiles:
            # d log p(target) / d logits = one_hot(target) - p
            if tile.start in ctx.kept:
                shares, top = ctx.kept.pop(tile.start)
                to_logits = shares.mul_((top - total).exp_().mul_(-scale))
            else:
                to_logits = _logits(hidden, weight, bias, tile, ctx.temperature).sub_(total).exp_().mul_(-scale)
            columns, inside = _places(targets, tile.start, to_logits.shape[1])
            to_logits.scatter_add_(1, columns, scale * inside)
            if to_bias is not None:
                to_bias[tile] = to_logits.sum(0)
            to_logits = to_logits.to(hidden.dtype)
            to_hidden += to_logits @ weight[tile].to(hidden.dtype)
            if to_weight is not None:
                to_weight[tile] = to_logits.T @ hidden
        return to_hidden, to_weight, to_bias, None, None, None


def _logits(hidden: Tensor, weight: Tensor, bias: Tensor | None, tile: slice, temperature: float) -> Tensor:
    """[N, tile], fp32"""
    bias = None if bias is None else bias[tile].to(hidden.dtype)
    logits = nn.functional.linear(hidden, weight[tile].to(hidden.dtype), bias).float()
    return logits if temperature == 1 else logits.div_(temperature)


def _places(targets: Tensor, start: int, width: int) -> tuple[Tensor, Tensor]:
    """Each target's column in a tile, and whether it is in that tile at all. Both [N, 1]."""
    offsets = targets[:, None] - start
    columns = offsets.clamp(0, width - 1)
    return columns, columns == offsets
