"""Weights that stay in their file until they are needed, so that a large model never lies whole in host memory.

A deferred tensor has a shape and a type, but in place of its values a function that reads them. Any use of the values
turns it into an ordinary tensor, so code that knows nothing of this gets the right numbers and only takes more memory.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

# It may give a narrower type than the tensor's, and memory that belongs to a file or to another tensor.
Reader = Callable[[], Tensor]

_NEED_NO_VALUES = {
    *("shape", "size", "dim", "ndim", "ndimension", "numel", "nelement", "__len__", "__hash__"),
    *("dtype", "element_size", "itemsize", "nbytes", "is_floating_point", "is_complex", "layout", "is_sparse"),
    *("device", "is_cpu", "is_cuda", "is_meta", "requires_grad", "requires_grad_", "grad", "grad_fn", "is_leaf"),
}
# With these, transformers turns a file's tensors into a model's, such as when it stacks experts.
_REARRANGE = {
    *("__getitem__", "stack", "cat", "chunk", "split", "transpose", "permute"),
    *("reshape", "squeeze", "unsqueeze", "contiguous"),
}
_is_only_looking = ContextVar("is_only_looking", default=False)


class Deferred(Tensor):
    """A tensor on the CPU whose values have not been read yet. Make one with `deferred`."""

    reader: Reader
    original: Tensor | None = None  # the tensor that it was detached from

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        options, is_setter = options or {}, function.__name__ == "__set__"
        name = function.__self__.__name__ if function.__name__ in ("__get__", "__set__") else function.__name__
        tensors = [leaf for leaf in tree_leaves((arguments, options)) if isinstance(leaf, Tensor)]
        unread = [tensor for tensor in tensors if isinstance(tensor, Deferred)]
        may_stay = _is_only_looking.get() or not any(isinstance(tensor, nn.Parameter) for tensor in unread)
        with torch._C.DisableTorchFunctionSubclass():
            if name in _NEED_NO_VALUES:
                return function(*arguments, **options)
            if name == "detach":
                return _detached(arguments[0])
            if name == "to" and may_stay and (widened := _widened(*arguments, **options)) is not None:
                return widened
            if name in _REARRANGE and may_stay and len(unread) == len(tensors):
                return _rearranged(function, arguments, options)
            if name == "data" and is_setter and isinstance(arguments[0], Deferred):
                _make_ordinary(unread.pop(0))  # its values are about to be replaced
        if _is_only_looking.get():
            arguments, options = tree_map_only(Deferred, read, (arguments, options))
        else:
            for tensor in unread:
                _fill(tensor)
        return function(*arguments, **options)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        copy = deferred(self.reader, self.shape, self.dtype)
        return nn.Parameter(copy, self.requires_grad) if isinstance(self, nn.Parameter) else copy


def deferred(reader: Reader, shape: Iterable[int], dtype: torch.dtype) -> Tensor:
    """A tensor whose values `reader` gives. `dtype` must be a floating-point type."""
    tensor = torch.full((), torch.nan, dtype=dtype, device="cpu").expand(tuple(shape)).as_subclass(Deferred)
    tensor.reader = reader
    return tensor


def defer(weight: nn.Parameter, reader: Reader) -> None:
    """Let go of a parameter's values. From now on `reader` gives them."""
    weight.data = torch.full((), torch.nan, dtype=weight.dtype).expand(weight.shape)
    weight.__class__ = Deferred  # type: ignore[assignment]
    vars(weight).update(reader=reader, _is_param=True)


def read(
    tensor: Tensor, device: torch.device | str = "cpu", dtype: torch.dtype | None = None, copy: bool = False
) -> Tensor:
    """What `tensor.detach().to(...)` gives. A deferred tensor stays deferred, and always gives a copy."""
    if not isinstance(tensor, Deferred):
        return tensor.detach().to(device, dtype or tensor.dtype, copy=copy)
    return _stored(tensor).to(device, dtype or tensor.dtype, copy=True, memory_format=torch.contiguous_format)


def load(weights: Iterable[nn.Parameter], device: torch.device | str, dtype: torch.dtype | None = None) -> None:
    """Put parameters on `device`, one at a time. Unlike `Module.to`, this leaves the buffers as they are."""
    for weight in weights:
        weight.data = read(weight, device, dtype)


def snapshot(weight: Tensor) -> Tensor:
    """A parameter's present values, which stay when its `data` is replaced. Deferred ones cost no memory."""
    return deferred(weight.reader, weight.shape, weight.dtype) if isinstance(weight, Deferred) else weight.data


@contextmanager
def only_looking() -> Iterator[None]:
    """For a trial pass, which changes no weight. Each deferred weight is read for one operation and dropped again."""
    token = _is_only_looking.set(True)
    try:
        with torch.no_grad():
            yield
    finally:
        _is_only_looking.reset(token)


def _stored(tensor: Tensor) -> Tensor:
    return _stored(tensor.reader()) if isinstance(tensor, Deferred) else tensor.detach()


def _detached(tensor: Tensor) -> Tensor:
    alias: Any = deferred(partial(_stored, tensor), tensor.shape, tensor.dtype)
    alias.original = tensor if isinstance(tensor, nn.Parameter) else None
    return alias


def _widened(tensor: Tensor, *arguments: Any, **options: Any) -> Tensor | None:
    """`tensor.to(...)`, if that leaves it on the CPU and rounds nothing."""
    like = torch.empty(0, dtype=tensor.dtype).to(*arguments, **options)
    is_exact = isinstance(tensor, Deferred) and like.is_cpu and like.dtype in (tensor.dtype, torch.float32)
    return deferred(partial(_stored, tensor), tensor.shape, like.dtype) if is_exact else None


def _rearranged(function: Any, arguments: Any, options: Any) -> Tensor | tuple[Tensor, ...]:
    """The deferred result of `function`, all of whose tensors are deferred."""
    inputs = tree_map_only(list, list, (arguments, options))

    def run(values: Callable[[Tensor], Tensor]) -> Any:
        given, named = tree_map_only(Tensor, values, inputs)
        return function(*given, **named)

    shapes = run(lambda tensor: torch.empty(tensor.shape, dtype=tensor.dtype, device="meta"))
    if isinstance(shapes, Tensor):
        return deferred(partial(run, _stored), shapes.shape, shapes.dtype)
    readers = [partial(lambda index: run(_stored)[index], index) for index in range(len(shapes))]
    return tuple(deferred(reader, part.shape, part.dtype) for reader, part in zip(readers, shapes, strict=True))


def _fill(tensor: Tensor) -> None:
    if isinstance(tensor, Deferred):  # it may stand twice among the arguments
        values = read(tensor) if tensor.original is None else tensor.original.data
        _make_ordinary(tensor)
        tensor.data = values


def _make_ordinary(tensor: Any) -> None:
    attributes = vars(tensor)
    del attributes["reader"]
    attributes.pop("original", None)
    tensor.__class__ = nn.Parameter if attributes.pop("_is_param", False) else Tensor
