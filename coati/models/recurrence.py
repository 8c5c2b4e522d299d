"""The recurrent layers of hybrid models, and how they find what came before each token in packed or cached rows.

transformers has no plug for these, as it has for attention. So each layer gets a `forward` of coati's, which uses the
layer's own weights, and which a trial holds against the layer's own `forward` before any run relies on it.
"""

import inspect
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, Protocol
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.nn.functional import silu, softplus

from coati.models.delta_rule import Scan, Tokens
from coati.prefixes import PrefixTree, take

# For each model type, what its config calls the recurrent layers.
RECURRENT_LAYERS = {
    **dict.fromkeys(("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"), "linear_attention"),
    **dict.fromkeys(("lfm2", "lfm2_moe"), "conv"),
}


class Recurrence(Protocol):
    """For recurrent layers, what an `Attend` is for attention. It serves one forward pass over T tokens."""

    def convolve(self, inputs: Tensor, weight: Tensor) -> Tensor:
        """Mix each token's inputs [T, channels] with those just before it, by a weight [channels, width]."""

    def delta_rule(self, tokens: Tokens) -> Tensor:
        """[T, heads, value size]"""


class Convolution:
    """A causal convolution over B spans that lie end to end, each after the inputs that came before it."""

    def __init__(self, lengths: list[int], before: list[list[int]], device: torch.device) -> None:
        """`before` names the inputs that precede each span. Indices from T on stand for earlier inputs."""
        lined_up, outputs, tails = list[int](), list[int](), list[int]()
        for (start, stop), context in zip(pairwise([0, *accumulate(lengths)]), before, strict=True):
            outputs += range(len(lined_up), len(lined_up) + stop - start)
            lined_up += [*context, *range(start, stop)]
            tails += lined_up[len(lined_up) - len(context) :]
        self.lined_up, self.outputs, self.tails = (torch.tensor(x, device=device) for x in (lined_up, outputs, tails))

    def __call__(self, inputs: Tensor, weight: Tensor) -> Tensor:
        """The T inputs and then the earlier ones [T + earlier, channels] -> [T, channels]."""
        lined_up, taps = take(inputs, self.lined_up), weight.float().T.contiguous()
        length = len(lined_up) - len(taps) + 1
        mixed = lined_up[:length] * taps[0]
        for offset in range(1, len(taps)):
            mixed = torch.addcmul(mixed, lined_up[offset : offset + length], taps[offset])
        return take(mixed.to(inputs.dtype), self.outputs)


class _Level(NamedTuple):
    """Spans of a prefix tree that start from the last states of spans on the level before."""

    scan: Scan
    tokens: Tensor  # the indices of their tokens
    parents: Tensor  # for each span, its parent's place on the level before


class PackedRecurrence:
    """A `Recurrence` for a prefix tree. A row goes on from the state at the end of the prefix that it borrows."""

    def __init__(self, tree: PrefixTree) -> None:
        self.tree, self.device = tree, tree.tokens.device
        self._convolutions: dict[int, Convolution] = {}  # made once for all layers

    def convolve(self, inputs: Tensor, weight: Tensor) -> Tensor:
        tree, reach = self.tree, weight.shape[1] - 1
        if reach not in self._convolutions:
            prefixes = (path[:borrowed] for path, borrowed in zip(tree.paths, tree.borrowed, strict=True))
            before = [([len(inputs)] * reach + prefix[-reach:])[-reach:] for prefix in prefixes]
            self._convolutions[reach] = Convolution(tree.lengths, before, self.device)
        return self._convolutions[reach](torch.nn.functional.pad(inputs, (0, 0, 0, 1)), weight)

    def delta_rule(self, tokens: Tokens) -> Tensor:
        states, outputs = tokens.zero_state(1), []
        sizes = [len(level.tokens) for level in self._levels]
        parts = [take(part, self._order).split(sizes) if len(sizes) > 1 else [part] for part in tokens]
        for level, *tensors in zip(self._levels, *parts, strict=True):
            output, states = level.scan(Tokens(*tensors), take(states, level.parents))
            outputs.append(output)
        return take(torch.cat(outputs), self._order.argsort()) if len(sizes) > 1 else outputs[0]

    @cached_property
    def _order(self) -> Tensor:
        return torch.cat([level.tokens for level in self._levels])

    @cached_property
    def _levels(self) -> list[_Level]:
        """Cut the tokens into spans wherever a row begins or branches off, and sort the spans by their depth."""
        tree = self.tree
        previous = {  # for the first token that each row computes itself, the token before it
            path[borrowed]: path[borrowed - 1] if borrowed else None
            for path, borrowed in zip(tree.paths, tree.borrowed, strict=True)
            if borrowed < len(path)
        }
        cuts = sorted({*previous, *(token + 1 for token in previous.values() if token is not None), len(tree.tokens)})
        following = defaultdict[int | None, list[range]](list)  # the spans that go on after each token
        for start, stop in pairwise(cuts):
            following[previous.get(start, start - 1)].append(range(start, stop))

        levels, ends = [], list[int | None]([None])
        while spans := [(parent, span) for parent, end in enumerate(ends) for span in following[end]]:
            indices = [token for _, span in spans for token in span], [parent for parent, _ in spans]
            scan = Scan([len(span) for _, span in spans], self.device)
            levels.append(_Level(scan, *(torch.tensor(values, device=self.device) for values in indices)))
            ends = [span[-1] for _, span in spans]
        return levels


