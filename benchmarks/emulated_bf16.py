"""bf16 matrix products at the speed of fp32, for a CPU on which torch's own are up to a hundred times slower.

They take bf16, add up in fp32 and round once, as the instructions do. Only the speed differs from the real thing.
"""

import warnings
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

_overrides = torch.library.Library("aten", "IMPL")  # they last as long as this does


def emulate_bf16() -> None:
    """For the rest of this process, forward and backward."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch remarks on every override
        for name in ("mm", "addmm", "bmm", "baddbmm"):
            _overrides.impl(name, partial(_in_fp32, getattr(torch, name)), "CPU")


def _in_fp32(product: Callable[..., Tensor], *operands: Tensor, **factors: float) -> Tensor:
    dtype = operands[0].dtype
    if all(operand.dtype == torch.bfloat16 for operand in operands):
        operands = tuple(operand.float() for operand in operands)
    return product(*operands, **factors, out=operands[0].new_empty(0)).to(dtype)  # `out` reaches torch's own kernel
