"""Mixtures of experts: their precision under autocast, and the loss that keeps their routers balanced."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn


def expert_matrices(module: nn.Module) -> list[str]:
    """The names of the weights [experts, rows, columns], if `module` is one of transformers' banks of experts."""
    if not hasattr(module, "is_transposed"):
        return []
    return [name for name in ("gate_up_proj", "up_proj", "down_proj") if hasattr(module, name)]


def autocast_experts(model: nn.Module) -> None:
    """Autocast does not know the grouped matmul, which would therefore run in the fp32 of the trained weights."""
    for module in model.modules():
        if names := expert_matrices(module):
            module.forward = partial(_forward_rounded, module, names)


def _forward_rounded(experts: nn.Module, names: list[str], hidden: Tensor, *arguments: Any, **options: Any) -> Tensor:
    kind, owner = hidden.device.type, experts
    if torch.is_autocast_enabled(kind):
        rounded = {name: getattr(experts, name).to(torch.get_autocast_dtype(kind)) for name in names}
        owner = _WithWeights(experts, rounded)  # type: ignore[assignment]
    return type(experts).forward(owner, hidden, *arguments, **options)


class _WithWeights:
    """Stands in for a module, whose own parameters belong to the engine and must stay in place."""

    def __init__(self, module: nn.Module, weights: dict[str, Tensor]) -> None:
        self._module = module
        self._weights = weights

    def __getattr__(self, name: str) -> Any:
        return self._weights[name] if name in self._weights else getattr(self._module, name)


@dataclass(frozen=True)
class Routing:
    """Sums over the tokens of one forward pass, and over its layers."""

    counts: Tensor  # [experts]: how often each was among the top k
    probabilities: Tensor  # [experts]


class BalancingLoss:
    """The Switch Transformer's loss, as transformers computes it, over all the tokens of a step.

    It is experts * sum(mean counts * mean probabilities). Given the whole step's counts, it is linear in the
    probabilities, so that micro-batches and ranks add up to it exactly.
    """

    def __init__(self, coefficient: float, top_k: int) -> None:
        self.coefficient = coefficient
        self.top_k = top_k
        self._latest: Routing | None = None

    def record(self, router_logits: tuple[Tensor, ...], repeats: Tensor) -> None:
        """Each layer's logits [positions, experts], and how many rows hold each position: none, if it is padding."""
        counts, probabilities = [], []
        for logits in router_logits:
            shares = logits.flatten(0, -2).float().softmax(-1)
            chosen = torch.zeros_like(shares).scatter_(1, shares.topk(self.top_k).indices, 1.0)
            counts.append((chosen * repeats[:, None]).sum(0))
            probabilities.append((shares * repeats[:, None]).sum(0))
        self._latest = Routing(torch.stack(counts).double().sum(0), torch.stack(probabilities).sum(0))

    def take(self) -> Routing:
        """What the latest forward pass recorded."""
        routing, self._latest = self._latest, None
        assert routing is not None
        return routing

    def part(self, routing: Routing, counts: Tensor) -> Tensor:
        """One pass's part of the loss, before the coefficient, given the `counts` [experts] of the whole step."""
        positions = counts.sum() / self.top_k
        return len(counts) * (routing.probabilities * (counts / positions**2).to(routing.probabilities)).sum()
