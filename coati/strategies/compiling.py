"""Compile a model's blocks, once for all batch sizes and lengths."""

import logging
from collections.abc import Callable, Sequence
from functools import partial, update_wrapper
from typing import Any

import torch
from torch import Tensor, nn

from coati.distributed.world import World
from coati.errors import brief
from coati.strategies.loading import blocks

log = logging.getLogger(__name__)

BACKEND = "inductor"
GRADIENT_TOLERANCE = 0.1  # of its norm: fused kernels round half precision at other places


def text_blocks(module: nn.Module) -> list[nn.Module]:
    """A tower's blocks are left as they are: the check has no image, and each image has another shape."""
    return list(blocks(getattr(module, "backbone", module)))


def compile_blocks(module: nn.Module) -> None:
    from torch._dynamo import config

    # All models of a family share the code of a block, and each needs it for training, scoring and decoding.
    config.recompile_limit = max(config.recompile_limit, 64)
    config.optimize_ddp = False  # a block is small enough for DDP to reduce beside it
    for block in text_blocks(module):
        block.forward = torch.compile(block.forward, dynamic=True, backend=BACKEND)  # an engine's hooks stay outside


def compile_checked(
    module: nn.Module, trial: Callable[[], Tensor], world: World, forward: Callable[[], Tensor]
) -> bool:
    """Keep the compiled blocks only if, on every rank, they give what the plain ones gave.

    `trial()` scores a batch, and `forward()` does so with gradients.
    """
    outputs, gradient, failure = trial(), _first_gradient(module, forward), None
    compile_blocks(module)
    try:
        new_outputs, new_gradient = trial(), _first_gradient(module, forward)
        torch.testing.assert_close(new_outputs, outputs, rtol=0.05, atol=0.1)
        if not (new_gradient - gradient).norm() <= GRADIENT_TOLERANCE * gradient.norm():
            failure = "they gave other gradients"
    except Exception as error:
        failure = brief(error)
    if failure := next(filter(None, world.gather(failure)), None):
        log.warning("The compiled blocks failed their check (%s); going on without compiling.", failure)
        for block in text_blocks(module):
            del block.forward
        return False
    survive_later_failures(module)
    return True


def survive_later_failures(module: nn.Module) -> None:
    """A graph that is first needed after the check, and fails to compile, runs uncompiled with torch's warning."""
    from torch._dynamo import config
    from torch._functorch import config as autograd_config

    def run(compiled: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        # Its backward is compiled at once: during the backward pass it would be too late to do without.
        with config.patch(suppress_errors=True), autograd_config.patch(force_non_lazy_backward_lowering=True):
            return compiled(*arguments, **options)

    for block in text_blocks(module):
        block.forward = update_wrapper(partial(run, block.forward), block.forward)


def _first_gradient(module: nn.Module, forward: Callable[[], Tensor]) -> Tensor:
    """[n]: that of the first trained block, which has come through all later ones. It leaves no gradient behind."""
    trained = ([weight for weight in block.parameters() if weight.requires_grad] for block in text_blocks(module))
    weights = next(filter(None, trained), None)
    if weights is None:
        return torch.zeros(0)
    gradients: Sequence[Any]
    with torch.enable_grad():
        loss = forward().mean()
        if hasattr(weights[0], "to_local"):  # FSDP's shards are not in the graph, and get theirs from its hooks
            try:
                loss.backward()
                gradients = [weight.grad.to_local() for weight in weights if weight.grad is not None]  # type: ignore[attr-defined]
            finally:
                module.zero_grad()
        else:  # which passes the engines' hooks by
            gradients = torch.autograd.grad(loss, weights, materialize_grads=True)
    return torch.cat([gradient.flatten().float() for gradient in gradients])
