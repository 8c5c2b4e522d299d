"""Generate through a sharded model, where every forward pass is a collective."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from coati.distributed.world import World
from coati.errors import CoatiError
from coati.models import ActorNetwork


@contextmanager
def in_lockstep(actor: ActorNetwork, world: World, idle_pass: Callable[[], object]) -> Iterator[None]:
    """Each pass starts with a vote on whether any rank still has work. A rank that is done idles until none has."""
    working = anyone_working = True

    def vote(*_: object) -> None:
        nonlocal anyone_working
        anyone_working = any(world.gather(working))

    def idle() -> None:
        nonlocal working
        working = False
        while anyone_working:
            idle_pass()

    hook = actor.transformer.get_input_embeddings().register_forward_pre_hook(vote, prepend=True)
    try:
        yield
        idle()
    except CoatiError:  # raised between passes, by the caller's code: the other ranks must not be left waiting
        idle()
        raise
    finally:
        hook.remove()
