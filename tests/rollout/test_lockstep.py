"""Turns through sharded weights, where ranks have unequal work."""

import pytest

from coati.distributed.world import World
from coati.errors import UserError
from coati.models import ActorNetwork, Source
from coati.rollout import NativeRollout
from coati.strategies import StrategyOptions, create_strategy
from coati.strategies.spec import OptimizerConfig
from coati.trainer.builders import spec_of
from tests.rollout.test_decoding import tokens_of
from tests.rollout.test_turns import Game
from tests.support.forks import on_ranks
from tests.support.runs import engine_of


def play_through_shards(folders):
    world = World.join()
    strategy = create_strategy("fsdp", world, StrategyOptions("fp32", generation="sharded"))
    for folder in folders:
        sharded = strategy.prepare(spec_of(ActorNetwork, Source.open(folder, "--pretrain")), OptimizerConfig(1, 1))
        rollouts = NativeRollout(sharded), NativeRollout(engine_of(ActorNetwork, folder))
        for rows in ((2, 0), (1, 3)):
            got, wanted = (Game(world.rank, rows[world.rank]).play(each.interact).flat()[1] for each in rollouts)
            assert tokens_of(got) == tokens_of(wanted) and len(got) == 3 * rows[world.rank]

        def fail(*_):
            raise UserError("a broken environment")

        game = Game(rows=2)
        game.respond = fail if world.rank else game.respond
        with pytest.raises(UserError, match="a broken environment"):
            game.play(rollouts[0].interact)


def test_ranks_with_unequal_turns_finish_with_the_tokens_of_one_process_and_share_their_errors(tiny):
    on_ranks(2, play_through_shards, [tiny.causal("mistral"), tiny.causal("bloom")])
