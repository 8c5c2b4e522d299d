"""Gumbel-max sampling whose noise is a function of a row's seed and position.

Inverse-CDF sampling changes its pick whenever rounding moves a running sum. Gumbel-max changes it only when the two
best candidates all but tie, so runs that split a batch differently draw the same tokens.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from coati.rollout.base import Reply, Sampling

Watch = Callable[[Tensor], None]  # is shown each step's tokens [B]


class Draw(NamedTuple):
    """Each [B] for one step, or [B, steps]."""

    tokens: Tensor
    log_probs: Tensor
    entropies: Tensor

    def replies(self, stop_tokens: frozenset[int]) -> list[Reply]:
        """Cut each row of [B, steps] after its first stop token."""
        replies = []
        for tokens, log_probs, entropies in zip(*(part.tolist() for part in self), strict=True):
            end = next((index + 1 for index, token in enumerate(tokens) if token in stop_tokens), None)
            replies.append(Reply(tokens[:end], log_probs[:end], entropies[:end], ended=end is not None))
        return replies


def sample(logits: Tensor, seeds: Tensor, positions: Tensor, sampling: Sampling) -> Draw:
    """Draw the token at `positions` [B] from `logits` [B, V]. Never waits for the device."""
    logits = logits.float()
    log_probs = (logits if sampling.temperature in (0, 1) else logits / sampling.temperature).log_softmax(-1)
    probs = log_probs.exp()
    entropies = -torch.linalg.vecdot(probs, log_probs.clamp(min=-1e30))
    if sampling.temperature == 0:
        tokens = logits.argmax(-1)
    else:
        tokens = _gumbel_max(_truncated(probs, sampling.top_k, sampling.top_p), seeds, positions)
    return Draw(tokens, log_probs.gather(1, tokens[:, None]).squeeze(1), entropies)


def _truncated(probs: Tensor, top_k: int, top_p: float) -> Tensor:
    """Zero the tokens outside the top k, then those outside the top p of what is left."""
    if not top_k and top_p == 1:
        return probs
    best = probs.topk(min(top_k, probs.shape[1])).values if top_k else _likeliest(probs, top_p)
    if top_p < 1:
        mass = best.cumsum(-1)
        best = best.masked_fill(mass - best >= top_p * (mass[:, -1:] if top_k else 1), math.inf)
    return probs.masked_fill(probs < best.amin(-1, keepdim=True), 0)


def _likeliest(probs: Tensor, mass: float) -> Tensor:
    """In descending order, at least enough to hold `mass`. A GPU sorts them all, because asking means waiting."""
    for count in (256, 4096) if probs.is_cpu and probs.shape[1] > 4096 else ():
        if ((best := probs.topk(count).values).sum(-1) > mass + 1e-4).all():
            return best
    return probs.sort(descending=True).values


def _gumbel_max(weights: Tensor, seeds: Tensor, positions: Tensor) -> Tensor:
    """Pick a block of tokens by its mass, then a token in it: exact, with 2 * sqrt(V) noise values instead of V."""
    rows, vocabulary = weights.shape
    side = math.isqrt(vocabulary - 1) + 1
    blocks = pad(weights, (0, side * side - vocabulary)).view(rows, side, side)
    noise = exponential_noise(seeds, positions, 2 * side)  # argmax(w / E) is argmax(log w + Gumbel noise)
    block = (blocks.sum(-1) / noise[:, :side]).argmax(-1)
    inside = blocks.gather(1, block[:, None, None].expand(rows, 1, side)).squeeze(1)
    return block * side + (inside / noise[:, side:]).argmax(-1)


def exponential_noise(seeds: Tensor, positions: Tensor, count: int) -> Tensor:
    """[B, count] in float64. Integer hashing (SplitMix64), so it is the same on every device."""
    counters = positions[:, None] * count + torch.arange(count, device=seeds.device)
    bits = seeds[:, None] + counters * _signed(0x9E3779B97F4A7C15)
    bits = (bits ^ _shifted(bits, 30)) * _signed(0xBF58476D1CE4E5B9)
    bits = (bits ^ _shifted(bits, 27)) * _signed(0x94D049BB133111EB)
    return -((_shifted(bits, 12).double() + 0.5) / 2**52).log()


def _signed(value: int) -> int:
    return value - 2**64


def _shifted(bits: Tensor, by: int) -> Tensor:
    """A right shift that does not copy the sign."""
    return (bits >> by) & (2 ** (64 - by) - 1)
