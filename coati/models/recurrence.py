"""How a recurrent layer finds what came before each token, when rows lie end to end or continue from a cache."""

from collections import defaultdict
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from coati.models.delta_rule import Scan, Tokens
from coati.prefixes import PrefixTree, take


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
