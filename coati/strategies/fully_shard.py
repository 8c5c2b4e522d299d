"""Shard a model with FSDP2 while it loads, block by block."""

from typing import Any

import torch
from torch import nn

from coati.strategies.compute import Compute
from coati.strategies.loading import WeightStream
from coati.strategies.sharded import Root


def fully_sharded(stream: WeightStream, compute: Compute, offload: bool) -> nn.Module:
    """The `Root` around `stream.module`. Trainable shards stay in fp32, and are gathered in the run's precision."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard

    world, root = compute.world, Root(stream.module)
    world.require_process_group()
    options: dict[str, Any] = {
        "mesh": init_device_mesh(world.device.type, (world.size,)),
        "mp_policy": MixedPrecisionPolicy(compute.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False),
        "offload_policy": CPUOffloadPolicy(pin_memory=world.device.type == "cuda") if offload else OffloadPolicy(),
        "reshard_after_forward": True,
    }
    for part in stream.parts(torch.float32):
        fully_shard(root if part is stream.module else part, **options)
    return root
