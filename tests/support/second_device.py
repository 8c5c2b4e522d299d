"""A second device on a CPU. It computes as the host does, but refuses to mix their tensors, as a GPU would."""

import weakref

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

DEVICE = torch.device("cpu", 1)
MAY_MIX = {"to", "type_as", "copy_", "view_as", "expand_as", "reshape_as", "_has_compatible_shallow_copy_type", "data"}


class SecondDevice(TorchFunctionMode):
    """It sees what Python calls, and so not the inside of a backward pass."""

    def __init__(self):
        super().__init__()
        self.storages, self.operations = weakref.WeakSet(), 0

    def holds(self, tensor):
        return tensor.untyped_storage() in self.storages

    def __torch_function__(self, function, types, arguments=(), options=None):
        options, name = options or {}, function.__name__
        name = function.__self__.__name__ if name in ("__get__", "__set__") else name
        tensors = _tensors((arguments, options))
        is_here = any(map(self.holds, tensors))
        if is_here and name in ("device", "is_cpu"):
            return DEVICE if name == "device" else False
        if is_here:
            self.operations += 1
            self._check(name, arguments, tensors)
        goes_here = self._goes_here(name, arguments, options, is_here)
        result = function(*arguments, **options)
        if name in ("to", "cpu", "type_as", "as_tensor") and tensors and self.holds(result) != goes_here:
            result = result.clone() if result.untyped_storage() is tensors[0].untyped_storage() else result
        if goes_here and name != "copy_":
            self.storages.update(tensor.untyped_storage() for tensor in _tensors(result))
        return result

    def _check(self, name, arguments, tensors):
        assert name not in ("numpy", "__array__"), "a tensor on the device cannot become an array"
        if name in ("__getitem__", "__setitem__") and self.holds(arguments[0]):  # indices may be on the host
            tensors = _tensors(arguments[2:]) if _tensors(arguments[1]) else []
        on_host = [tuple(tensor.shape) for tensor in tensors if tensor.ndim and not self.holds(tensor)]
        assert name in MAY_MIX or not on_host, f"{name} mixes the device's tensors with the host's {on_host}"

    def _goes_here(self, name, arguments, options, is_here):
        targets = [*arguments[1:], options.get("device")] if name in ("to", "type_as") else [options.get("device")]
        for target in targets:
            if isinstance(target, Tensor | torch.device | str):
                return self.holds(target) if isinstance(target, Tensor) else torch.device(target) == DEVICE
        return is_here and name != "cpu"


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]
