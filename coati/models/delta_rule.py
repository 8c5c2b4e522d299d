"""The gated delta rule (Yang et al., 2024), which is the linear attention of Qwen3.5 and Qwen3-Next.

Each head has a state S [key size, value size]. A token lets S fade, moves the value that S holds for its key toward
its own value, and reads S with its query:

    S = exp(log_decay) * S;    S += strength * outer(key, value - key @ S);    output = query @ S
"""

import importlib.util
import logging
import math
from functools import cache, cached_property
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad, threshold

from coati.errors import brief
from coati.prefixes import take

log = logging.getLogger(__name__)

CHUNK = 32  # so many tokens are solved together by matrix products, and only the chunks follow one another
FORGOTTEN = -25.0  # what has faded by this log-factor is far below fp32's rounding


class Tokens(NamedTuple):
    """What the rule needs of T tokens. Queries and keys are not normalized yet."""

    query: Tensor  # [T, heads, key size]
    key: Tensor  # [T, heads, key size]
    value: Tensor  # [T, heads, value size]
    log_decay: Tensor  # [T, heads], fp32
    strength: Tensor  # [T, heads]

    def zero_state(self, rows: int) -> Tensor:
        """[rows, heads, key size, value size], fp32"""
        return self.key.new_zeros(rows, *self.key.shape[1:], self.value.shape[2], dtype=torch.float32)


class Scan:
    """Applies the rule to B spans of tokens that lie end to end. One object serves all layers of a pass."""

    def __init__(self, lengths: list[int], device: torch.device) -> None:
        self.lengths, self.device = lengths, device

    def __call__(self, tokens: Tokens, states: Tensor) -> tuple[Tensor, Tensor]:
        """From each span's first state [B, heads, key size, value size] to the outputs [T, heads, value size].

        The spans' last states come second.
        """
        with torch.autocast(self.device.type, enabled=False):
            if _has_kernels(tokens):
                return self.in_kernel(tokens, states)
            return one_step(tokens, states) if max(self.lengths) == 1 else self.in_chunks(tokens, states)

    def in_kernel(self, tokens: Tokens, states: Tensor) -> tuple[Tensor, Tensor]:
        """The GPU's route, through flash-linear-attention."""
        from fla.ops.gated_delta_rule import chunk_gated_delta_rule, fused_recurrent_gated_delta_rule

        options = {"initial_state": states, "output_final_state": True, "use_qk_l2norm_in_kernel": True}
        if max(self.lengths) == 1 and not torch.is_grad_enabled():
            query, key, value, log_decay, strength = (part[:, None] for part in tokens)
            output, states = fused_recurrent_gated_delta_rule(query, key, value, g=log_decay, beta=strength, **options)
        else:
            query, key, value, log_decay, strength = (part[None] for part in tokens)
            options["cu_seqlens"] = self._bounds
            output, states = chunk_gated_delta_rule(query, key, value, g=log_decay, beta=strength, **options)
        return output.flatten(0, 1), states

    def in_chunks(self, tokens: Tokens, states: Tensor) -> tuple[Tensor, Tensor]:
        """The plain route. Padding has no key and no decay, so it leaves a state as it is."""
        plan = self._plan
        query, key, value, log_decay, strength = (
            take(pad(part.flatten(1), (0, 0, 0, 1)), plan.slots).view(-1, CHUNK, part.shape[1], part[0, 0].numel())
            for part in tokens
        )
        query, key = (part.transpose(1, 2).contiguous() for part in _normalized(query, key))
        value, log_decay, strength = (part.transpose(1, 2).float() for part in (value, log_decay, strength))

        # Within each chunk [chunks, heads, CHUNK, ...]. Token i writes `new[i] - held[i] @ state` under its key.
        faded = log_decay.cumsum(2)
        since_start, between = _decay(faded), _decay((faded - faded.mT).masked_fill(plan.is_later, -torch.inf))
        overlaps = strength * (key @ key.mT)  # without the decay, which comes out of the inverse as `between`
        inverse = torch.linalg.solve_triangular(overlaps, plan.identity, upper=False, unitriangular=True) * strength.mT
        new, held = (inverse * between) @ value, (inverse * since_start) @ key
        attention, query = (query @ key.mT) * between, query * since_start
        key, whole_decay = (key * _decay(faded[:, :, -1:] - faded)).mT, since_start[:, :, -1:]

        # From chunk to chunk. Spans stand longest first, so those that have ended are the last.
        state, outputs, last_states = states[plan.order], [], []
        steps = (part.split(plan.running) for part in (query, key, new, held, attention, whole_decay))
        for running, *parts in zip(plan.running, *steps, strict=True):
            query, key, new, held, attention, whole_decay = parts
            if running < len(state):
                state, ended = state.split([running, len(state) - running])
                last_states.append(ended)
            written = new - held @ state
            outputs.append(query @ state + attention @ written)
            state = torch.addcmul(key @ written, state, whole_decay)
        output = take(torch.cat(outputs).transpose(1, 2).flatten(0, 1), plan.places)
        return output.to(tokens.value.dtype), torch.cat([state, *reversed(last_states)])[plan.order.argsort()]

    @cached_property
    def _bounds(self) -> Tensor:
        return torch.tensor([0, *accumulate(self.lengths)], device=self.device)

    @cached_property
    def _plan(self) -> "_ChunkPlan":
        lengths, starts = self.lengths, [0, *accumulate(self.lengths)]
        order = sorted(range(len(lengths)), key=lambda span: -lengths[span])
        running, slots = [], list[int]()
        for offset in range(0, max(lengths), CHUNK):
            running.append(sum(length > offset for length in lengths))
            for span in order[: running[-1]]:
                chunk = range(starts[span] + offset, min(starts[span] + offset + CHUNK, starts[span + 1]))
                slots += [*chunk, *[starts[-1]] * (CHUNK - len(chunk))]
        indices, identity = torch.tensor(slots, device=self.device), torch.eye(CHUNK, device=self.device)
        is_later = torch.ones_like(identity, dtype=torch.bool).triu(1)
        places = indices.argsort(stable=True)[: starts[-1]]
        return _ChunkPlan(torch.tensor(order, device=self.device), running, indices, places, identity, is_later)


