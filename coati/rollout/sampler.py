"""Draw tokens from logits by Gumbel-max sampling, with noise that depends only on a row's seed and position.

Inverse-CDF sampling changes its pick whenever rounding moves a running sum. Gumbel-max changes it only when the two
best candidates all but tie, so runs that split a batch differently draw the same tokens.
"""

import logging
import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from coati.errors import brief
from coati.rollout.requests import Sampling

log = logging.getLogger(__name__)

Distribution = Callable[[Tensor], tuple[Tensor, Tensor, Tensor]]


class Draw(NamedTuple):
    """One drawn token for each of B rows, with its log-prob and the entropy. Each tensor is [B]."""

    tokens: Tensor
    log_probs: Tensor
    entropies: Tensor


def distribution(logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Turn logits [B, V] into log-probs [B, V], probabilities [B, V] and entropies [B], all in fp32."""
    log_probs = logits.float().log_softmax(-1)
    probs = log_probs.exp()
    return log_probs, probs, -torch.linalg.vecdot(probs, log_probs.clamp(min=-1e30))


@cache
def compiled_distribution(device: torch.device) -> Distribution:
    """Compile `distribution`, which fuses its passes over the vocabulary, if that gives the same numbers."""
    logits = 5 * torch.randn(16, 9000, generator=torch.Generator().manual_seed(0)).to(device)
    compiled = torch.compile(distribution, dynamic=True)
    try:
        with torch.autocast(device.type, enabled=False):
            torch.testing.assert_close(compiled(logits), distribution(logits), atol=1e-4, rtol=1e-4)
    except Exception as error:
        log.warning("The compiled sampler failed its check (%s); going on without compiling it.", brief(error))
        return distribution
    return compiled


def sample(
    logits: Tensor, seeds: Tensor, positions: Tensor, sampling: Sampling, normalize: Distribution = distribution
) -> Draw:
    """Draw the token at `positions` [B] from `logits` [B, V]. It never waits for the device."""
    tempered = logits if sampling.temperature in (0, 1) else logits.float() / sampling.temperature
    with torch.autocast(logits.device.type, enabled=False):  # which would round the entropies
        log_probs, probs, entropies = normalize(tempered)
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
    """Return each row's largest probabilities in descending order, at least enough of them to add up to `mass`.

    A GPU sorts them all, because the host would have to wait to find out whether fewer are enough.
    """
    for count in (256, 4096) if probs.is_cpu and probs.shape[1] > 4096 else ():
        if ((best := probs.topk(count).values).sum(-1) > mass + 1e-4).all():
            return best
    return probs.sort(descending=True).values


def _gumbel_max(weights: Tensor, seeds: Tensor, positions: Tensor) -> Tensor:
    """Draw a block of tokens by its mass, and then a token in it. That needs 2 * sqrt(V) noise values instead of V."""
    rows, vocabulary = weights.shape
    side = math.isqrt(vocabulary - 1) + 1
    blocks = pad(weights, (0, side * side - vocabulary)).view(rows, side, side)
    noise = exponential_noise(seeds, positions, 2 * side)  # argmax(w / E) is argmax(log w + Gumbel noise)
    block = (blocks.sum(-1) / noise[:, :side]).argmax(-1)
    inside = blocks.gather(1, block[:, None, None].expand(rows, 1, side)).squeeze(1)
    return block * side + (inside / noise[:, side:]).argmax(-1)


def exponential_noise(seeds: Tensor, positions: Tensor, count: int) -> Tensor:
    """Make noise [B, count] in float64. It comes from an integer hash (SplitMix64), so every device gives the same."""
    counters = positions[:, None] * count + torch.arange(count, device=seeds.device)
    bits = seeds[:, None] + counters * (0x9E3779B97F4A7C15 - 2**64)  # the constants, as signed integers
    bits = (bits ^ _shifted(bits, 30)) * (0xBF58476D1CE4E5B9 - 2**64)
    bits = (bits ^ _shifted(bits, 27)) * (0x94D049BB133111EB - 2**64)
    return -((_shifted(bits, 12).double() + 0.5) / 2**52).log()


def _shifted(bits: Tensor, by: int) -> Tensor:
    """Shift right without copying the sign."""
    return (bits >> by) & (2 ** (64 - by) - 1)
