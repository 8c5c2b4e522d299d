"""What forked ranks find imported."""

import importlib

from coati.distributed.world import World
from coati.strategies.colossalai.compat import import_zero

for name in ("coati.recipes.training", "tests.support.forks", "torch._dynamo", "torch.distributed.fsdp", "deepspeed"):
    importlib.import_module(name)
for family in ("gpt2", "llama"):
    importlib.import_module(f"transformers.models.{family}.modeling_{family}")
import_zero(World().device)