class _ChunkPlan(NamedTuple):
    """All spans' first chunks come first, then their second ones, and so on."""

    order: Tensor  # [B]: the spans, longest first
    running: list[int]  # how many spans have a first chunk, a second one, and so on
    slots: Tensor  # [chunks * CHUNK]: the token in each slot, or T for padding
    places: Tensor  # [T]: the slot of each token
    identity: Tensor  # [CHUNK, CHUNK]
    is_later: Tensor  # [CHUNK, CHUNK]


def one_step(tokens: Tokens, states: Tensor) -> tuple[Tensor, Tensor]:
    """The rule for one token in each span. It reads each state once for both its query and its key."""
    query, key = _normalized(tokens.query, tokens.key)
    decay = tokens.log_decay.exp()[..., None]
    for_query, for_key = (torch.stack([query, key], 2) @ states).unbind(2)
    written = (tokens.value - decay * for_key) * tokens.strength[..., None]
    output = decay * for_query + (query * key).sum(-1, keepdim=True) * written
    return output.to(tokens.value.dtype), (states * decay[..., None]).addcmul_(key[..., None], written[:, :, None])


def _decay(log_decay: Tensor) -> Tensor:
    """`exp`, but 0 for what is forgotten. That would lead to subnormal numbers, on which a CPU is many times slower."""
    return threshold(log_decay.clamp(min=FORGOTTEN - 1).exp(), math.exp(FORGOTTEN), 0.0)


def _normalized(query: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
    """Both get length 1, in fp32, and the query is then scaled as in softmax attention."""
    query, key = query.float(), key.float()
    query_scale, key_scale = (torch.rsqrt(part.square().sum(-1, keepdim=True) + 1e-6) for part in (query, key))
    return query * (query_scale * query.shape[-1] ** -0.5), key * key_scale


def _has_kernels(tokens: Tokens) -> bool:
    key, value = tokens.key, tokens.value
    suits = key.is_cuda and key.dtype != torch.float32
    return suits and kernels_agree(key.device, key.dtype, *key.shape[1:], value.shape[2])


@cache
def kernels_agree(device: torch.device, dtype: torch.dtype, heads: int, key_size: int, value_size: int) -> bool:
    """Try flash-linear-attention once, if it is installed: a decoding step, and spans with their gradients."""
    if importlib.util.find_spec("fla") is None:
        log.info("This model's recurrent layers would be faster with: pip install flash-linear-attention")
        return False
    generator = torch.Generator().manual_seed(0)

    def results(lengths: list[int]) -> list[list[Tensor]]:
        """Those of both routes: outputs, last states, and the gradients of all inputs."""
        shapes = [(sum(lengths), heads, *size) for size in ([key_size], [key_size], [value_size], [], [])]
        shapes.append((len(lengths), heads, key_size, value_size))
        noise = [torch.randn(shape, generator=generator).to(device).requires_grad_() for shape in shapes]
        scan, found = Scan(lengths, device), []
        for route in (scan.in_kernel, scan.in_chunks):
            query, key, value, strength = (part.to(dtype) for part in (*noise[:3], noise[4].sigmoid()))
            output, states = route(Tokens(query, key, value, -noise[3].sigmoid(), strength), noise[5])
            gradients = torch.autograd.grad(output.sum() + states.sum(), noise) if output.requires_grad else ()
            found.append([output, states, *gradients])
        return found

    try:
        # The hooks keep this trial out of any checkpointed block that happens to surround it.
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved):
            pairs = list(zip(*results([70, 1, 9]), strict=True))
        with torch.no_grad():
            pairs += zip(*results([1, 1, 1]), strict=True)
        if not all((got.float() - wanted.float()).norm() <= 0.05 * wanted.float().norm() for got, wanted in pairs):
            raise AssertionError("it gave other numbers")
    except Exception as error:
        log.warning("flash-linear-attention failed its check (%s); using the plain delta rule.", brief(error))
        return False
    return True