def _gated_delta_net(layer: Any, hidden: Tensor, recurrence: Recurrence) -> Tensor:
    """Qwen's layer: a short convolution, the gated delta rule, and a gated norm. [B, L, H] -> [B, L, H]"""
    if hasattr(layer, "in_proj_qkvz"):  # Qwen3-Next interleaves the projections
        *parts, gate, write, decay = layer.fix_query_key_value_ordering(
            layer.in_proj_qkvz(hidden), layer.in_proj_ba(hidden)
        )
        mixed = torch.cat([part.flatten(2) for part in parts], -1)
    else:
        mixed, gate = layer.in_proj_qkv(hidden), layer.in_proj_z(hidden)
        write, decay = layer.in_proj_b(hidden), layer.in_proj_a(hidden)
    mixed = silu(_convolve(recurrence, mixed.flatten(0, 1), layer.conv1d.weight[:, 0]))
    query, key, value = mixed.split([layer.key_dim, layer.key_dim, layer.value_dim], -1)
    query, key = (part.unflatten(1, (-1, layer.head_k_dim)) for part in (query, key))
    if (group := layer.num_v_heads // layer.num_k_heads) > 1:
        query, key = query.repeat_interleave(group, 1), key.repeat_interleave(group, 1)
    log_decay = -layer.A_log.float().exp() * softplus(decay.flatten(0, 1).float() + layer.dt_bias)
    tokens = Tokens(query, key, value.unflatten(1, (-1, layer.head_v_dim)), log_decay, write.flatten(0, 1).sigmoid())
    output = _delta_rule(recurrence, tokens)
    output = layer.norm(output.reshape(-1, layer.head_v_dim), gate.reshape(-1, layer.head_v_dim))
    return layer.out_proj(output.view(*hidden.shape[:2], -1))


def _short_convolution(layer: Any, hidden: Tensor, recurrence: Recurrence) -> Tensor:
    """LFM2's layer: a short convolution between two gates. [B, L, H] -> [B, L, H]"""
    in_gate, out_gate, inputs = layer.in_proj(hidden).chunk(3, -1)
    mixed = _convolve(recurrence, (in_gate * inputs).flatten(0, 1), layer.conv.weight[:, 0]).view_as(out_gate)
    return layer.out_proj(out_gate * (mixed if layer.conv.bias is None else mixed + layer.conv.bias))


_FORWARDS = {"GatedDeltaNet": _gated_delta_net, "ShortConv": _short_convolution}  # by the end of the class's name


def plug_recurrent_layers(model: nn.Module) -> None:
    """Let these layers take a `coati_recurrence`. Without one they do what they did."""
    for layer in model.modules():
        for ending, forward in _FORWARDS.items():
            if type(layer).__name__.endswith(ending):
                layer.forward = partial(_dispatch, layer, forward)


@contextmanager
def without_gpu_kernels() -> Iterator[None]:
    """For a trial on the CPU. Older versions of transformers call an installed GPU kernel whatever the device is."""
    with ExitStack() as stack:
        families = {kind.removesuffix("_text") for kind in RECURRENT_LAYERS}
        for module in filter(None, (sys.modules.get(f"transformers.models.{n}.modeling_{n}") for n in families)):
            for name in vars(module).keys() & {"torch_chunk_gated_delta_rule", "causal_conv1d_fn"}:
                stack.enter_context(patch.object(module, name, inspect.unwrap(getattr(module, name))))
        yield


def _dispatch(
    layer: nn.Module,
    forward: Callable[..., Tensor],
    hidden_states: Tensor,
    *arguments: Any,
    coati_recurrence: Recurrence | None = None,
    **options: Any,
) -> Tensor:
    if coati_recurrence is None:
        return type(layer).forward(layer, hidden_states, *arguments, **options)
    return forward(layer, hidden_states, coati_recurrence)


@torch.compiler.disable  # so that a compiled block knows nothing of the rows' lengths
def _convolve(recurrence: Recurrence, inputs: Tensor, weight: Tensor) -> Tensor:
    return recurrence.convolve(inputs, weight)


@torch.compiler.disable
def _delta_rule(recurrence: Recurrence, tokens: Tokens) -> Tensor:
    return recurrence.delta_rule(tokens)
