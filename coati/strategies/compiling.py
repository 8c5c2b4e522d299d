"""Compile a model's blocks, once for all batch sizes and lengths."""

import logging
from collections.abc import Callable

import torch
from torch import Tensor, nn

from coati.distributed.world import World
from coati.errors import brief
from coati.strategies.loading import blocks

log = logging.getLogger(__name__)

BACKEND = "inductor"


def compile_blocks(module: nn.Module) -> None:
    from torch._dynamo import config

    # All models of a family share the code of a block, and each needs it for training, scoring and decoding.
    config.recompile_limit = max(config.recompile_limit, 64)
    config.optimize_ddp = False  # a block is small enough for DDP to reduce beside it
    for block in blocks(module):
        block.forward = torch.compile(block.forward, dynamic=True, backend=BACKEND)  # an engine's hooks stay outside


def compile_checked(module: nn.Module, trial: Callable[[], Tensor], world: World) -> bool:
    """Keep the compiled blocks only if, on every rank, `trial()` gives what it gave without them."""
    plain, failure = trial(), None
    compile_blocks(module)
    try:
        torch.testing.assert_close(trial(), plain, rtol=0.05, atol=0.1)
    except Exception as error:
        failure = brief(error)
    if failure := next(filter(None, world.gather(failure)), None):
        log.warning("The compiled blocks failed their check (%s); going on without compiling.", failure)
        for block in blocks(module):
            del block.forward
    return not failure
