"""Build a model on the first rank only, and hand its weights to the others one tensor at a time."""

import copy
import io
import pickle
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from coati.deferred import read, snapshot
from coati.strategies.compute import Compute
from coati.strategies.spec import ModelSpec


class Skeleton:
    """A module without its weights: a few bytes from which any rank can make a hollow twin."""

    def __init__(self, module: nn.Module) -> None:
        class WithoutWeights(pickle.Pickler):
            def reducer_override(self, item: Any) -> Any:
                if isinstance(item, nn.Parameter):
                    return _empty_parameter, (tuple(item.shape), item.dtype, item.requires_grad)
                return NotImplemented

        buffer = io.BytesIO()
        WithoutWeights(buffer).dump(module)
        self.pickled = buffer.getvalue()
        self.size = sum(weight.numel() for weight in module.parameters())

    def empty_model(self) -> nn.Module:
        """Its parameters have their shapes and ties, but no memory until their `data` is set."""
        return pickle.loads(self.pickled)


def _empty_parameter(shape: tuple[int, ...], dtype: torch.dtype, requires_grad: bool) -> nn.Parameter:
    return nn.Parameter(torch.zeros((), dtype=dtype).expand(shape), requires_grad)


def _register_classes(module: nn.Module) -> None:
    """transformers records hidden states and router logits only for classes whose constructor this process has run."""
    for model in (part for part in module.modules() if isinstance(part, PreTrainedModel)):
        config = copy.deepcopy(model.config)
        config._attn_implementation = "eager"
        PreTrainedModel.__init__(object.__new__(type(model)), config)


class WeightStream:
    """`module` starts hollow on every rank. A strategy fills a part, shards it, and goes on to the next."""

    def __init__(self, model: ModelSpec, compute: Compute, frozen: bool = False) -> None:
        self.world, self.dtype = compute.world, compute.dtype
        self._weights: dict[str, Tensor] = {}
        skeleton = None
        with self.world.sync_errors():
            if self.world.is_main:
                whole = model.build()
                self._weights = {name: snapshot(weight) for name, weight in whole.named_parameters()}
                skeleton = Skeleton(whole.requires_grad_(False) if frozen else whole)
        self.skeleton: Skeleton = self.world.from_main(skeleton)
        self.module = self.skeleton.empty_model().train(not frozen)
        if not self.world.is_main:
            _register_classes(self.module)
        self._names = {weight: name for name, weight in self.module.named_parameters()}
        move_buffers(self.module, self.world.device)

    def parts(self, trainable_dtype: torch.dtype) -> Iterator[nn.Module]:
        """Each block and then the whole module, filled just before it is given out."""
        for part in (*blocks(self.module), self.module):
            for weight in part.parameters():
                if (name := self._names.pop(weight, None)) is not None:
                    weight.data = self.exact(name).to(trainable_dtype if weight.requires_grad else self.dtype)
            yield part

    def exact(self, name: str) -> Tensor:
        """One weight, whole and in fp32, on every rank."""
        return self.world.broadcast(read(self._weights[name], self.world.device) if self.world.is_main else None)


def blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The repeated layers of a model, which are the members of its outermost lists."""
    for child in module.children():
        yield from child if isinstance(child, nn.ModuleList) else blocks(child)


def move_buffers(module: nn.Module, device: torch.device) -> None:
    for buffer in module.buffers():
        buffer.data = buffer.data.to(device)
