"""Turns through sharded weights, where ranks have unequal work."""

import pytest

from coati.assembly.builders import spec_of
from coati.distributed.world import World
from coati.errors import UserError
from coati.models import ActorNetwork, Source
from coati.rollout import NativeRollout, Request, Sampling
from coati.strategies import StrategyOptions, create_strategy
from coati.strategies.spec import OptimizerConfig
from tests.rollout.test_decoding import tokens_of
from tests.rollout.test_turns import Game, InRounds
from tests.support.forks import on_ranks
from tests.support.runs import engine_of


def play_through_shards(folders):
    world = World.join()
    strategy = create_strategy("fsdp", world, StrategyOptions("fp32", generation="sharded"))
    for folder in folders:
        engine = strategy.prepare(spec_of(ActorNetwork, Source.open(folder, "--pretrain")), OptimizerConfig(1, 1))
        sharded, alone = NativeRollout(engine), NativeRollout(engine_of(ActorNetwork, folder))
        for rollout in (InRounds(sharded), sharded):
            play_unequal_turns(world, rollout, alone)
            idle_and_then_join(world, rollout, alone)
            fail_on_one_rank(world, rollout)


def play_unequal_turns(world, rollout, alone):
    for rows in ((2, 0), (1, 3)):
        got, wanted = (Game(world.rank, rows[world.rank]).play(one.interact).flat()[1] for one in (rollout, alone))
        assert tokens_of(got) == tokens_of(wanted) and len(got) == 3 * rows[world.rank]


def fail_on_one_rank(world, rollout):
    def fail(*_):
        raise UserError("a broken environment")

    game = Game(rows=2)
    game.respond = fail if world.rank else game.respond
    with pytest.raises(UserError, match="a broken environment"):
        game.play(rollout.interact)


def idle_and_then_join(world, rollout, alone):
    """The second rank has no request at first. Its empty steps let the first rank go on."""
    request, sampling, replies = Request([5, 6 + world.rank], 0, 4), Sampling(4, frozenset()), {}

    def loop(decoder):
        if world.rank:
            assert [decoder.step() for _ in range(2)] == [{}, {}]
        decoder.add(0, request)
        while not replies:
            replies.update(decoder.step())

    rollout.decode(sampling, loop)
    assert tokens_of(replies.values()) == tokens_of(alone.complete([request], sampling))


def test_ranks_with_unequal_turns_finish_with_the_tokens_of_one_process_and_share_their_errors(tiny):
    on_ranks(2, play_through_shards, [tiny.causal("mistral"), tiny.causal("bloom")])
