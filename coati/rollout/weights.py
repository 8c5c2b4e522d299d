"""How the actor's weights are held while it decodes."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain

from torch import Tensor, nn

from coati.models import ActorNetwork


@contextmanager
def rounded_into(actor: ActorNetwork, lasting: dict[str, Tensor], most_bytes: int) -> Iterator[None]:
    """`actor.rounded_once`. Copies that fit in `most_bytes` lie in `lasting`, where a graph finds them again."""
    before = {weight.data_ptr() for weight in actor.parameters()} if most_bytes else set()
    with actor.rounded_once():
        rounded = {name: each for name, each in actor.named_parameters() if before and each.data_ptr() not in before}
        if sum(weight.nbytes for weight in rounded.values()) <= most_bytes:
            for name, weight in rounded.items():
                weight.data = lasting[name].copy_(weight) if name in lasting else lasting.setdefault(name, weight.data)
        yield


def addresses(module: nn.Module) -> tuple[int, ...]:
    return tuple(tensor.data_ptr() for tensor in chain(module.parameters(), module.buffers()))


def is_compiled(module: nn.Module) -> bool:
    return any(hasattr(vars(part).get("forward"), "_torchdynamo_orig_callable") for part in module.modules())
