"""Output layers. Each does all its work in one call of its module, because sharding engines gather weights by call."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import handle_torch_function, has_torch_function
from transformers import PreTrainedConfig

from coati.errors import brief

log = logging.getLogger(__name__)

KEPT_LOGITS = 2**26  # the backward pass makes the others again
FREQUENT_TOKENS = 1024  # a vocabulary starts with its most frequent ones


def tile_width(rows: int, device: torch.device) -> int:
    """How much of the vocabulary is scored at a time: 256 MiB of logits on a GPU, and what stays in a CPU's cache."""
    return max(256, 2 ** (26 if device.type == "cuda" else 20) // max(1, rows) // 64 * 64)


def placeholder_tokens(config: PreTrainedConfig) -> tuple[int, ...]:
    """The ids that stand for parts of an image, a video or a sound. A model that drew one would claim such an input."""
    ids = (getattr(config, f"{kind}_token_id", None) for kind in ("image", "video", "audio"))
    return tuple(sorted({token for token in ids if token is not None and token < config.get_text_config().vocab_size}))


def ban(logits: Tensor, tokens: tuple[int, ...], start: int = 0) -> Tensor:
    """Set these tokens' logits to minus infinity, in place. `logits` [N, width] are for the ids from `start` on."""
    for token in tokens:
        if start <= token < start + logits.shape[1]:
            logits[:, token - start].fill_(-torch.inf)
    return logits


class ScalarHead(nn.Linear):
    """Computes in fp32 in every precision: bf16 would round a score of 5 to steps of 0.03."""

    def forward(self, hidden: Tensor) -> Tensor:
        bias = None if self.bias is None else self.bias.float()
        with torch.autocast(hidden.device.type, enabled=False):
            return nn.functional.linear(hidden.float(), self.weight.float(), bias)


@dataclass(frozen=True)
class LogitTransform:
    """What follows the output embeddings: logits become `outer * tanh(inner * logits)`, or just `outer * logits`."""

    outer: float = 1.0
    inner: float | None = None
    banned: tuple[int, ...] = ()  # the tokens that cannot be drawn. The tiled passes give them no probability.

    @staticmethod
    def of(config: PreTrainedConfig) -> "LogitTransform":
        scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
        cap = getattr(config, "final_logit_softcapping", None)
        return LogitTransform(cap, scale / cap) if cap else LogitTransform(scale)

    def at(self, temperature: float, banned: tuple[int, ...] = ()) -> "LogitTransform":
        return replace(self, outer=self.outer / temperature, banned=banned)

    def __call__(self, logits: Tensor) -> Tensor:
        """In fp32, as in training, unless it changes nothing."""
        if self.inner:
            return (logits.float() * self.inner).tanh_() * self.outer
        return logits if self.outer == 1 else logits.float() * self.outer

    def in_place(self, logits: Tensor) -> tuple[Tensor, Tensor | None]:
        """The result in fp32 and, under a cap, its slope as a share of the `steepest`."""
        logits, slope = logits.float(), None
        if self.inner:
            is_banned = logits.isneginf() if self.banned else None
            logits.mul_(self.inner).tanh_()
            slope = torch.addcmul(logits.new_ones(()), logits, logits, value=-1)
            if is_banned is not None:  # the cap has made them finite
                logits.masked_fill_(is_banned, -torch.inf)
        return (logits if self.outer == 1 else logits.mul_(self.outer)), slope

    @property
    def steepest(self) -> float:
        return self.outer * (self.inner or 1)


class VocabularyHead(nn.Linear):
    fusing_backend: str | None = None  # compiles the passes over each tile of logits into one

    def forward(
        self,
        hidden: Tensor,
        targets: Tensor | None = None,
        transform: LogitTransform | None = None,
        function: type[torch.autograd.Function] | None = None,
        *extras: Any,
    ) -> Tensor:
        """[N, H] -> raw logits [N, V]; or, given `targets` [N], only their log-probabilities [N], in fp32.

        Another `function` may go through the tiles, to give more than those. It gets the `extras` too.
        """
        if function is not None:
            return _apply(function.apply, hidden, self.weight, self.bias, targets, transform, *extras)
        if targets is not None:
            rest = targets, transform or LogitTransform(), self.fusing_backend, KEPT_LOGITS * torch.is_grad_enabled()
            return _apply(_TiledLogProbs.apply, hidden, self.weight, self.bias, *rest)
        if _compute_type(hidden) == torch.bfloat16 and not torch.is_grad_enabled():
            logits = _apply(lambda *layer: RawLogits(*layer)[:], hidden.flatten(0, -2), self.weight, self.bias)
            return logits.view(*hidden.shape[:-1], -1)
        if _suits_onednn(hidden, self.weight):
            return torch.ops.mkldnn._linear_pointwise(hidden, self.weight, self.bias, "none", [], "")
        return super().forward(hidden)


def _suits_onednn(hidden: Tensor, weight: Tensor) -> bool:
    """For a few rows against a large vocabulary, oneDNN is over twice as fast as the default matmul."""
    is_plain = type(weight) is nn.Parameter and not torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")
    is_fp32 = hidden.is_cpu and hidden.dtype == weight.dtype == torch.float32
    return is_plain and is_fp32 and weight.numel() >= 2**22 and torch.backends.mkldnn.is_available()


def _compute_type(hidden: Tensor) -> torch.dtype:
    kind = hidden.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else hidden.dtype


def _apply(function: Callable[..., Tensor], hidden: Tensor, weight: Tensor, *rest: Any) -> Tensor:
    def _tiled(hidden: Tensor, *rest: Any) -> Tensor:
        return function(hidden.to(_compute_type(hidden)), *rest)

    if has_torch_function((weight,)):  # Gemini's parameters gather themselves when a torch function meets them
        return handle_torch_function(_tiled, (weight,), hidden, weight, *rest)
    return _tiled(hidden, weight, *rest)


def _exponentiate(raw: Tensor, transform: LogitTransform, keep: bool) -> tuple[Tensor, tuple[Tensor, Tensor] | None]:
    """A tile's log-sum-exp [N, 1]. To `keep`: exp(logits - top) times the slope [N, tile], and that top [N, 1]."""
    logits, slope = transform.in_place(raw)
    top = logits.amax(1, keepdim=True).clamp_(min=-1e30)
    shares = logits.sub_(top).exp_()
    total = shares.sum(1, keepdim=True).log_().add_(top)
    return total, (shares if slope is None else shares.mul_(slope), top) if keep else None


def _differentiate(raw: Tensor, transform: LogitTransform, total: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    """`scale` [N, 1] times a tile's probabilities and slopes."""
    logits, slope = transform.in_place(raw)
    shares = logits.sub_(total).exp_().mul_(scale)
    return (shares if slope is None else shares.mul_(slope)).to(dtype)


@cache
def _fused(plain: Callable[..., Any], backend: str | None, device: torch.device) -> Callable[..., Any]:
    """Compile a pass over a tile of raw logits [N, tile], if there is a `backend`. The pass may overwrite the tile.

    On each device, each kind of call is held once against the plain pass, which takes over on a fault.
    """
    if backend is None:
        return plain
    fused = torch.compile(plain, dynamic=True, backend=backend)
    trusted: dict[tuple[Any, ...], bool] = {}

    def run(raw: Tensor, *rest: Any) -> Any:
        kind = (raw.dtype, *(setting for setting in rest if not isinstance(setting, Tensor)))
        if min(raw.shape) < 2:  # it would be compiled anew for these sizes
            return plain(raw, *rest)
        if kind in trusted:
            return (fused if trusted[kind] else plain)(raw, *rest)
        wanted, trusted[kind] = plain(raw.clone(), *rest), False
        try:
            torch.testing.assert_close(fused(raw, *rest), wanted, rtol=0.02, atol=1e-7)
            trusted[kind] = True
        except Exception as error:
            log.warning("The compiled output head failed its check (%s); going on without compiling it.", brief(error))
        return wanted

    return run


class _TiledLogProbs(torch.autograd.Function):
    """Goes through the vocabulary in tiles, so that each weight is read once and its gradient is written once."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        transform: LogitTransform,
        backend: str | None,
        keep: int,
    ) -> Tensor:
        width = tile_width(len(hidden), hidden.device)
        ctx.tiles = [slice(start, start + width) for start in range(0, len(weight), width)]
        exponentiate, ctx.differentiate = (_fused(f, backend, hidden.device) for f in (_exponentiate, _differentiate))
        ctx.transform, ctx.kept = transform, {}
        picked, totals, logits = hidden.new_zeros(len(hidden), 1), [], RawLogits(hidden, weight, bias, transform.banned)
        for tile in ctx.tiles:
            raw = logits[tile]
            columns, inside = target_columns(targets, tile.start, raw.shape[1])
            picked = torch.where(inside, raw.gather(1, columns), picked)
            is_kept = len(hidden) * min(tile.stop, len(weight)) <= keep
            total, ctx.kept[tile.start] = exponentiate(raw, transform, is_kept)
            totals.append(total)
        total = torch.cat(totals, 1).logsumexp(1, keepdim=True)
        picked, slope = transform.in_place(picked)
        log_probs = picked - total
        at_target = -log_probs.expm1() * (1 if slope is None else slope)
        ctx.save_for_backward(hidden, weight, bias, targets, total, at_target)
        return log_probs.squeeze(1)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        with torch._C.DisableTorchFunctionSubclass():  # or Gemini would take each tile for a use of its own
            saved: list[Any] = [tensor if tensor is None else tensor.detach() for tensor in ctx.saved_tensors]
        hidden, weight, bias, targets, total, at_target = saved
        # d log p(target) / d raw logits = (one_hot(target) - p) * slope
        scale = gradients[0][:, None] * ctx.transform.steepest
        at_target = (at_target * scale).to(hidden.dtype)
        to_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        to_weight = hidden.new_empty(weight.shape, dtype=weight.dtype) if ctx.needs_input_grad[1] else None
        to_bias = hidden.new_empty(len(weight), dtype=torch.float32) if ctx.needs_input_grad[2] else None
        logits = RawLogits(hidden, weight, bias, ctx.transform.banned)
        for tile in ctx.tiles:
            if kept := ctx.kept.pop(tile.start, None):
                shares, top = kept
                to_logits = shares.mul_((top - total).exp_().mul_(-scale)).to(hidden.dtype)
            else:
                to_logits = ctx.differentiate(logits[tile], ctx.transform, total, -scale, hidden.dtype)
            columns, inside = target_columns(targets, tile.start, to_logits.shape[1])
            to_logits.scatter_(1, columns, torch.where(inside, at_target, to_logits.gather(1, columns)))
            if to_bias is not None:
                to_bias[tile] = to_logits.sum(0, dtype=torch.float32)
            to_hidden += to_logits @ weight[tile].to(hidden.dtype)
            if to_weight is not None:
                to_weight[tile] = to_logits.T @ hidden
        return to_hidden, to_weight, to_bias, None, None, None, None


def target_columns(targets: Tensor, start: int, width: int) -> tuple[Tensor, Tensor]:
    """Each target's column in a tile, and whether it is in that tile at all. Both [N, 1]."""
    offsets = targets[:, None] - start
    columns = offsets.clamp(0, width - 1)
    return columns, columns == offsets


class RawLogits:
    """The logits of hidden states [N, H], for any part of the vocabulary, without rounding them to bf16.

    bf16 holds a logit of 20 in steps of 0.125, and one of GPT-2's, which lie near -100, in steps of 0.5. The sampler
    and the training pass would round differently, and PPO would clip tokens whose probability has not changed.
    """

    def __init__(self, hidden: Tensor, weight: Tensor, bias: Tensor | None, banned: tuple[int, ...] = ()) -> None:
        self.hidden, self.weight, self.bias, self.banned = hidden, weight, bias, banned
        if hidden.dtype == torch.bfloat16 and not hidden.is_cuda:
            self._near_top = (hidden @ weight[:FREQUENT_TOKENS].to(hidden.dtype).T).amax(1, keepdim=True)

    def __getitem__(self, tile: slice) -> Tensor:
        """[N, tile], with minus infinity for the `banned` tokens. For states in bf16, it is in fp32."""
        return ban(self._multiply(tile), self.banned, tile.start or 0)

    def _multiply(self, tile: slice) -> Tensor:
        hidden, weight = self.hidden, self.weight[tile].to(self.hidden.dtype)
        bias = None if self.bias is None else self.bias[tile].to(hidden.dtype)
        if hidden.dtype != torch.bfloat16:
            return torch.nn.functional.linear(hidden, weight, bias)
        if hidden.is_cuda:
            with torch.autocast("cuda", enabled=False):
                logits = torch.mm(hidden, weight.T, out_dtype=torch.float32)
        else:  # A CPU adds up in fp32 too, but always rounds. So it rounds the distance from the top, which is small.
            logits = torch.addmm(-self._near_top, hidden, weight.T) + self._near_top.float()
        return logits if bias is None else logits.add_(bias)
